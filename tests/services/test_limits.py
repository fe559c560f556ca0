"""Every limit holds over HTTP and gRPC, and what real clients send is within them all."""

import asyncio
import json
import re
from pathlib import Path

import grpc
import pytest

from benchmarks import limits_cases
from splitserve.client import Client as GrpcClient
from splitserve.config import Security, Timeouts
from splitserve.decode import shared_fields
from splitserve.gateway.prompts import MOST_STARTING_PROMPTS
from splitserve.gateway.upstream import Routers
from splitserve.rpc import limits
from splitserve.rpc.channels import open_channel
from splitserve.rpc.multiplex import MultiplexCaller
from splitserve.rpc.multiplex.frames import Outbox
from splitserve.v1.decode_pb2 import DecodeReply, DecodeRequest
from splitserve.v1.multiplex_pb2 import Frames
from splitserve.v1.router_pb2 import GenerateRequest
from splitserve.worker import run
from tests.support.checkpoints import MARKERS, V3_1_TEMPLATE, VOCABULARY
from tests.support.client import of_each_choice, random_prompt, token_ids, wait_for
from tests.support.harness import Harness
from tests.support.harness.text import text_files

ALL_LIMITS = [value for value in vars(limits).values() if isinstance(value, limits.Limit)]
# With no model to run, these still take a second or so each.
SLOW_KINDS = {"a whole reply", "gRPC: fields", "a list of token ids", "ignored numbers"}
FULL_BIAS = {token: token % 7 / 10 for token in range(VOCABULARY)}


@pytest.fixture(scope="module")
def harness():
    text = text_files([limits_cases.LONG_TOKEN, *MARKERS], V3_1_TEMPLATE)
    with Harness(text=text, kv_cache_tokens=limits_cases.CONTEXT) as harness:
        harness.add_worker("decode")
        yield harness


@pytest.fixture(scope="module")
def router(harness):
    with grpc.insecure_channel(harness.router) as channel:
        yield channel


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param(kind, id=kind.name, marks=[pytest.mark.full] * (kind.name in SLOW_KINDS))
        for kind in limits_cases.KINDS
    ],
)
def test_one_past_a_limit_is_refused_with_its_name(harness, router, kind):
    status, error = kind.make(kind.limit.most + 1).send(harness.http, router)
    assert status == {limits.BODY_BYTES: 413, limits.HEAD_BYTES: 431}.get(kind.limit, 400)
    assert kind.limit.refusal in error


def test_every_limit_is_benchmarked_and_stated_in_the_docs():
    assert {kind.limit for kind in limits_cases.KINDS} == set(ALL_LIMITS)
    page = (Path(__file__).parents[2] / "docs/api.md").read_text()
    stated = re.findall(r"^\| (.+) \| ([\d,]+) \|$", page.replace("`", ""), re.MULTILINE)
    expected = [(limit.what.rstrip(","), f"{limit.most:,}") for limit in ALL_LIMITS]
    assert sorted(stated) == sorted(expected)


@pytest.mark.parametrize(
    ("path", "field", "element", "count", "cause"),
    [
        ("/v1/completions", "prompt", "7", 2_000_000, "JSON values"),
        ("/v1/completions", "prompt", "7", 1_200_000, "number of token ids"),
        ("/detokenize", "tokens", "7", 5_000_000, "JSON values"),
        ("/v1/chat/completions", "messages", '{"role":"user","content":""}', 800_000, "JSON"),
        ("/v1/chat/completions", "messages", '{"role":"king"}', 100_000, "number of messages"),
        ("/v1/chat/completions", "messages", '{"role":"king"}', 10_000, "messages.0.role"),
    ],
)
def test_a_list_is_counted_before_its_bad_elements_are_looked_at(
    harness, path, field, element, count, cause
):
    response = harness.http.post(path, content=f'{{"{field}": [{f"{element}," * count}null]}}')
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]


def test_an_error_does_not_quote_a_long_key(harness):
    response = harness.post("fox", logit_bias={"x" * 100_000: 1})
    assert response.status_code == 400
    assert len(response.text) < 1000


def test_a_multiplexed_stream_is_counted_too(router):
    calls = router.stream_stream("/splitserve.v1.Multiplex/Calls")
    empty_frames = Frames(frames=[{}]).SerializeToString() * 2 * limits.GRPC_FIELDS.most
    with pytest.raises(grpc.RpcError) as raised:
        list(calls(iter([empty_frames])))
    assert raised.value.details() == limits.GRPC_FIELDS.refusal


def test_an_agents_long_conversation_with_hundreds_of_tools_is_tokenized_exactly(harness):
    schema = {"type": "object", "properties": {"path": {"type": "string"}}}
    tools = [{"function": {"name": f"tool{index}", "parameters": schema}} for index in range(500)]
    call = {"id": "a", "function": {"name": "tool1", "arguments": '{"path": "fox"}'}}
    turn = [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "the quick brown 狐 " * 5},
    ]
    body = {"messages": [{"role": "user", "content": "Go."}, *turn * 1500], "tools": tools}
    tokens = harness.http.post("/tokenize", json=body).json()["tokens"]
    text = harness.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"]
    assert text.count("the quick brown 狐 ") == 5 * 1500
    assert harness.tokenizer.encode(text, add_special_tokens=False).ids == tokens


def test_megabytes_to_tokenize_get_a_400_that_names_the_limit(harness):
    response = harness.http.post("/tokenize", json={"prompt": "fox " * 2_500_000})
    assert response.json()["error"]["message"] == limits.TOKENIZED_BYTES.refusal


