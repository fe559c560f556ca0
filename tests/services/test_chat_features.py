"""Reasoning, tools and schemas, through the official SDK.

`make test-full` repeats them with a real model, whose sampler applies the grammars' masks.
"""

import contextlib
import json
import shutil
from dataclasses import dataclass

import jsonschema
import openai
import pytest

from splitserve.text.tools import V3, V3_1, V4
from tests.support.checkpoints import EOS, MARKERS, R1_TEMPLATE, V3_1_TEMPLATE, write_tokenizer
from tests.support.client import in_parallel
from tests.support.harness import Harness
from tests.support.harness.text import text_files
from tests.support.site import Site

QUESTION = [
    {"role": "developer", "content": [{"type": "text", "text": "Be brief."}]},
    {"role": "user", "content": "fox?"},
]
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
    {"type": "function", "function": {"name": name, "parameters": SCHEMA}}
    for name in ("go", "stay")
]
GENERATION_CONFIG = {"top_k": 1, "max_new_tokens": 400}
CACHE_TOKENS = 2048


@dataclass(frozen=True)
class Dialect:
    """How a model writes its reasoning and its tool calls."""

    tool_format: object
    template: str
    # These are single tokens. Any other marker is spelt out.
    markers: list[str]


R1 = Dialect(V3, R1_TEMPLATE, MARKERS)
V3_1_SPELT_OUT = Dialect(V3_1, V3_1_TEMPLATE, markers=[])


@dataclass(frozen=True)
class Answer:
    reasoning: str
    text: str
    # Each tool call's name and arguments.
    calls: list[tuple[str, str]]
    finish_reason: str
    completion_tokens: int
    reasoning_tokens: int

    @classmethod
    def of(cls, completion):
        (choice,) = completion.choices
        calls = choice.message.tool_calls or []
        return cls(
            reasoning=getattr(choice.message, "reasoning_content", ""),
            text=choice.message.content or "",
            calls=[(call.function.name, call.function.arguments) for call in calls],
            finish_reason=choice.finish_reason,
            completion_tokens=completion.usage.completion_tokens,
            reasoning_tokens=completion.usage.completion_tokens_details.reasoning_tokens,
        )


class Chat:
    """Asks a cluster's model through the SDK."""

    def __init__(self, cluster, dialect):
        self.cluster = cluster
        self.tool_format = dialect.tool_format
        self.decode_workers = cluster.add_workers("decode")
        self._sdk = openai.OpenAI(base_url=f"{cluster.url}/v1", api_key="none", max_retries=0)

    def encode(self, text):
        return self.cluster.tokenizer.encode(text, add_special_tokens=False).ids

    def dictate(self, text):
        """Returns the seed with which the model says this and ends, where it is allowed to."""
        return self.cluster.script([*self.encode(text), EOS])

    def create(self, budget=None, top_k=-1, **fields):
        extra_body = {
            "thinking_token_budget": budget,
            "top_k": top_k,
            "chat_template_kwargs": {"thinking": True},
        }
        return self._sdk.chat.completions.create(
            model="", messages=QUESTION, extra_body=extra_body, **fields
        )

    def stream(self, on_chunk=None, **fields):
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        chunks = self.create(stream=True, stream_options={"include_usage": True}, **fields)
        for index, chunk in enumerate(chunks):
            state.handle_chunk(chunk)
            if on_chunk:
                on_chunk(index)
        return Answer.of(state.current_completion_snapshot)

    def ask(self, **fields):
        """Returns the plain answer, which the streamed one must equal."""
        plain = Answer.of(self.create(**fields))
        assert self.stream(**fields) == plain
        return plain


@contextlib.contextmanager
def chat_on_harness(dialect):
    text = text_files(dialect.markers, dialect.template, generation_config=GENERATION_CONFIG)
    with Harness(text=text, kv_cache_tokens=CACHE_TOKENS) as harness:
        yield Chat(harness, dialect)


@contextlib.contextmanager
def chat_with_real_model(dialect, request):
    folder = request.getfixturevalue("tmp_path_factory").mktemp("chat")
    model = shutil.copytree(request.getfixturevalue("checkpoints")["v3"], folder / "model")
    write_tokenizer(model, dialect.markers, dialect.template)
    (model / "generation_config.json").write_text(json.dumps(GENERATION_CONFIG))
    with Site(folder, model, worker_flags=[f"--kv-cache-tokens={CACHE_TOKENS}"]) as site:
        yield Chat(site, dialect)
        assert "Traceback" not in site.output


