"""Requests that are refused before any work."""

import pytest

from splitserve.errors import InvalidRequestError
from splitserve.router.chat import parse_object
from splitserve.router.request import prepare
from splitserve.rpc.limits import SCHEMA_DEPTH
from splitserve.v1.router_pb2 import GenerateRequest

QUESTION = {"role": "user", "content": "?"}
BEGUN_ANSWER = {"role": "assistant", "content": '{"a": '}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"messages": [{"role": "User", "content": "?"}]}, "role"),
        (
            {
                "messages": [QUESTION, BEGUN_ANSWER],
                "continue_final_message": True,
                "json_schema": "{}",
            },
            "continued",
        ),
        ({}, "exactly one"),
        ({"prompt": "", "prompt_token_ids": [5]}, "exactly one"),
        ({"messages": [QUESTION], "tool_choice": "required"}, "asks for a tool"),
        ({"messages": [QUESTION], "tools": [{"name": "a"}], "required_tool": "b"}, "asks for b"),
        (
            {"prompt": "?", "max_tokens": 1, "resume": {"answers": {0: {"token_ids": [5]}}}},
            "resumed answer's tokens",
        ),
    ],
)
def test_what_would_give_a_wrong_answer_is_refused(model, fields, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        prepare(GenerateRequest(**fields), model, max_model_len=99)


def test_json_may_be_nested_to_the_limit_and_no_deeper():
    def nested(depth):
        return '{"a": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}"

    assert "a" in parse_object(nested(SCHEMA_DEPTH.most), "schema")
    with pytest.raises(InvalidRequestError, match="nested"):
        parse_object(nested(SCHEMA_DEPTH.most + 1), "schema")
