"""GLM's calls, whose values are strings or JSON as the tool's schema says."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from splitserve.text.parser import AnswerPart
from splitserve.text.tools import GLM, Tool
from tests.text.parsing import parse

OPENING = "<tool_call>go<arg_key>a</arg_key><arg_value>"
DEFINITIONS = {"count": {"type": "integer"}, "loop": {"anyOf": [{"$ref": "#/$defs/loop"}]}}
OPTIONAL_TEXT = {"anyOf": [{"type": "string"}, {"type": "null"}], "default": None}


def pieces(text, schema):
    """The pieces of an answer, which must be the same character by character."""
    form = GLM.for_tools([Tool("go", "", {"properties": {"a": schema}, "$defs": DEFINITIONS})])
    whole = parse([text], "closed", form)
    assert parse(list(text), "closed", form) == whole
    return [(part, piece) for part, piece in whole if piece]


def value_of(written, schema):
    name, (part, arguments) = pieces(f"{OPENING}{written}</arg_value></tool_call>", schema)
    assert (name, part) == ((AnswerPart.NAME, "go"), AnswerPart.ARGUMENTS)
    return json.loads(arguments)["a"]


@pytest.mark.parametrize(
    ("written", "schema", "value"),
    [
        ("12", {"type": "string"}, "12"),
        (' "a"\n', {"type": "string"}, ' "a"\n'),
        ("12", {"type": "integer"}, 12),
        ("twelve", {"type": "integer"}, "twelve"),
        ("NaN", {"type": "number"}, "NaN"),
        ("12", {"$ref": "#/$defs/count"}, 12),
        ("12", {"$ref": "#/$defs/loop"}, "12"),
        ("12", {"enum": ["12", "13"]}, "12"),
        ("12", {"enum": [12, 13]}, 12),
        ("12", OPTIONAL_TEXT, "12"),
        ('"a"', OPTIONAL_TEXT, '"a"'),
        ("null", OPTIONAL_TEXT, None),
        ('{"b": [1]}', {"type": ["object", "string"]}, {"b": [1]}),
        ("[1]", {}, [1]),
        ("ab", {"type": "string", "pattern": "^ab$"}, "ab"),
        # A grammar has such a string written as JSON.
        ('"ab"', {"type": "string", "pattern": "^ab$"}, "ab"),
    ],
)
def test_a_value_has_the_type_that_its_schema_allows(written, schema, value):
    assert value_of(written, schema) == value


keywords = st.sampled_from(["type", "anyOf", "oneOf", "enum", "const", "$ref", "string", "#/$defs"])
nonsense = st.recursive(
    st.none() | st.integers() | keywords,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keywords, inner, max_size=3),
)


@given(schema=nonsense)
def test_a_schema_that_is_no_schema_still_gives_a_value(schema):
    assert value_of("12", schema) in (12, "12")


@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        ("<tool_call>go</tool_call>", "{}"),
        (
            "<tool_call>go\n<arg_key>a</arg_key>\n<arg_value>b</arg_value>\n</tool_call>",
            '{"a": "b"}',
        ),
        ('<tool_call>go{"a": "b"}</tool_call>', '{"a": "b"}'),
        (f"{OPENING}b</tool_call>", '{"a": "b"}'),
        (f"{OPENING}b", '{"a": "b'),
        (f"{OPENING}b</arg_value>", '{"a": "b"'),
    ],
)
def test_a_careless_call_is_json_and_a_cut_one_is_not(text, arguments):
    expected = [(AnswerPart.NAME, "go"), (AnswerPart.ARGUMENTS, arguments)]
    assert pieces(text, {"type": "string"}) == expected


@pytest.mark.parametrize("inside", ["I will not", '{"name": "go"}'])
def test_a_call_with_no_name_is_text(inside):
    assert pieces(f"<tool_call>{inside}</tool_call>", {}) == [(AnswerPart.TEXT, inside)]
