"""Reasoning, tools and schemas, through the official SDK."""

import json
import shutil

import jsonschema
import openai
import pytest
from tokenizers import Tokenizer

from splitserve.text.files import TextFiles
from splitserve.text.tools import V3, V3_1, V4
from tests.support.checkpoints import EOS, MARKERS, R1_TEMPLATE, V3_1_TEMPLATE, write_tokenizer
from tests.support.cluster import in_parallel
from tests.support.site import Site

ASK = [{"role": "developer", "content": [{"type": "text", "text": "Be brief."}]}]
ASK += [{"role": "user", "content": "fox?"}]
SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "minLength": 20, "maxLength": 24},
        "days": {"enum": [1, 2]},
    },
    "required": ["city", "days"],
    "additionalProperties": False,
}
AS_JSON = {"type": "json_schema", "json_schema": {"name": "trip", "schema": SCHEMA}}
TOOLS = [
    {"type": "function", "function": {"name": n, "parameters": SCHEMA}} for n in ("go", "stay")
]


@pytest.fixture(
    scope="module", params=["R1, with markers as tokens", "V3.1, with markers spelt out"]
)
def site(request, checkpoints, tmp_path_factory):
    folder, is_r1 = tmp_path_factory.mktemp("chat"), request.param.startswith("R1")
    model = shutil.copytree(checkpoints["v3"], folder / "model")
    write_tokenizer(model, MARKERS * is_r1, R1_TEMPLATE if is_r1 else V3_1_TEMPLATE)
    (model / "generation_config.json").write_text('{"top_k": 1, "max_new_tokens": 400}')
    with Site(folder, model, worker_flags=["--kv-cache-tokens=2048"]) as site:
        site.decodes = site.add_workers(*["decode"] * (1 + is_r1))
        site.form, site.tokenizer = (
            V3 if is_r1 else V3_1,
            Tokenizer.from_file(f"{model}/tokenizer.json"),
        )
        site.sdk = openai.OpenAI(base_url=f"{site.url}/v1", api_key="none", max_retries=0)
        yield site
        assert not any("Traceback" in service.output for service in site.all_services)


def dictate(site, text):
    """Returns the seed with which the model says this, where it is allowed to."""
    tokens, seed = (
        site.tokenizer.encode(text, add_special_tokens=False).ids,
        len(list(site.faults.iterdir())),
    )
    (site.faults / f"script-{seed}").write_text(" ".join(map(str, [*tokens, EOS])))
    return seed


def settings(budget=None, messages=ASK, top_k=-1, **fields):
    extra = {
        "thinking_token_budget": budget,
        "top_k": top_k,
        "chat_template_kwargs": {"thinking": True},
    }
    return {"model": "", "messages": messages, "extra_body": extra} | fields


def streamed(site, on_chunk=lambda count: None, **fields):
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    options = {"stream": True, "stream_options": {"include_usage": True}}
    for count, chunk in enumerate(
        site.sdk.chat.completions.create(**settings(**fields), **options)
    ):
        state.handle_chunk(chunk)
        on_chunk(count)
    return state.current_completion_snapshot


def parts(completion):
    (choice,), usage = completion.choices, completion.usage
    calls = [(c.function.name, c.function.arguments) for c in choice.message.tool_calls or []]
    thought = getattr(choice.message, "reasoning_content", "")
    counts = usage.completion_tokens, usage.completion_tokens_details.reasoning_tokens
    return thought, choice.message.content or "", calls, choice.finish_reason, counts


def chat(site, **fields):
    """The plain reply's parts, which the streamed one must equal."""
    plain = parts(site.sdk.chat.completions.create(**settings(**fields)))
    assert parts(streamed(site, **fields)) == plain
    return plain


def test_t1_t2_reasoning_is_split_out_and_stop_strings_act_only_after_it(site):
    seed = dictate(site, "the fox 狐 END</think>a dog END more")
    assert chat(site, seed=seed, stop=["END"])[:4] == ("the fox 狐 END", "a dog ", [], "stop")
    spaced = dictate(site, "so</think>\n\na dog\nmore")
    assert chat(site, seed=spaced, stop=["\n"])[:2] == ("so", "\n\na dog")
    assert chat(site, seed=seed, max_tokens=2) == ("the fox", "", [], "length", (2, 2))


def test_the_budget_closes_the_reasoning(site):
    thought, text, _, _, counts = chat(site, seed=dictate(site, "the" + " fox" * 30), budget=3)
    assert thought == "the fox fox" and text.startswith(" fox")
    assert counts[1] == 3 or site.form is V3_1  # a tag that is spelt out counts until it is whole


def test_t3_t4_tool_calls_come_whole_and_go_back_as_history(site):
    form, calls = site.form, [("go", '{"city": "東京 <b>"}'), ("stay", "{}")]
    written = form.between_calls.join(form.call(*call) for call in calls)
    seed = dictate(site, f"hm</think>Sure.{form.calls_begin}{written}{form.calls_end}")
    assert chat(site, seed=seed, tools=TOOLS)[:4] == ("hm", "Sure.", calls, "tool_calls")
    assert chat(site, seed=seed, tools=TOOLS, parallel_tool_calls=False)[2] == calls[:1]
    assert chat(site, seed=seed, tools=TOOLS, tool_choice="none")[2:4] == ([], "stop")

    turn = site.sdk.chat.completions.create(**settings(seed=seed, tools=TOOLS)).choices[0].message
    result = {"role": "tool", "tool_call_id": turn.tool_calls[0].id, "content": "done"}
    history = [*ASK, turn.model_dump() | {"content": None}, result]
    tokens = site.http.post("/tokenize", json={"messages": history}).json()["tokens"]
    prompt = site.tokenizer.decode(tokens, skip_special_tokens=False)
    assert prompt.count(form.call(*calls[0])) == 1 and prompt.startswith("<bos>[system]Be brief.")