def open_chat(kind, dialect, request):
    return chat_with_real_model(dialect, request) if kind == "real" else chat_on_harness(dialect)


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(("harness", R1), id="R1"),
        pytest.param(("harness", V3_1_SPELT_OUT), id="V3.1"),
        pytest.param(("real", R1), id="R1-real", marks=pytest.mark.full),
    ],
)
def chat(request):
    kind, dialect = request.param
    with open_chat(kind, dialect, request) as chat:
        yield chat


def test_reasoning_is_split_out_and_stop_strings_act_only_after_it(chat):
    seed = chat.dictate("the fox 狐 END</think>a dog END more")
    stopped = chat.ask(seed=seed, stop=["END"])
    assert (stopped.reasoning, stopped.text) == ("the fox 狐 END", "a dog ")
    assert (stopped.calls, stopped.finish_reason) == ([], "stop")

    spaced = chat.ask(seed=chat.dictate("so</think>\n\na dog\nmore"), stop=["\n"])
    assert (spaced.reasoning, spaced.text) == ("so", "\n\na dog")

    cut_short = chat.ask(seed=seed, max_tokens=2)
    assert cut_short == Answer("the fox", "", [], "length", completion_tokens=2, reasoning_tokens=2)


def test_the_budget_closes_the_reasoning(chat):
    answer = chat.ask(seed=chat.dictate("the" + " fox" * 30), budget=3)
    assert answer.reasoning == "the fox fox"
    assert answer.text.startswith(" fox")
    # A closing tag that is spelt out counts as reasoning until its last token makes it whole.
    assert answer.reasoning_tokens == 3 + len(chat.encode("</think>")) - 1


def test_tool_calls_come_whole_and_go_back_as_history(chat):
    tool_format = chat.tool_format
    calls = [("go", '{"city": "東京 <b>"}'), ("stay", "{}")]
    written = tool_format.between_calls.join(tool_format.call(*call) for call in calls)
    seed = chat.dictate(f"hm</think>Sure.{tool_format.calls_begin}{written}{tool_format.calls_end}")
    answer = chat.ask(seed=seed, tools=TOOLS)
    assert (answer.reasoning, answer.text) == ("hm", "Sure.")
    assert (answer.calls, answer.finish_reason) == (calls, "tool_calls")
    assert chat.ask(seed=seed, tools=TOOLS, parallel_tool_calls=False).calls == calls[:1]
    forbidden = chat.ask(seed=seed, tools=TOOLS, tool_choice="none")
    assert (forbidden.calls, forbidden.finish_reason) == ([], "stop")

    turn = chat.create(seed=seed, tools=TOOLS).choices[0].message
    result = {"role": "tool", "tool_call_id": turn.tool_calls[0].id, "content": "done"}
    history = [*QUESTION, turn.model_dump() | {"content": None}, result]
    tokens = chat.cluster.http.post("/tokenize", json={"messages": history}).json()["tokens"]
    prompt = chat.cluster.tokenizer.decode(tokens, skip_special_tokens=False)
    assert prompt.count(tool_format.call(*calls[0])) == 1
    assert prompt.startswith("<bos>[system]Be brief.")


@pytest.mark.parametrize(
    ("tool_choice", "allowed_names"),
    [
        ("required", {"go", "stay"}),
        ({"type": "function", "function": {"name": "stay"}}, {"stay"}),
    ],
    ids=["any", "named"],
)
def test_a_required_call_fits_its_schema(chat, tool_choice, allowed_names):
    for seed in (101, 102):
        answer = chat.ask(
            seed=seed, budget=4, tools=TOOLS, tool_choice=tool_choice, parallel_tool_calls=False
        )
        [(name, arguments)] = answer.calls
        jsonschema.validate(json.loads(arguments), SCHEMA)
        assert (answer.text.strip(), answer.finish_reason) == ("", "tool_calls")
        assert name in allowed_names


def test_a_schema_binds_the_answer_and_not_the_reasoning(chat):
    answer = chat.ask(seed=chat.dictate("not JSON</think>nor this"), response_format=AS_JSON)
    assert answer.reasoning == "not JSON"
    jsonschema.validate(json.loads(answer.text), SCHEMA)
    seed = chat.dictate('</think>{"a": [1]}, and so on')
    assert chat.ask(seed=seed, response_format={"type": "json_object"}).text == '{"a": [1]}'


