"""Ordinary tools' schemas are served, and enforced as far as they can be."""

import json

import jsonschema
import pytest

from splitserve.text.relaxed_schema import relax
from tests.support.chat_models import (
    GLM_MODEL,
    HERMES_MODEL,
    R1_MODEL,
    V4_MODEL,
    dictate,
    encode,
    serving,
)
from tests.support.schemas import SCHEMAS

QUESTION = [{"role": "user", "content": "?"}]
CITY = {
    "properties": {"city": {"enum": ["Rome", "Oslo"]}},
    "required": ["city"],
    "additionalProperties": False,
}
PATCH_GRAMMAR = """
start: "*** Begin" LF line+ "*** End"  // A comment may have a " in it.
line: ("+" | "-") /(.*)/ LF
%import common.LF
"""
PATCH = '*** Begin\n+say("a\\b")\t\n-狐\n*** End'


@pytest.fixture(
    scope="module",
    params=[V4_MODEL, R1_MODEL, HERMES_MODEL, GLM_MODEL],
    ids=["V4", "R1", "Hermes", "GLM"],
)
def model(request):
    return request.param


@pytest.fixture(scope="module")
def served(model):
    with serving(model, kv_cache_tokens=32768, max_num_batched_tokens=4096) as harness:
        yield harness


def post_chat(served, tools, **fields):
    tools = [{"type": "function", "function": tool} for tool in tools]
    body = {"messages": QUESTION, "tools": tools, "thinking_token_budget": 0} | fields
    return served.http.post("/v1/chat/completions", json=body)


def calls_of(response):
    assert response.status_code == 200, response.text
    calls = response.json()["choices"][0]["message"].get("tool_calls", [])
    return [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in calls]


def eager_to_end(served):
    """With this bias, a model that writes at random soon closes whatever it has opened."""
    closers = [token for text in '"]}</' for token in encode(served, text)]
    marks = [served.tokenizer.token_to_id(marker) for marker in (*V4_MODEL.markers, "</arg_value>")]
    return dict.fromkeys(filter(None, closers), 5) | dict.fromkeys(filter(None, marks), 20)


@pytest.mark.full
@pytest.mark.parametrize("name", SCHEMAS)
def test_a_required_call_fits_all_of_its_schema_that_can_be_enforced(served, name):
    tool = {"name": "f", "parameters": SCHEMAS[name]}
    fields = {"tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 4000}
    response = post_chat(served, [tool], seed=1, logit_bias=eager_to_end(served), **fields)
    ((_, arguments),) = calls_of(response)
    assert response.json()["choices"][0]["finish_reason"] == "tool_calls"
    relaxed, _ = relax(SCHEMAS[name])
    jsonschema.validate(arguments, relaxed)


def test_the_whole_corpus_is_served_at_once(served):
    assert len(SCHEMAS) >= 40
    tools = [{"name": f"f{n}", "parameters": schema} for n, schema in enumerate(SCHEMAS.values())]
    response = post_chat(served, tools, tool_choice="required", max_tokens=80, seed=1)
    assert response.json()["choices"][0]["message"]["tool_calls"]


@pytest.mark.parametrize(
    ("name", "keyword"),
    [
        ("pydantic: set", "uniqueItems"),
        ("pydantic: path", "format"),
        ("pydantic: int64", "minimum"),
        ("zod 4: record", "propertyNames"),
        ("zod 3: look-ahead", "pattern"),
        ("mcp: not", "not"),
        ("mcp: overlapping oneOf", "oneOf"),
    ],
)
def test_a_strict_schema_is_refused_by_its_keyword(served, name, keyword):
    tools = [{"name": "f", "parameters": SCHEMAS[name], "strict": True}]
    refused = post_chat(served, tools, tool_choice="required")
    assert refused.status_code == 400
    assert f" {keyword} " in refused.json()["error"]["message"]
    assert post_chat(served, tools, max_tokens=1).status_code == 200


def test_relaxing_keeps_what_can_be_enforced_and_fields_that_are_named_as_keywords():
    relaxed, keywords = relax(SCHEMAS["mcp: fields named as keywords"])
    assert relaxed["properties"] == {"not": {"type": "string"}, "pattern": {"type": "integer"}}
    assert keywords == ["format"]
    assert relax(SCHEMAS["zod 4: ipv4"]) == (SCHEMAS["zod 4: ipv4"], [])


def test_a_model_that_is_free_to_call_is_held_to_strict_tools_alone(served, model):
    tools = [{"name": "go", "parameters": CITY, "strict": True}, {"name": "f", "parameters": CITY}]

    def answer(text, calls=()):
        seed = dictate(served, model.writes("", text, calls))
        return post_chat(served, tools, seed=seed, thinking=True, max_tokens=600)

    assert answer("No call.").json()["choices"][0]["message"]["content"] == "No call."
    lawful = [("f", {"z": [1], "city": "Bern"}), ("go", {"city": "Oslo"})]
    assert calls_of(answer("I go.", lawful)) == lawful
    for before in ([], lawful):
        response = answer("", [*before, ("go", {"city": "Bern"})])
        call = response.json()["choices"][0]["message"]["tool_calls"][len(before)]
        jsonschema.validate(json.loads(call["function"]["arguments"]), CITY)


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize(
    ("syntax", "definition", "lawful"),
    [("lark", PATCH_GRAMMAR, PATCH), ("regex", r'\*\*\* Begin\n".+', '*** Begin\n"a</b\\')],
    ids=["lark", "regex"],
)
def test_a_custom_tools_input_follows_its_grammar(
    served, model, choice, syntax, definition, lawful
):
    def input_after(text):
        grammar = {"type": "grammar", "syntax": syntax, "definition": definition}
        body = {
            "input": "?",
            "tools": [{"type": "custom", "name": "edit", "format": grammar}],
            "tool_choice": choice,
            "reasoning": {"effort": "low"},
            "max_output_tokens": 400,
            "seed": dictate(served, model.writes("", "", [("edit", {"input": text})])),
        }
        call = served.http.post("/v1/responses", json=body).json()["output"][0]
        assert call["type"] == "custom_tool_call"
        return call["input"]

    assert input_after(lawful) == lawful
    assert input_after("Sure, here it is").startswith("*** Begin\n")
