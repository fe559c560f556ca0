"""The fields that vLLM's, SGLang's and DeepSeek's clients send beyond OpenAI's."""

import json
import re
from dataclasses import replace

import pytest

from splitserve import __version__
from splitserve.config import RoutingConfig
from splitserve.gateway.unsupported import EVERY_API
from tests.support.chat_models import R1_MODEL, V4_MODEL, dictate, encode, serving
from tests.support.checkpoints import BOS, EOS
from tests.support.client import random_prompt, token_ids

FILL_IN = ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>")
QUESTION = [{"role": "user", "content": "fox?"}]


@pytest.fixture(scope="module")
def v4():
    with serving(replace(V4_MODEL, markers=(*V4_MODEL.markers, *FILL_IN))) as harness:
        yield harness


def chat(cluster, **fields):
    body = {"messages": QUESTION, "max_tokens": 60} | fields
    response = cluster.http.post("/v1/chat/completions", json=body)
    assert response.status_code == 200, response.text
    return response.json()


def message_of(reply):
    return reply["choices"][0]["message"]


def refusal(response):
    assert response.status_code == 400, response.text
    return response.json()["error"]["message"]


def prompt_of(cluster, **fields):
    tokens = chat(cluster, max_tokens=1, return_token_ids=True, **fields)["prompt_token_ids"]
    return cluster.tokenizer.decode(tokens, skip_special_tokens=False)


@pytest.mark.parametrize(
    ("fields", "thinks"),
    [
        ({}, None),
        ({"thinking": {"type": "enabled"}}, True),
        ({"thinking": {"type": "disabled"}, "reasoning_effort": "high"}, False),
        ({"reasoning_effort": "low"}, True),
        ({"reasoning_effort": "none"}, False),
        ({"reasoning": {"effort": "low"}}, True),
        ({"reasoning_effort": "none", "chat_template_kwargs": {"enable_thinking": True}}, True),
        ({"chat_template_kwargs": {"enable_thinking": False}}, False),
    ],
)
def test_each_switch_for_reasoning_goes_before_the_servers_default(v4, thinking_v4, fields, thinks):
    for cluster, default in [(v4, False), (thinking_v4, True)]:
        is_open = prompt_of(cluster, **fields).endswith("<think>")
        assert is_open == (default if thinks is None else thinks)


@pytest.fixture(scope="module")
def thinking_v4():
    routing = RoutingConfig(default_chat_template_kwargs='{"thinking": true}')
    with serving(V4_MODEL, routing=routing) as harness:
        yield harness


def test_a_model_with_no_switch_stops_reasoning_at_once_if_told_not_to():
    with serving(R1_MODEL) as harness:
        seed = dictate(harness, "so so so</think>fox")
        assert message_of(chat(harness, seed=seed))["reasoning"] == "so so so"
        assert "reasoning" not in message_of(chat(harness, seed=seed, reasoning_effort="none"))


def test_reasoning_is_read_and_written_under_both_names_unless_it_is_not_wanted(v4):
    fields = {"seed": dictate(v4, "so</think>fox"), "thinking": {"type": "enabled"}}
    answer = message_of(chat(v4, **fields))
    assert answer["reasoning"] == answer["reasoning_content"] == "so"
    hidden = message_of(chat(v4, include_reasoning=False, **fields))
    assert hidden == {"role": "assistant", "content": "fox"}
    for name in ("reasoning", "reasoning_content"):
        messages = [*QUESTION, {"role": "assistant", name: "earlier"}, *QUESTION]
        tools = [{"function": {"name": "f"}}]
        assert "<think>earlier</think>" in prompt_of(v4, messages=messages, tools=tools, **fields)


ONLY_A = {"properties": {"a": {"const": 1}}, "required": ["a"], "additionalProperties": False}
ONLY_A |= {"type": "object"}
FORMATS = [
    ("json", ["guided_json", "json_schema"], ONLY_A, r'\{"a": 1\}'),
    ("json", ["guided_json"], json.dumps(ONLY_A), r'\{"a": 1\}'),
    ("regex", ["guided_regex", "regex"], r"^\d{3}/[ab]\n$", r"[0-9]{3}/[ab]\n"),
    ("choice", ["guided_choice"], ['say "a"', "狐"], 'say "a"|狐'),
    ("grammar", ["guided_grammar", "ebnf"], 'root ::= "a" bit bit\nbit ::= [01]', "a[01]{2}"),
    ("grammar", [], 'start: "(" start? ")"', r"\(+\)+"),
]


@pytest.mark.parametrize(("field", "aliases", "value", "pattern"), FORMATS)
def test_an_answer_has_the_format_that_any_of_its_names_gives(
    served, field, aliases, value, pattern
):
    spellings = [{"structured_outputs": {field: value}}, *({name: value} for name in aliases)]
    for seed, fields in enumerate(spellings):
        assert re.fullmatch(pattern, message_of(chat(served, seed=seed, **fields))["content"])


def test_a_choice_follows_the_reasoning_with_nothing_before_it(v4):
    fields = {"seed": dictate(v4, "so</think>\n\nno"), "thinking": True}
    answer = message_of(chat(v4, structured_outputs={"choice": ["yes"]}, **fields))
    assert (answer["reasoning"], answer["content"]) == ("so", "yes")