def test_generation_config_gives_the_defaults(chat):
    def reasoning(**fields):
        return chat.ask(max_tokens=8, **fields).reasoning

    # With the config's top_k of 1, the seed makes no difference.
    by_default = reasoning(seed=101, top_k=None)
    assert reasoning(seed=102, top_k=None) == by_default
    assert reasoning(seed=101, top_k=-1) != by_default
    reply = chat.cluster.complete([5], max_tokens=None, max_completion_tokens=3)
    assert reply["usage"]["completion_tokens"] == 3


def test_a_continued_turn_goes_on_from_its_text(chat):
    cluster = chat.cluster
    messages = [*QUESTION, {"role": "assistant", "content": "the quick"}]
    body = {"messages": messages, "continue_final_message": True}
    tokens = cluster.http.post("/tokenize", json=body).json()["tokens"]
    assert cluster.tokenizer.decode(tokens).endswith("[assistant]the quick")
    reply = cluster.http.post("/v1/chat/completions", json=body | {"max_tokens": 5}).json()
    expected = cluster.complete(tokens, max_tokens=5)["choices"][0]["text"]
    assert reply["choices"][0]["message"]["content"] == expected


def with_schema(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


REFUSED_FIELDS = {
    "response_format cannot be used": with_schema({"type": "nothing"}),
    "nested too deeply": with_schema(nested(70)),
    "response_format is too large": with_schema({"title": "x" * 300_000}),
    "number of tools": {"tools": TOOLS * 513},
    "not in tools": {"tool_choice": "required"},
    "A name in tools": {"tools": [{"function": {"name": "a b"}}]},
    "functions is not supported": {"functions": [{"name": "old"}]},
}


@pytest.mark.parametrize("cause", REFUSED_FIELDS)
def test_refusals_name_the_cause(chat, cause):
    body = {"messages": QUESTION} | REFUSED_FIELDS[cause]
    response = chat.cluster.http.post("/v1/chat/completions", json=body)
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]


def test_a_schema_survives_failover(chat):
    cluster = chat.cluster
    fields = {"seed": 103, "budget": 20, "response_format": AS_JSON}
    expected = chat.stream(**fields)
    cluster.wait_until_clean()
    # One worker is added and one is killed, so the other tests still have exactly one.
    chat.decode_workers += cluster.add_workers("decode")

    def kill_after_the_reasoning(index):
        if index == 25:
            cluster.busy_decode(chat.decode_workers).kill()

    with cluster.slow_steps():
        assert chat.stream(kill_after_the_reasoning, **fields) == expected
    cluster.routers[0].expect("failovers=1")


def test_a_schema_survives_preemption(chat):
    def long_answer(seed):
        return chat.create(seed=seed, budget=150, response_format=AS_JSON)

    with chat.cluster.slow_steps():
        completions = in_parallel(long_answer, range(200, 216))
    for completion in completions:
        jsonschema.validate(json.loads(completion.choices[0].message.content), SCHEMA)
    chat.cluster.wait_until_clean()
    assert chat.cluster.counter("decode", "preemptions") > 0


@pytest.mark.parametrize("kind", ["harness", pytest.param("real", marks=pytest.mark.full)])
def test_dsml_calls_reach_the_client_as_json(kind, request):
    built_in_template = text_files(template="", model_type="deepseek_v4").chat_template
    dialect = Dialect(V4, built_in_template, ["<think>", "</think>", *V4.markers])
    arguments = {"city": '"東京" <b>\n' * 2 + "..", "days": 2}
    call = ("go", json.dumps(arguments, ensure_ascii=False))
    written = V4.lead + V4.calls(V4.call(*call))
    with open_chat(kind, dialect, request) as chat:
        offered = chat.ask(seed=chat.dictate(f"hm</think>Sure.{written}"), tools=TOOLS)
        # The model tries to say more than the grammar allows.
        seed = chat.dictate(f"hm</think>{written} and more")
        required = chat.ask(seed=seed, tools=TOOLS, tool_choice="required")
    assert (offered.text, required.text) == ("Sure.", "")
    for answer in (offered, required):
        assert answer.reasoning == "hm"
        assert (answer.calls, answer.finish_reason) == ([call], "tool_calls")
