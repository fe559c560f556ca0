"""Calls as Qwen and Hermes really write them."""

import pytest

from splitserve.text.parser import AnswerParser, AnswerPart
from splitserve.text.tools import HERMES
from tests.text.parsing import every_split, parse

END = (AnswerPart.BETWEEN_CALLS, "")


def call(arguments):
    return [(AnswerPart.NAME, "f"), (AnswerPart.ARGUMENTS, arguments)]


@pytest.mark.parametrize(
    ("written", "pieces"),
    [
        ('{"name":"f","arguments":{"a":"}\\"{"}}</tool_call>', [*call('{"a":"}\\"{"}'), END]),
        ('\n{"arguments": {"a": 1}, "name": "f"}\n</tool_call>', [*call('{"a": 1}'), END]),
        ('{"name": "f", "arguments": "{\\"a\\": 1}"}</tool_call>', [*call('{"a": 1}'), END]),
        ('{"name": "f"}</tool_call>', [*call("{}"), END]),
        ('{"name": "f", "arguments": {}}', call("{}")),
        ('{"name": "f", "arguments": {"a": "cut', call('{"a": "cut')),
        ("no call</tool_call>!", [(AnswerPart.TEXT, "no call!")]),
    ],
)
def test_a_call_is_read_alike_at_every_split(written, pieces):
    for chunks in every_split(f"\n\n<tool_call>{written}"):
        assert parse(chunks, "closed", HERMES) == pieces


def test_arguments_stream_before_they_end():
    pieces = AnswerParser("closed", HERMES).push(
        '<tool_call>\n{"name": "f", "arguments": {"a": "so'
    )
    assert list(pieces) == call('{"a": "so')