def test_a_response_format_is_relaxed_only_if_it_says_that_it_is_not_strict(served):
    def post(**settings):
        json_schema = {"schema": {"type": "array", "uniqueItems": True}} | settings
        return served.post(
            "fox", response_format={"type": "json_schema", "json_schema": json_schema}
        )

    assert "uniqueItems" in refusal(post())
    assert post(strict=False).json()["choices"][0]["text"].startswith("[")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"guided_regex": "a(?=b)"}, "look-around"),
        ({"guided_grammar": "start: b"}, "unknown"),
        ({"guided_grammar": "a b c"}, "neither Lark"),
        ({"guided_choice": []}, "choice"),
        ({"guided_regex": "a", "ebnf": "b"}, "only one format"),
        ({"regex": "a", "response_format": {"type": "json_object"}}, "only one format"),
        ({"structured_outputs": {"regex": "a", "json_object": True}}, "only one format"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structural_tag is not supported"),
        ({"suffix": "}"}, "fill-in-the-middle"),
        ({"allowed_token_ids": [99999]}, "allowed_token_ids"),
        ({"allowed_token_ids": []}, "allowed_token_ids"),
        ({"allowed_token_ids": [EOS], "min_tokens": 1}, "min_tokens"),
        ({"allowed_token_ids": [EOS], "regex": "a"}, "leave no token"),
        ({"bad_words": [""]}, "bad_words"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
        ({"prompt_logprobs": -1}, "prompt_logprobs"),
    ],
)
def test_what_cannot_be_served_is_refused_with_its_cause(served, fields, cause):
    assert cause in refusal(served.post("fox", **fields))


def test_one_message_names_every_unsupported_field(served):
    message = refusal(served.post("fox", **dict.fromkeys(EVERY_API, "x")))
    assert all(f"{name} is not supported" in message for name in EVERY_API)
    harmless = {name: (entry.harmless or [None])[0] for name, entry in EVERY_API.items()}
    assert served.post("fox", **harmless).status_code == 200


def test_a_suffix_goes_behind_the_gap(v4):
    reply = v4.complete("a(", suffix=")", echo=True, max_tokens=1)
    expected = [BOS, *encode(v4, "{}a({}){}".format(*FILL_IN))]
    assert reply["choices"][0]["prompt_token_ids"] == expected


@pytest.mark.parametrize(("side", "kept"), [(None, slice(-20, None)), ("right", slice(20))])
def test_a_truncated_prompt_is_answered_as_what_is_left_of_it(served, side, kept):
    prompt = random_prompt(5000, "long")
    reply = served.complete(prompt, truncate_prompt_tokens=20, truncation_side=side)
    served.check_logprobs(prompt[kept], reply)


def test_truncating_by_minus_one_leaves_just_the_room_for_the_answer(v4):
    usage = v4.complete("a b " * 9000, truncate_prompt_tokens=-1, max_tokens=3)["usage"]
    assert usage["prompt_tokens"] + 3 == v4.status()["model"]["max_model_len"]


def test_prompt_logprobs_are_the_models_and_leave_the_answer_as_it_was(served):
    prompt = random_prompt(30, "scored")
    (choice,) = served.complete(prompt, prompt_logprobs=3, logprobs=None)["choices"]
    first, *scores = choice["prompt_logprobs"]
    assert (first, choice["logprobs"]) == (None, None)
    assert choice["text"] == served.complete(prompt)["choices"][0]["text"]
    rows = served.answer_logprobs(prompt[:1], prompt[1:])
    for row, token, entries in zip(rows, prompt[1:], scores, strict=True):
        best = sorted(range(len(row)), key=lambda each: -row[each])[:3]
        assert set(map(int, entries)) == {token, *best}
        assert [entries[str(each)]["rank"] for each in best] == [1, 2, 3]
        assert abs(entries[str(token)]["logprob"] - row[token]) <= served.tolerance

    reply = chat(served, prompt_logprobs=2, logprobs=True, top_logprobs=1, max_tokens=1)
    assert len(reply["prompt_logprobs"]) == reply["usage"]["prompt_tokens"]
    assert len(reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]) == 1


def test_an_answer_has_only_allowed_tokens(served):
    reply = served.complete(
        "fox", allowed_token_ids=[7, 9, 300], temperature=50, seed=1, max_tokens=40
    )
    assert set(token_ids(reply)) == {7, 9, 300}


def test_a_bad_word_is_never_completed_but_may_be_begun(v4):
    def text(**fields):
        seed = dictate(v4, "a quick dog quick fox")
        return v4.complete("the", seed=seed, max_tokens=30, **fields)["choices"][0]["text"]

    assert text().startswith("a quick dog quick fox")
    assert re.match("a quick dog quick(?! fox)", text(bad_words=["quick fox"]))
    assert re.match("a quick(?! dog)", text(bad_words=["dog"]))


def test_the_stop_string_is_named_and_is_in_the_text_if_that_is_asked_for(v4):
    fields = {"seed": dictate(v4, "a dog END more"), "stop": "EN", "max_tokens": 30}
    (choice,) = v4.complete("the", **fields)["choices"]
    assert (choice["text"], choice["stop_reason"]) == ("a dog ", "EN")
    streamed = v4.stream("the", include_stop_str_in_output=True, **fields)
    assert streamed["choices"][0]["text"] == "a dog EN"


def test_continuous_usage_counts_up_to_the_total(served):
    options = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, last = served.events([[5, 6], [7, 8, 9]], n=2, stream_options=options)
    counted = 0
    for chunk in chunks:
        counted += len(token_ids(chunk))
        assert chunk["usage"]["completion_tokens"] == counted
        assert chunk["usage"]["prompt_tokens"] in (2, 3, 5)
    assert chunks[-1]["usage"] == last["usage"]


def test_a_model_is_found_by_a_name_with_slashes_and_the_version_is_told():
    with serving(V4_MODEL, routing=RoutingConfig(served_model_name=["org/a b"])) as harness:
        assert harness.http.get("/v1/models/org/a b").json()["id"] == "org/a b"
        missing = harness.http.get("/v1/models/other")
        assert missing.status_code == 404
        assert "org/a b" in missing.json()["error"]["message"]
        assert harness.http.get("/version").json() == {"version": __version__}
