"""The router's replies as OpenAI's objects, streamed and whole."""

import json
import math

import pytest

from splitserve.gateway.errors import ApiError
from splitserve.gateway.openai.chat_requests import ChatBody
from splitserve.gateway.openai.replies import ChatWriter, CompletionWriter
from splitserve.gateway.openai.requests import CompletionBody
from splitserve.gateway.whole import WholeAnswers, json_response
from splitserve.v1.common_pb2 import FINISH_REASON_STOP, FINISH_REASON_TOOL_CALLS
from splitserve.v1.router_pb2 import GenerateReply

ENDING = {
    "finish_reason": FINISH_REASON_STOP,
    "usage": {"prompt_tokens": 5, "completion_tokens": 3, "cached_tokens": 4},
    "trace": {"decode_worker": "decode-1"},
}


def chat_writer(**fields):
    return ChatWriter(ChatBody(messages=[{"role": "user", "content": "?"}], **fields))


def completion_writer(**fields):
    return CompletionWriter(CompletionBody(prompt="?", **fields))


def parse_events(data):
    *events, rest = data.split(b"\n\n")
    assert rest == b""
    assert all(event.startswith(b"data: ") for event in events)
    return [json.loads(event.removeprefix(b"data: ")) for event in events]


def chunks_of(writer, replies):
    return parse_events(b"".join(writer.events(reply) for reply in replies))


def whole_of(writer, replies):
    answers = WholeAnswers()
    for reply in replies:
        answers.add(reply)
    return json.loads(json_response(writer.whole(answers), answers.size, unread_timeout=1).body)


def scored(token, logprob=-1.0):
    return {"chosen": {"token_id": 9, "token": token, "logprob": logprob}}


def test_each_streamed_answer_names_its_role_once_and_every_chunk_names_the_model():
    replies = [
        GenerateReply(index=0, text="a", model="tiny"),
        GenerateReply(index=1, text="b"),
        GenerateReply(index=0, text="c"),
    ]
    chunks = chunks_of(chat_writer(request_id="mine"), replies)
    assert [chunk["choices"][0]["delta"] for chunk in chunks] == [
        {"role": "assistant", "content": "a"},
        {"role": "assistant", "content": "b"},
        {"content": "c"},
    ]
    envelopes = {(chunk["id"], chunk["object"], chunk["model"]) for chunk in chunks}
    assert envelopes == {("chatcmpl-mine", "chat.completion.chunk", "tiny")}


def test_the_last_chunk_has_the_trace_and_usage_gets_a_chunk_only_if_asked_for():
    (last,) = chunks_of(chat_writer(), [GenerateReply(**ENDING)])
    assert last["splitserve"]["decode_worker"] == "decode-1"
    assert "usage" not in last

    writer = chat_writer(stream_options={"include_usage": True})
    finishing, last = chunks_of(writer, [GenerateReply(**ENDING)])
    assert finishing["choices"][0]["finish_reason"] == "stop"
    assert "splitserve" not in finishing
    assert last["choices"] == []
    assert last["usage"]["total_tokens"] == 8
    assert last["usage"]["prompt_tokens_details"] == {"cached_tokens": 4}
    assert last["splitserve"]["decode_worker"] == "decode-1"


def test_a_whole_response_joins_interleaved_answers_in_order():
    replies = [
        GenerateReply(index=1, text="b", token_ids=[2], model="tiny"),
        GenerateReply(index=0, text="a", token_ids=[1], finish_reason=FINISH_REASON_STOP),
        GenerateReply(index=1, text="c", token_ids=[3], **ENDING),
    ]
    whole = whole_of(completion_writer(return_token_ids=True), replies)
    choices = [
        (choice["index"], choice["text"], choice["token_ids"]) for choice in whole["choices"]
    ]
    assert choices == [(0, "a", [1]), (1, "bc", [2, 3])]
    assert whole["object"] == "text_completion"
    assert whole["usage"]["completion_tokens"] == 3


def test_a_tool_call_streams_in_pieces_and_is_whole_otherwise():
    replies = [
        GenerateReply(reasoning="hm", tool_calls=[{"id": "call_1", "name": "f", "arguments": "{"}]),
        GenerateReply(tool_calls=[{"arguments": "}"}], finish_reason=FINISH_REASON_TOOL_CALLS),
    ]
    first, second = [chunk["choices"][0]["delta"] for chunk in chunks_of(chat_writer(), replies)]
    opening = {"id": "call_1", "type": "function"}
    assert first["tool_calls"] == [
        {"index": 0, **opening, "function": {"name": "f", "arguments": "{"}}
    ]
    assert second["tool_calls"] == [{"index": 0, "function": {"arguments": "}"}}]

    (choice,) = whole_of(chat_writer(), replies)["choices"]
    assert choice["finish_reason"] == "tool_calls"
    assert choice["message"] == {
        "role": "assistant",
        "content": None,
        "reasoning": "hm",
        "reasoning_content": "hm",
        "tool_calls": [{**opening, "function": {"name": "f", "arguments": "{}"}}],
    }


@pytest.mark.parametrize(
    ("token", "text"), [(b"fox", "fox"), (b"\xe7\x8b", "bytes:\\xe7\\x8b"), (b"", "token_id:9")]
)
def test_any_token_and_any_logprob_can_be_written_as_json(token, text):
    (chunk,) = chunks_of(chat_writer(), [GenerateReply(logprobs=[scored(token, -math.inf)])])
    assert chunk["choices"][0]["logprobs"]["content"] == [
        {"token": text, "logprob": -9999, "bytes": list(token), "top_logprobs": []}
    ]


def test_an_echos_offsets_count_characters_and_leave_out_an_added_bos():
    prompt_tokens = [b"<bos>", b"a", b"\xe7\x8b", b"\x90"]
    echo = {"text": "a狐", "logprobs": [scored(token) for token in prompt_tokens]}
    replies = [
        GenerateReply(echo=echo, text="bc", logprobs=[scored(b"bc")]),
        GenerateReply(text="d", logprobs=[scored(b"d")]),
    ]
    writer = completion_writer(echo=True, logprobs=1)
    first, second = [chunk["choices"][0] for chunk in chunks_of(writer, replies)]
    assert first["text"] == "a狐bc"
    assert first["logprobs"]["text_offset"] == [0, 0, 1, 2, 2]
    assert first["logprobs"]["token_logprobs"] == [None, -1, -1, -1, -1]
    assert second["logprobs"]["text_offset"] == [4]


def test_a_failed_stream_gets_the_errors_body_as_an_event_and_ends_as_usual():
    writer = chat_writer()
    error = ApiError(503, "Half a character: \ud800")
    body = {
        "error": {
            "message": "Half a character: \\ud800",
            "type": "server_error",
            "param": None,
            "code": None,
        }
    }
    assert writer.error_body(error) == body
    assert parse_events(writer.error_event(error)) == [body]
    assert writer.stream_end() == b"data: [DONE]\n\n"