@pytest.mark.parametrize(
    "choice", ["required", {"type": "function", "function": {"name": "stay"}}], ids=str
)
def test_a_required_call_fits_its_schema(site, choice):
    for seed in (101, 102):
        fields = {"seed": seed, "budget": 4, "tools": TOOLS, "parallel_tool_calls": False}
        _, text, [(name, given)], reason, _ = chat(site, tool_choice=choice, **fields)
        jsonschema.validate(json.loads(given), SCHEMA)
        assert (text.strip(), reason) == ("", "tool_calls")
        assert name == "stay" or choice == "required"


def test_t2_a_schema_binds_the_answer_and_not_the_reasoning(site):
    thought, text, *_ = chat(
        site, seed=dictate(site, "not JSON</think>nor this"), response_format=AS_JSON
    )
    assert thought == "not JSON"
    jsonschema.validate(json.loads(text), SCHEMA)
    seed = dictate(site, '</think>{"a": [1]}, and so on')
    assert chat(site, seed=seed, response_format={"type": "json_object"})[1] == '{"a": [1]}'


def test_generation_config_gives_the_defaults(site):
    texts = [chat(site, seed=seed, top_k=None, max_tokens=8)[0] for seed in (101, 102)]
    assert texts[0] == texts[1] != chat(site, seed=101, max_tokens=8)[0]
    assert (
        site.complete([5], max_tokens=None, max_completion_tokens=3)["usage"]["completion_tokens"]
        == 3
    )


def test_a_continued_turn_goes_on_from_its_text(site):
    messages = [*ASK, {"role": "assistant", "content": "the quick"}]
    body = {"messages": messages, "continue_final_message": True}
    tokens = site.http.post("/tokenize", json=body).json()["tokens"]
    assert site.tokenizer.decode(tokens).endswith("[assistant]the quick")
    reply = site.http.post("/v1/chat/completions", json=body | {"max_tokens": 5}).json()
    assert (
        reply["choices"][0]["message"]["content"]
        == site.complete(tokens, max_tokens=5)["choices"][0]["text"]
    )


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"schema": {"type": "nothing"}}, "response_format cannot be used"),
        ({"schema": nested(70)}, "nested over 64"),
        ({"schema": {"title": "x" * 300_000}}, "size of response_format"),
        ({"tools": TOOLS * 65}, "number of tools"),
        ({"tool_choice": "required"}, "not in tools"),
        ({"tools": [{"function": {"name": "a b"}}]}, "A name in tools"),
        ({"functions": [{"name": "old"}]}, "functions is not supported"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_name_the_cause(site, fields, cause):
    if "schema" in fields:
        fields = {"response_format": {"type": "json_schema", "json_schema": fields}}
    response = site.http.post("/v1/chat/completions", json={"messages": ASK} | fields)
    assert response.status_code == 400 and cause in response.json()["error"]["message"]


def test_a_schema_survives_failover_and_preemption(site):
    fields = {"seed": 103, "budget": 20, "response_format": AS_JSON}
    if len(site.decodes) > 1:
        with site.fault("slow-steps"):
            expected = parts(streamed(site, **fields))
            site.wait_until_clean()
            moved = streamed(
                site, lambda n: n == 25 and site.busy_decode(site.decodes).process.kill(), **fields
            )
        assert parts(moved) == expected
        site.routers[0].expect("failovers=1")

    def long_answer(seed):
        return site.sdk.chat.completions.create(
            **settings(**fields | {"seed": seed, "budget": 150})
        )

    for reply in in_parallel(long_answer, range(200, 216)):
        jsonschema.validate(json.loads(reply.choices[0].message.content), SCHEMA)
    site.wait_until_clean()
    assert site.counter("decode", "preemptions") > 0


def test_dsml_calls_reach_the_client_as_json(checkpoints, tmp_path):
    write_tokenizer(tmp_path, template="")
    (tmp_path / "config.json").write_text('{"model_type": "deepseek_v4"}')
    model = shutil.copytree(checkpoints["v3"], tmp_path / "model")
    write_tokenizer(
        model, ["<think>", "</think>", *V4.markers], TextFiles.read(tmp_path).chat_template
    )
    with Site(tmp_path, model, worker_flags=["--kv-cache-tokens=2048"]) as site:
        site.add_workers("decode")
        site.tokenizer = Tokenizer.from_file(f"{model}/tokenizer.json")
        site.sdk = openai.OpenAI(base_url=f"{site.url}/v1", api_key="none", max_retries=0)
        call = "go", json.dumps({"city": '"東京" <b>\n' * 2 + "..", "days": 2}, ensure_ascii=False)
        block = V4.lead + V4.calls(V4.call(*call))
        seed = dictate(site, f"hm</think>Sure.{block}")
        assert chat(site, seed=seed, tools=TOOLS)[:4] == ("hm", "Sure.", [call], "tool_calls")
        # The model tries to say more than the grammar allows.
        seed = dictate(site, f"hm</think>{block} and more")
        required = chat(site, seed=seed, tools=TOOLS, tool_choice="required")
        assert required[:4] == ("hm", "", [call], "tool_calls")
