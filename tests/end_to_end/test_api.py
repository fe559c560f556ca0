"""The HTTP and gRPC APIs of a real cluster."""

import codecs
import json

import grpc
import openai
import pytest
import tokenizers
from google.protobuf import json_format
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from splitserve.v1.router_pb2 import GenerateRequest
from splitserve.v1.router_pb2_grpc import RouterStub
from tests.support.checkpoints import BOS, EOS, TOLERANCE, reference_logprobs
from tests.support.cluster import cached_tokens, in_parallel, random_prompt, run

HELLO = [{"role": "user", "content": "the quick brown fox"}]


@pytest.fixture(scope="module")
def sdk(cluster):
    return openai.OpenAI(base_url=f"{cluster.url}/v1", api_key="unused", max_retries=0)


@pytest.fixture(scope="module")
def tokenizer(cluster):
    return tokenizers.Tokenizer.from_file(str(cluster.model / "tokenizer.json"))


def events(cluster, **body):
    response = cluster.post(stream=True, **body)
    assert response.headers["content-type"].startswith("text/event-stream")
    *data, done = [event.removeprefix("data: ") for event in response.text.split("\n\n")[:-1]]
    assert done == "[DONE]"
    return [json.loads(event) for event in data]


def tokens_of(reply):
    return reply["choices"][0]["token_ids"]


def test_models_and_health(cluster, sdk):
    (model,) = sdk.models.list()
    assert (model.id, model.max_model_len) == ("tiny", 2048)
    assert cluster.http.get("/health").status_code == 200


def test_streamed_chat_equals_plain_chat(sdk):
    request = {
        "model": "tiny",
        "messages": HELLO,
        "max_completion_tokens": 30,
        "seed": 1,
        "n": 2,
        "logprobs": True,
        "top_logprobs": 2,
        "extra_body": {"ignore_eos": True},
    }
    plain = sdk.chat.completions.create(**request)
    *chunks, last = sdk.chat.completions.create(
        **request, stream=True, stream_options={"include_usage": True}
    )
    for choice in plain.choices:
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(part.delta.content for part in parts) == choice.message.content
        assert [part.delta.role for part in parts] == ["assistant"] + [None] * (len(parts) - 1)
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + ["length"]
        streamed = [entry.bytes for part in parts for entry in part.logprobs.content]
        assert streamed == [entry.bytes for entry in choice.logprobs.content]
        assert [len(entry.top_logprobs) for entry in choice.logprobs.content] == [2] * 30
    assert (last.choices, last.usage.completion_tokens) == ([], 60)
    assert last.splitserve["decode_worker"] == plain.splitserve["decode_worker"]


def test_a_streams_last_event_has_the_trace_and_its_ids_add_up(cluster):
    prompt = random_prompt(50, "stream")
    stream = events(cluster, prompt=prompt)
    assert stream[-1]["splitserve"]["transferred_tokens"] == 49
    assert [t for event in stream for t in tokens_of(event)] == tokens_of(cluster.matches(prompt))


def test_t6_a_chat_is_its_template_with_one_bos(cluster, tokenizer):
    body = {
        "messages": HELLO,
        "chat_template_kwargs": {"opening": "<think>"},
        "max_tokens": 4,
        "temperature": 0,
        "logprobs": True,
        "return_token_ids": True,
    }
    chat = cluster.http.post("/v1/chat/completions", json=body).json()
    text = "[user]the quick brown fox\n[assistant]<think>"
    ids = tokenizer.encode(text).ids
    assert ids.count(BOS) == 1 and chat["usage"]["prompt_tokens"] == len(ids)
    served = [entry["logprob"] for entry in chat["choices"][0]["logprobs"]["content"]]
    for prompt in (text, f"<bos>{text}", ids):
        reply = cluster.complete(prompt, max_tokens=4)
        assert cluster.logprob_error(ids, reply) <= TOLERANCE
        assert reply["choices"][0]["logprobs"]["token_logprobs"] == pytest.approx(served, abs=1e-4)


def test_t5_a_stop_string_is_held_back_and_ends_the_work(cluster, tokenizer):
    letters = {tokenizer.token_to_id(letter): 100 for letter in "abc"}
    body = {"prompt": [5], "max_tokens": 60, "temperature": 5, "seed": 3, "logit_bias": letters}
    text = cluster.complete(**body)["choices"][0]["text"]
    stop = text[20:26]
    before = cluster.counter("decode", "computed_tokens")
    stream = events(cluster, **body | {"stop": [stop, "never"], "max_tokens": 2000})
    assert "".join(event["choices"][0]["text"] for event in stream) == text[: text.index(stop)]
    assert stream[-1]["choices"][0]["finish_reason"] == "stop"
    cluster.wait_until_clean()
    assert cluster.counter("decode", "computed_tokens") - before < 2000
    assert cluster.complete(**body, stop=text[-3:] + "!")["choices"][0]["text"] == text


