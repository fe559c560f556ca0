"""How an answer turns decode's tokens into text, reasoning and tool calls."""

import pytest

from splitserve.errors import InvalidRequestError
from splitserve.router.answer import Answer
from splitserve.router.request import prepare
from splitserve.rpc.messages import join_replies
from splitserve.v1.common_pb2 import (
    FINISH_REASON_LENGTH,
    FINISH_REASON_STOP,
    FINISH_REASON_TOOL_CALLS,
)
from splitserve.v1.decode_pb2 import DecodeReply, Scores
from splitserve.v1.router_pb2 import GenerateRequest
from tests.support.checkpoints import EOS

CHAT = {"messages": [{"role": "user", "content": "?"}]}
THINKING = CHAT | {"chat_template_kwargs_json": '{"thinking": true}'}
WITH_TOOLS = CHAT | {"tools": [{"name": "first"}, {"name": "second"}]}
TWO_CALLS = (
    "Sure<｜tool▁calls▁begin｜>"
    '<｜tool▁call▁begin｜>first<｜tool▁sep｜>{"a": 1}<｜tool▁call▁end｜>'
    "<｜tool▁call▁begin｜>second<｜tool▁sep｜>{}<｜tool▁call▁end｜>"
    "<｜tool▁calls▁end｜>"
)


def make_answer(model, **fields):
    return Answer(prepare(GenerateRequest(**fields), model, max_model_len=2000), index=0)


def encode(model, text):
    return model.tokenizer.encode(text, False)


def feed(answer, tokens, finish_reason=FINISH_REASON_LENGTH, tokens_per_reply=1):
    """Gives the answer its tokens until it finishes, and returns its replies as one."""
    replies = []
    for start in range(0, len(tokens), tokens_per_reply):
        decoded = DecodeReply(tokens=tokens[start : start + tokens_per_reply])
        if start + tokens_per_reply >= len(tokens):
            decoded.finish_reason = finish_reason
        replies.append(answer.take(decoded))
        if replies[-1].finish_reason:
            break
    return join_replies(replies)


@pytest.mark.parametrize("tokens_per_reply", [1, 3, 100])
def test_a_stop_string_and_the_tokens_after_it_are_dropped(model, tokens_per_reply):
    answer = make_answer(model, prompt="?", stop=["own f"])
    tokens = encode(model, "the quick brown fox jumps over")
    reply = feed(answer, tokens, tokens_per_reply=tokens_per_reply)
    assert reply.text == "the quick br"
    assert reply.finish_reason == FINISH_REASON_STOP
    assert reply.token_ids == answer.tokens == encode(model, "the quick brown fox")


def test_text_that_only_began_a_stop_string_comes_at_the_end(model):
    reply = feed(make_answer(model, prompt="?", stop=["dog house"]), encode(model, "lazy dog"))
    assert reply.text == "lazy dog"
    assert reply.finish_reason == FINISH_REASON_LENGTH


def test_a_stop_string_does_not_count_before_min_tokens(model):
    answer = make_answer(model, prompt="?", stop=["fox"], min_tokens=2)
    assert feed(answer, encode(model, " fox dog fox dog")).text == " fox dog "


@pytest.mark.parametrize(
    ("finish_reason", "text"), [(FINISH_REASON_STOP, " fox"), (FINISH_REASON_LENGTH, " fox dog")]
)
def test_the_last_token_is_text_unless_it_is_a_stop_token(model, finish_reason, text):
    tokens = encode(model, " fox dog")
    reply = feed(make_answer(model, prompt="?"), tokens, finish_reason)
    assert reply.text == text
    assert reply.token_ids == tokens


def test_reasoning_is_split_off_and_the_blank_lines_after_it_stop_nothing(model):
    answer = make_answer(model, **THINKING, stop=["\n"])
    reply = feed(answer, encode(model, " quick fox</think>\n\n dog\nthe rest"))
    assert reply.reasoning == " quick fox"
    assert answer.reasoning_tokens == 2
    assert reply.text == "\n\n dog"


@pytest.mark.parametrize("tokens_per_reply", [1, 100])
def test_tool_calls_get_an_index_an_id_and_their_own_finish_reason(model, tokens_per_reply):
    tokens = [*encode(model, TWO_CALLS), EOS]
    reply = feed(make_answer(model, **WITH_TOOLS), tokens, FINISH_REASON_STOP, tokens_per_reply)
    calls = [(call.index, call.name, call.arguments) for call in reply.tool_calls]
    assert calls == [(0, "first", '{"a": 1}'), (1, "second", "{}")]
    assert reply.tool_calls[0].id != reply.tool_calls[1].id
    assert reply.text == "Sure"
    assert reply.finish_reason == FINISH_REASON_TOOL_CALLS


def test_a_single_tool_call_ends_the_answer(model):
    reply = feed(make_answer(model, **WITH_TOOLS, single_tool_call=True), encode(model, TWO_CALLS))
    assert [call.name for call in reply.tool_calls] == ["first"]
    assert reply.finish_reason == FINISH_REASON_TOOL_CALLS


def test_an_answer_resumed_at_any_token_has_no_gap_and_no_repeat(model):
    text = "the 狐 jumps over the lazy dog"
    settings = {"prompt": "?", "stop": ["over there"]}
    tokens = encode(model, text)
    for cut in range(1, len(tokens)):
        before = make_answer(model, **settings).take(DecodeReply(tokens=tokens[:cut]))
        resumed = make_answer(
            model, **settings, resume={"answers": {0: {"token_ids": tokens[:cut]}}}
        )
        assert before.text + feed(resumed, tokens[cut:]).text == text


def test_an_answer_cannot_be_resumed_beyond_its_stop_string(model):
    resume = {"answers": {0: {"token_ids": encode(model, " fox dog")}}}
    with pytest.raises(InvalidRequestError, match="already contains a stop string"):
        make_answer(model, prompt="?", stop=["fox"], resume=resume)


def test_an_echo_scores_the_prompt_and_may_come_without_tokens(model):
    prompt = encode(model, " fox dog")
    answer = make_answer(model, prompt_token_ids=prompt, echo=True, logprobs=0, max_tokens=0)
    echo = answer.echo([Scores(logprob=-1.5)])
    assert echo.text == " fox dog"
    scored = [(entry.chosen.token, entry.chosen.logprob) for entry in echo.logprobs]
    assert scored == [(b" fox", 0), (b" dog", -1.5)]
    reply = answer.take(DecodeReply(tokens=prompt[:1]))
    assert not reply.token_ids
    assert reply.finish_reason == FINISH_REASON_LENGTH
