"""Requests that are refused before any work."""

import pytest

from splitserve.errors import InvalidRequestError
from splitserve.router.request import Model, prepare
from splitserve.text.chat import ChatFormat
from splitserve.text.files import TextFiles
from splitserve.text.template import ChatTemplate
from splitserve.text.tokenizer import Tokenizer
from splitserve.v1.router_pb2 import GenerateRequest
from tests.support.checkpoints import TEMPLATE

BEGUN = [{"role": "user", "content": "?"}, {"role": "assistant", "content": '{"a": '}]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"messages": [{"role": "User", "content": "?"}]}, "role"),
        ({"messages": BEGUN, "continue_final_message": True, "json_schema": "{}"}, "continued"),
    ],
)
def test_what_would_give_a_wrong_answer_is_refused(checkpoints, fields, cause):
    tokenizer = Tokenizer(TextFiles.read(checkpoints["v3"]))
    model = Model("m", tokenizer, ChatFormat(ChatTemplate(TEMPLATE, {})), 400, 16, {})
    with pytest.raises(InvalidRequestError, match=cause):
        prepare(GenerateRequest(**fields), model, 99)