def test_a_long_echo_is_the_same_streamed_and_whole(harness):
    prompts = [random_prompt(400, seed) for seed in range(2)]
    fields = {"echo": True, "logprobs": 20, "n": 2, "max_tokens": 3}
    whole = harness.post(prompts, **fields)
    assert whole.headers["transfer-encoding"] == "chunked"
    assert whole.json()["choices"] == harness.stream(prompts, **fields)["choices"]
    for choice in whole.json()["choices"]:
        assert [len(values) for values in choice["logprobs"].values()] == [403] * 4


def counting_biases(monkeypatch):
    """Counts the bytes that are sent on multiplexed streams, and decode's checks of a bias."""
    counts = {"bytes": 0, "checks": 0}
    add = Outbox.add
    check_sampling = shared_fields.check_sampling

    def counting_add(outbox, payload_bytes=0, **fields):
        if "reply" not in fields:
            counts["bytes"] += payload_bytes
        add(outbox, payload_bytes, **fields)

    def counting_check(sampling, vocab_size):
        counts["checks"] += bool(sampling.logit_bias)
        check_sampling(sampling, vocab_size)

    monkeypatch.setattr(Outbox, "add", counting_add)
    monkeypatch.setattr(shared_fields, "check_sampling", counting_check)
    return counts


def test_settings_that_answers_share_are_sent_and_checked_once(harness, monkeypatch):
    settings = {"logit_bias": FULL_BIAS | {9: 100}, "cache_salt": "s" * 4000}
    counts = counting_biases(monkeypatch)
    with harness.slow_steps():
        reply = harness.complete([5, 6], n=128, max_tokens=8, **settings)
    assert of_each_choice(reply, "token_ids") == [[9] * 8] * 128
    # The first answer starts alone. If it ends before the others begin, they need a second copy.
    assert counts["checks"] <= 2
    assert counts["bytes"] < 5 * GenerateRequest(**settings).ByteSize()


def test_a_worker_that_takes_no_shared_parts_gets_every_answers_settings(monkeypatch):
    describe = run._describe

    def describe_as_released(*arguments):
        info = describe(*arguments)
        info.takes_shared_parts = False
        return info

    monkeypatch.setattr(run, "_describe", describe_as_released)
    counts = counting_biases(monkeypatch)
    with Harness() as harness:
        harness.add_worker("decode")
        reply = harness.complete([5, 6], n=3, max_tokens=2, logit_bias={9: 100})
    assert of_each_choice(reply, "token_ids") == [[9, 9]] * 3
    assert counts["checks"] == 3


def test_a_seed_of_minus_one_is_random_and_other_negative_seeds_are_not(harness):
    def over_http(seed):
        return tuple(token_ids(harness.complete([5], seed=seed, temperature=5, max_tokens=20)))

    with GrpcClient(harness.router) as client:

        def over_grpc(seed):
            replies = client.stream([5], seed=seed, temperature=5, max_tokens=20, ignore_eos=True)
            return tuple(token for reply in replies for token in reply.token_ids)

        assert len({over_http(-1), over_http(-1), over_grpc(-1), over_grpc(-1)}) == 4
        assert over_http(-2) == over_grpc(-2)


@pytest.mark.parametrize(
    ("escaped", "meant"),
    [
        (r"a\ud83d", "a\ufffd"),
        (r"\ude00\uD83D\uDE00\ud83d!", "\ufffd😀\ufffd!"),
        (r"\\ud83d", r"\ud83d"),
    ],
)
def test_half_an_emoji_is_a_replacement_character(harness, escaped, meant):
    def tokens_of(content):
        body = f'{{"messages": [{{"role": "user", "content": {content}}}]}}'
        return harness.http.post("/tokenize", content=body).json()["tokens"]

    assert tokens_of(f'"{escaped}"') == tokens_of(json.dumps(meant, ensure_ascii=False))


def test_tokens_that_pile_up_for_a_slow_reader_come_in_short_replies():
    async def reply_lengths(harness, decode):
        request = DecodeRequest(worker_id=decode.id, prompt=[5], sampling=sampling)
        async with open_channel(decode.address, Security(), Timeouts()) as channel:
            call = MultiplexCaller(channel, (), DecodeReply).call(request)
            await asyncio.to_thread(
                wait_for, lambda: harness.counter("decode", "computed_tokens") >= 300
            )
            return [len(reply.tokens) async for reply in call]

    sampling = {"max_tokens": 300, "top_p": 1, "repetition_penalty": 1}
    with Harness() as harness:
        lengths = asyncio.run(reply_lengths(harness, harness.add_worker("decode")))
    assert sum(lengths) == 300
    assert max(lengths) == 32


def test_only_some_of_a_long_list_of_prompts_start_at_a_time(harness, monkeypatch):
    generate = Routers.generate
    starting = set()
    counts = []

    async def counting_generate(routers, request, origin):
        starting.add(id(request))
        counts.append(len(starting))
        async for reply in generate(routers, request, origin):
            starting.discard(id(request))
            yield reply

    monkeypatch.setattr(Routers, "generate", counting_generate)
    prompts = [random_prompt(3, index) for index in range(2 * MOST_STARTING_PROMPTS)]
    assert len(harness.complete(prompts, max_tokens=2)["choices"]) == len(prompts)
    assert max(counts) == MOST_STARTING_PROMPTS