def test_t5_a_character_of_several_tokens_is_sent_whole(cluster, tokenizer):
    first, second = tokenizer.encode("é", add_special_tokens=False).ids
    body = {"prompt": [5], "logit_bias": {first: 100, second: 100}, "temperature": 100, "top_k": 2}
    stream = events(cluster, **body, seed=0, max_tokens=40)
    tokens = [token for event in stream for token in tokens_of(event)]
    text = "".join(event["choices"][0]["text"] for event in stream)
    assert text == tokenizer.decode(tokens) and "é" in text


def test_stop_tokens_and_min_tokens(cluster):
    prompt = random_prompt(9, "stop tokens")
    tokens = tokens_of(cluster.complete(prompt))
    stopped = cluster.complete(prompt, stop_token_ids=[tokens[3]])
    assert tokens_of(stopped) == tokens[: tokens.index(tokens[3]) + 1]
    eager = {"ignore_eos": False, "logit_bias": {EOS: 100}}
    assert tokens_of(cluster.complete(prompt, **eager, min_tokens=3)) == [*tokens[:3], EOS]


def test_sampling_fields_reach_the_sampler(cluster):
    prompt = random_prompt(9, "sampling")

    def tokens(**fields):
        return tokens_of(cluster.matches(prompt, max_tokens=60, **fields))

    greedy = tokens()
    assert len(set(greedy)) < 60
    for narrowing in ({"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1}):
        assert tokens(temperature=2, **narrowing) == greedy
    for penalty in ({"presence_penalty": 2}, {"frequency_penalty": 2}, {"repetition_penalty": 9}):
        assert len(set(tokens(**penalty))) > len(set(greedy))
    assert tokens(temperature=1) != tokens(temperature=1)


def test_a_seeded_answer_does_not_depend_on_its_batch(cluster):
    def tokens(seed):
        prompt = random_prompt(40, "seeded")
        return tokens_of(cluster.complete(prompt, temperature=1, seed=seed, max_tokens=40))

    alone = [tokens(seed) for seed in (-1, 0, 2**62)]
    assert in_parallel(tokens, [-1, 0, 2**62] * 3) == alone * 3
    assert alone[0] != alone[1] != alone[2]


def test_hits_are_counted_and_never_cross_a_salt(cluster):
    prompt, before = random_prompt(70, "salt"), cluster.status()["prefix_cache"]
    replies = [cluster.matches(prompt, cache_salt=salt) for salt in "aab"]
    assert list(map(cached_tokens, replies)) == [0, 64, 0]
    assert [reply["splitserve"]["transferred_tokens"] for reply in replies] == [69, 0, 69]
    after = cluster.status()["prefix_cache"]
    assert [after[name] - before[name] for name in ("prompt_tokens", "hit_tokens")] == [210, 64]


@pytest.mark.parametrize(
    "body",
    [
        {"prompt": [5] * 2048},
        {"prompt": [5] * 2000, "max_tokens": 49},
        {"prompt": "fox " * 3000, "stream": True},
        {"prompt": "fox " * 500_000},
    ],
    ids=["prompt", "answer", "stream", "huge"],
)
def test_t7_too_long_is_a_400_that_names_the_limit_before_any_work(cluster, body):
    cluster.wait_until_clean()
    before = cluster.status()
    response = cluster.post(**body)
    assert response.status_code == 400 and "2048" in response.json()["error"]["message"]
    cluster.wait_until_clean()
    after = cluster.status()
    assert after["workers"] == before["workers"]
    assert after["requests"]["rejected"] == before["requests"]["rejected"] + 1


BAD_FIELDS = [
    ("prompt", {"prompt": None}),
    ("prompt", {"prompt": []}),
    ("prompt", {"prompt": [1.5]}),
    ("prompt", {"prompt": [-1]}),
    ("prompt", {"prompt": [400]}),
    ("prompt", {"prompt": [2**40]}),
    ("prompt", {"prompt": ["a", 5]}),
    ("max_tokens", {"max_tokens": 0}),
    ("max_tokens", {"max_tokens": -1}),
    ("max_tokens", {"max_tokens": 2**70}),
    ("min_tokens", {"min_tokens": 7}),
    ("temperature", {"temperature": -1}),
    ("temperature", {"temperature": "hot"}),
    ("temperature", {"temperature": "NaN"}),
    ("top_p", {"top_p": 1.5}),
    ("top_k", {"top_k": -2}),
    ("min_p", {"min_p": 2}),
    ("n", {"n": 0}),
    ("n", {"n": 10**6}),
    ("logprobs", {"logprobs": 21}),
    ("seed", {"seed": 2**64}),
    ("stop", {"stop": [""]}),
    ("stop", {"stop": 3}),
    ("stop_token_ids", {"stop_token_ids": [400]}),
    ("logit_bias", {"logit_bias": {"400": 1}}),
    ("logit_bias", {"logit_bias": {"x": 1}}),
    ("logit_bias", {"logit_bias": {"1": 1e9}}),
    ("repetition_penalty", {"repetition_penalty": 0}),
    ("presence_penalty", {"presence_penalty": 3}),
    ("min_tokens", {"min_tokens": 1, "stop_token_ids": list(range(400))}),
    ("use_beam_search", {"use_beam_search": True}),
]
BAD_CHATS = [
    b"",
    b"{",
    b"[]",
    b"\xff\xfe",
    b'{"messages": []}',
    b'{"messages": "hi"}',
    b"[" * 10_000,
    b'{"messages": [{"role": "user"}]}',
    b'{"messages": [{"role": "king", "content": "hi"}]}',
    b'{"messages": [{"role": "user", "content": "\\ud800"}]}',
    b'{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}',
    b'{"messages": [{"role": "user", "content": "hi"}], "top_logprobs": 2}',
]


def test_malformed_requests_get_a_4xx_and_disturb_no_other(cluster):
    def misbehave():
        for field, fields in BAD_FIELDS:
            response = cluster.post(**{"prompt": "fox"} | fields)
            assert response.status_code == 400, fields
            assert field in response.json()["error"]["message"]
        for body in BAD_CHATS:
            response = cluster.http.post("/v1/chat/completions", content=body)
            assert response.status_code == 400, body
            assert response.json()["error"]["type"] == "invalid_request_error"

    def behave():
        cluster.matches(random_prompt(100, "bystander"), max_tokens=300)

    in_parallel(lambda action: action(), [misbehave, behave])


def test_other_refusals(cluster, sdk):
    with pytest.raises(openai.NotFoundError, match="'tiny' is"):
        sdk.chat.completions.create(model="gpt", messages=HELLO)
    for path, status in [("/v1/nothing", 404), ("/v1/completions", 405)]:
        response = cluster.http.get(path)
        assert response.status_code == status and path in response.json()["error"]["message"]
    assert cluster.http.post("/v1/completions", content=b" " * (33 << 20)).status_code == 413


def test_nulls_unknown_fields_and_a_byte_order_mark_change_nothing(cluster):
    body = {"prompt": "狐 fox", "temperature": 0, "max_tokens": 5}
    untidy = body | {"stop": None, "n": None, "user": "me", "tools": [], "stream_options": None}
    data = codecs.BOM_UTF8 + json.dumps(untidy, indent=1, ensure_ascii=False).encode()
    clean = cluster.http.post("/v1/completions", json=body).json()
    reply = cluster.http.post("/v1/completions", content=data.replace(b"\n", b"\r\n")).json()
    assert reply["choices"] == clean["choices"]


def test_grpc_gives_the_same_text_and_proper_codes(cluster):
    body = {"prompt": "Hello", "max_tokens": 8, "temperature": 0, "ignore_eos": True}
    with grpc.insecure_channel(cluster.router) as channel:
        replies = list(RouterStub(channel).Generate(json_format.ParseDict(body, GenerateRequest())))
        with pytest.raises(grpc.RpcError) as refusal:
            list(RouterStub(channel).Generate(GenerateRequest()))
    assert "".join(r.text for r in replies) == cluster.complete(**body)["choices"][0]["text"]
    assert replies[-1].usage.completion_tokens == 8
    assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_the_router_offers_health_and_reflection(cluster):
    with grpc.insecure_channel(cluster.router) as channel:
        services = ProtoReflectionDescriptorDatabase(channel).get_services()
        request = health_pb2.HealthCheckRequest(service="splitserve.v1.Router")
        assert health_pb2_grpc.HealthStub(channel).Check(request).status == 1
    assert "splitserve.v1.Router" in services


def test_the_chat_command(cluster, sdk):
    def answer(messages):
        reply = sdk.chat.completions.create(
            model="tiny", messages=messages, temperature=0, max_tokens=5
        )
        return reply.choices[0].message.content

    flags = ["--router", cluster.router, "--max-tokens=5", "--temperature=0"]
    first = answer(HELLO)
    second = answer([*HELLO, {"role": "assistant", "content": first}, *HELLO])
    line = HELLO[0]["content"]
    as_printed = lambda text: text.replace("\r\n", "\n").replace("\r", "\n")  # noqa: E731
    assert run("chat", line, *flags).stdout == as_printed(f"{first}\n")
    assert run("chat", *flags, input=f"{line}\n\n{line}\n").stdout == as_printed(
        f"{first}\n{second}\n"
    )


def test_the_status_command(cluster):
    cluster.wait_until_clean()
    status = cluster.status()
    assert json.loads(run("status", "--json", "--url", cluster.url).stdout) == status
    table = run("status", "--url", cluster.url).stdout
    assert all(worker["id"] in table for worker in status["workers"])


@pytest.mark.parametrize("length", [1, 2, 300])
def test_echo_scores_the_prompt_as_transformers_does_even_if_it_is_cached(cluster, length):
    prompt = random_prompt(length, "echo")
    plain = cluster.complete(prompt, max_tokens=2)["choices"][0]
    expected = reference_logprobs(cluster.model, prompt + plain["token_ids"])
    for ask, made in [(cluster.complete, 0), (cluster.complete, 2), (cluster.stream, 2)]:
        reply = ask(prompt, echo=True, max_tokens=made, n=2)
        assert reply["usage"]["completion_tokens"] == 2 * made and len(reply["choices"]) == 2
        for choice in reply["choices"]:
            first, *scores = choice["logprobs"]["token_logprobs"]
            tokens = (prompt + plain["token_ids"][:made])[1:]
            wanted = [float(row[token]) for row, token in zip(expected, tokens, strict=False)]
            assert first is None and scores == pytest.approx(wanted, abs=TOLERANCE)


def test_echo_puts_the_prompt_before_the_text(sdk):
    fields = {"model": "tiny", "prompt": "狐 fox", "max_tokens": 4, "temperature": 0}
    plain, echoed = (sdk.completions.create(**fields, echo=echo) for echo in (False, True))
    assert echoed.choices[0].text == "狐 fox" + plain.choices[0].text


@pytest.mark.parametrize("prompts", [["fox", "the dog", "fox"], [[5, 6], [7]]], ids=str)
def test_a_list_of_prompts_gives_each_ones_answers_in_order(cluster, prompts):
    fields = {"n": 2, "seed": 1, "temperature": 1}
    alone = [cluster.complete(prompt, **fields) for prompt in prompts]
    for reply in (cluster.complete(prompts, **fields), cluster.stream(prompts, **fields)):
        assert [c["index"] for c in reply["choices"]] == list(range(2 * len(prompts)))
        assert [c["text"] for c in reply["choices"]] == [
            c["text"] for a in alone for c in a["choices"]
        ]
        assert reply["usage"]["total_tokens"] == sum(a["usage"]["total_tokens"] for a in alone)
    assert cluster.post([[5], [400]]).status_code == 400
    cluster.wait_until_clean()


def test_tokenize_gives_the_prompt_that_is_served_and_detokenize_undoes_it(cluster, sdk):
    def post(path, **body):
        return cluster.http.post(path, json=body).json()

    text = "Лиса 狐 🦊 ثعلب\r\n"
    tokens = post("/tokenize", prompt=text, add_special_tokens=False)["tokens"]
    assert post("/detokenize", tokens=tokens) == {"prompt": text}
    assert post("/tokenize", prompt=text)["tokens"] == [0, *tokens]
    chat = sdk.chat.completions.create(model="tiny", messages=HELLO, max_tokens=1)
    assert post("/tokenize", messages=HELLO)["count"] == chat.usage.prompt_tokens
    assert "from 0 to 399" in post("/detokenize", tokens=[400])["error"]["message"]


def test_one_request_id_runs_through_every_services_log_and_cannot_forge_a_line(cluster):
    response = cluster.post(random_prompt(60, "id"), request_id="a\nb outcome=x")
    assert response.headers["x-request-id"] == "cmpl-a%0Ab%20outcome%3Dx"
    for service in ("router", "decode", "prefill"):
        cluster.expect(f"{service}: request=cmpl-a%0Ab%20outcome%3Dx ")


def test_echoed_offsets_point_into_the_text_though_a_bos_was_added(cluster):
    (choice,) = cluster.complete("the quick fox", echo=True, max_tokens=0)["choices"]
    bos, *tokens = zip(choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"], strict=True)
    assert bos == ("<bos>", 0) and all(choice["text"].startswith(t, at) for t, at in tokens)
