"""The streams of the Messages and Responses APIs, as each SDK checks and joins them.

However an answer's tokens are divided among replies, its events add up to the plain reply.
"""

import json
import re

import anthropic
import httpx2
import openai
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from openai.types.responses import Response, ResponseStreamEvent

from splitserve.gateway.anthropic.replies import MessageWriter
from splitserve.gateway.anthropic.requests import MessagesBody
from splitserve.gateway.errors import ApiError
from splitserve.gateway.responses.replies import ResponseWriter
from splitserve.gateway.responses.requests import ResponsesBody
from splitserve.gateway.whole import WholeAnswers
from splitserve.router.answer import Answer
from splitserve.router.model import Model
from splitserve.router.request import prepare
from splitserve.text.chat import ChatFormat
from splitserve.text.dsml import VALUE_END
from splitserve.text.template import ChatTemplate
from splitserve.text.tokenizer import Tokenizer
from splitserve.v1.common_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP
from splitserve.v1.decode_pb2 import DecodeReply
from splitserve.v1.router_pb2 import GenerateReply
from tests.support.chat_models import R1_MODEL, V4_MODEL
from tests.support.checkpoints import EOS, VOCABULARY

CALLS = [("go", {"to": '東京 "x"', "n": [1]}), ("edit", {"input": "a\nb"}), ("far__go", {})]
IN_FULL = V4_MODEL.writes("so 狐", "I go.", CALLS)
# Each is a model, what it writes, and whether it gets to its end.
ANSWERS = {
    "everything": (V4_MODEL, IN_FULL, True),
    "nothing": (V4_MODEL, "</think>", True),
    "a stop string": (V4_MODEL, "END</think>a END b", True),
    "cut in the reasoning": (V4_MODEL, "so so", False),
    "cut in a call": (V4_MODEL, IN_FULL.partition('"x"')[0], False),
    "text after calls": (V4_MODEL, V4_MODEL.writes("", "", CALLS[:1]) + "late", True),
    "text among arguments": (V4_MODEL, IN_FULL.replace(VALUE_END, f"{VALUE_END}oops", 1), True),
    "arguments that are no JSON": (
        R1_MODEL,
        R1_MODEL.writes("a", "b", CALLS[:2]).replace('{"', "'"),
        True,
    ),
}
MESSAGES_BODY = MessagesBody(
    messages=[{"role": "user", "content": "?"}],
    tools=[{"name": "go", "input_schema": {}}],
    thinking={"type": "adaptive"},
    stop_sequences=["END"],
    max_tokens=999,
)
FUNCTION = {"type": "function", "name": "go"}
RESPONSES_BODY = ResponsesBody(
    input="?",
    tools=[
        FUNCTION,
        {"type": "custom", "name": "edit"},
        {"type": "namespace", "name": "far", "tools": [FUNCTION]},
    ],
    reasoning={"effort": "low"},
    include=["reasoning.encrypted_content"],
    stop=["END"],
)
each_answer = pytest.mark.parametrize("name", ANSWERS)


def divisions(name, body):
    """Yields the router's replies, a token in each, and then in two parts at every point."""
    chat_model, text, is_whole = ANSWERS[name]
    files = chat_model.text_files()
    tokenizer = Tokenizer(files)
    chat = ChatFormat(ChatTemplate(files.chat_template, files.special_tokens))
    job = prepare(body.to_grpc(), Model("tiny", tokenizer, chat, VOCABULARY, 16, {}), 4096)
    tokens = tokenizer.encode(text, add_special_tokens=False) + [EOS] * is_whole
    in_two = [[tokens[:cut], tokens[cut:]] for cut in range(len(tokens))]
    for parts in [[[token] for token in tokens], *in_two]:
        answer = Answer(job, 0)
        replies = []
        for part in parts:
            decoded = DecodeReply(tokens=part)
            if part is parts[-1]:
                decoded.finish_reason = FINISH_REASON_STOP if is_whole else FINISH_REASON_LENGTH
            replies.append(answer.take(decoded))
            if replies[-1].finish_reason:
                break
        replies[0].MergeFrom(GenerateReply(model="tiny", prompt_tokens=40, cached_tokens=16))
        usage = {"prompt_tokens": 40, "cached_tokens": 16, "completion_tokens": len(answer.tokens)}
        replies[-1].MergeFrom(GenerateReply(usage=usage))
        yield replies


def plain(writer, replies):
    answers = WholeAnswers()
    for reply in replies:
        answers.add(reply)
    return writer.whole(answers)


def validated(kind, stream):
    lines = [line for line in stream.split(b"\n") if line.startswith(b"data: ")]
    return [kind.validate_json(line.removeprefix(b"data: "), strict=True) for line in lines]


def client_that_reads(kind, stream_of):
    def respond(_):
        headers = {"content-type": "text/event-stream"}
        return httpx2.Response(200, content=stream_of(), headers=headers)

    return kind(api_key="none", http_client=httpx2.Client(transport=httpx2.MockTransport(respond)))


def without_ids(reply):
    text = reply.model_dump_json(exclude_none=True, warnings=False)
    fields = json.loads(re.sub(r"[0-9a-f]{24}", "ID", text))
    return {name: fields[name] for name in fields.keys() - {"created_at", "splitserve"}}


MESSAGE_EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)
RESPONSE_EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


@each_answer
def test_a_messages_stream_joins_to_the_plain_message(name):
    client = client_that_reads(anthropic.Anthropic, lambda: stream)
    messages = []
    for replies in divisions(name, MESSAGES_BODY):
        stream = b"".join(map(MessageWriter(MESSAGES_BODY).events, replies))
        steps = " ".join(event.type for event in validated(MESSAGE_EVENT, stream))
        block = "content_block_start (content_block_delta )+content_block_stop "
        assert re.fullmatch(f"message_start ({block})*message_delta message_stop", steps)
        with client.messages.stream(model="tiny", messages=[], max_tokens=1) as events:
            messages.append(without_ids(events.get_final_message()))
        whole = plain(MessageWriter(MESSAGES_BODY), replies)
        messages.append(without_ids(Message.model_validate(whole, strict=True)))
    assert all(message == messages[0] for message in messages)


def joined_deltas(events):
    texts = {}
    for event in events:
        if event.type.endswith(".delta"):
            texts[event.item_id] = texts.get(event.item_id, "") + event.delta
    return texts


def text_of(item):
    if item.type in ("message", "reasoning"):
        return item.content[0].text
    return item.arguments if item.type == "function_call" else item.input


@each_answer
def test_a_responses_stream_joins_to_the_plain_response(name):
    client = client_that_reads(openai.OpenAI, lambda: stream)
    responses = []
    for replies in divisions(name, RESPONSES_BODY):
        stream = b"".join(map(ResponseWriter(RESPONSES_BODY).events, replies))
        events = validated(RESPONSE_EVENT, stream)
        assert [event.sequence_number for event in events] == list(range(len(events)))
        assert (events[0].type, events[0].response.output) == ("response.created", [])
        response = events[-1].response
        assert joined_deltas(events) == {item.id: text_of(item) for item in response.output}
        done = [event.item for event in events if event.type == "response.output_item.done"]
        assert done == response.output
        if not responses:
            # The SDK's own reader is slow, so it gets only the stream that has the most events.
            with client.responses.stream(model="tiny", input="?") as sdk_events:
                assert [event.type for event in sdk_events] == [event.type for event in events]
        whole = json.dumps(plain(ResponseWriter(RESPONSES_BODY), replies))
        responses += map(without_ids, [response, Response.model_validate_json(whole, strict=True)])
    assert all(response == responses[0] for response in responses)


@pytest.mark.parametrize(
    ("name", "stop_reason", "blocks"),
    [
        ("everything", "tool_use", ["so 狐", "I go.", *(arguments for _, arguments in CALLS)]),
        ("nothing", "end_turn", []),
        ("a stop string", "stop_sequence", ["END", "a "]),
        ("cut in a call", "max_tokens", ["so 狐", "I go.", {"to": "東京 "}]),
        ("text after calls", "tool_use", [CALLS[0][1], "late"]),
    ],
)
def test_a_message_has_what_the_model_wrote(name, stop_reason, blocks):
    message = plain(MessageWriter(MESSAGES_BODY), next(divisions(name, MESSAGES_BODY)))
    field_of = {"thinking": "thinking", "text": "text", "tool_use": "input"}
    assert [block[field_of[block["type"]]] for block in message["content"]] == blocks
    assert message["stop_reason"] == stop_reason
    assert message["stop_sequence"] == ("END" if stop_reason == "stop_sequence" else None)
    usage = message["usage"]
    assert (usage["input_tokens"], usage["cache_read_input_tokens"]) == (24, 16)


def test_a_response_names_each_call_as_its_tool_was_declared():
    replies = next(divisions("everything", RESPONSES_BODY))
    *_, function, custom, namespaced = plain(ResponseWriter(RESPONSES_BODY), replies)["output"]
    assert (function["type"], json.loads(function["arguments"])) == ("function_call", CALLS[0][1])
    assert (custom["type"], custom["input"]) == ("custom_tool_call", "a\nb")
    assert (namespaced["namespace"], namespaced["name"]) == ("far", "go")


def test_only_the_item_that_was_cut_off_is_incomplete():
    replies = next(divisions("cut in a call", RESPONSES_BODY))
    response = plain(ResponseWriter(RESPONSES_BODY), replies)
    assert [item["status"] for item in response["output"]] == [*["completed"] * 2, "incomplete"]
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}


def test_a_stream_that_fails_says_so_in_its_own_form():
    error = ApiError(503, "No decode worker is ready.")
    *_, failed = validated(RESPONSE_EVENT, ResponseWriter(RESPONSES_BODY).error_event(error))
    assert (failed.type, failed.response.error.message) == ("response.failed", error.message)

    writer = MessageWriter(MESSAGES_BODY)
    stream = writer.keep_alive + writer.error_event(error)
    client = client_that_reads(anthropic.Anthropic, lambda: stream)
    with pytest.raises(anthropic.APIStatusError, match="overloaded_error"):
        list(client.messages.create(model="tiny", messages=[], max_tokens=1, stream=True))
