"""Writes the router's replies as a message of Anthropic's, streamed or whole."""

import secrets
from collections.abc import Iterator

from splitserve.gateway.anthropic.errors import error_body
from splitserve.gateway.anthropic.requests import MessagesBody
from splitserve.gateway.blocks import Block, BlockCutter, Change
from splitserve.gateway.errors import ApiError, Json
from splitserve.gateway.events import encode_named_events
from splitserve.gateway.fields import to_json_text
from splitserve.gateway.packed_reasoning import pack_reasoning
from splitserve.gateway.whole import WholeAnswers
from splitserve.rpc.messages import to_json
from splitserve.v1.common_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_TOOL_CALLS
from splitserve.v1.router_pb2 import GenerateReply, Usage

_STOP_REASONS = {FINISH_REASON_LENGTH: "max_tokens", FINISH_REASON_TOOL_CALLS: "tool_use"}


class MessageWriter:
    """The ReplyWriter of one request."""

    keep_alive = encode_named_events([{"type": "ping"}])

    def __init__(self, body: MessagesBody) -> None:
        self.id = f"msg_{secrets.token_hex(12)}"
        self._shows_reasoning = not (body.thinking and body.thinking.display == "omitted")
        self._cutter = BlockCutter()
        self._has_started = False

    def whole(self, answers: WholeAnswers) -> Json:
        (answer,) = answers.take()
        reply = answer.reply
        ends = [change for change in self._cutter.push(reply) if change.step == "end"]
        content = [self._whole_block(change.block) for change in ends]
        message = self._message(reply, reply.usage) | {"content": content}
        return message | _ending(reply) | {"splitserve": to_json(reply.trace)}

    def error_body(self, error: ApiError) -> Json:
        return error_body(error)

    def events(self, reply: GenerateReply) -> bytes:
        return encode_named_events(self._events(reply))

    def error_event(self, error: ApiError) -> bytes:
        return encode_named_events([error_body(error)])

    def stream_end(self) -> bytes:
        return b""

    def _events(self, reply: GenerateReply) -> Iterator[Json]:
        if not self._has_started:
            self._has_started = True
            usage = Usage(prompt_tokens=reply.prompt_tokens, cached_tokens=reply.cached_tokens)
            yield {"type": "message_start", "message": self._message(reply, usage)}
        for change in self._cutter.push(reply):
            index = change.block.index
            if change.step == "begin":
                block = _empty_block(change.block)
                yield {"type": "content_block_start", "index": index, "content_block": block}
            elif delta := self._delta(change):
                yield {"type": "content_block_delta", "index": index, "delta": delta}
            if change.step == "end":
                yield {"type": "content_block_stop", "index": index}
        if reply.HasField("usage"):
            yield {
                "type": "message_delta",
                "delta": _ending(reply),
                "usage": _usage(reply.usage),
                "splitserve": to_json(reply.trace),
            }
            yield {"type": "message_stop"}

    def _delta(self, change: Change) -> Json | None:
        """A call's input is sent once it is whole, as clients fail on any that is no object."""
        block = change.block
        match change.step, block.kind:
            case "grow", "text":
                return {"type": "text_delta", "text": change.added}
            case "grow", "reasoning" if self._shows_reasoning:
                return {"type": "thinking_delta", "thinking": change.added}
            case "end", "reasoning":
                return {"type": "signature_delta", "signature": self._signature(block)}
            case "end", "call":
                return {"type": "input_json_delta", "partial_json": to_json_text(_input(block))}
        return None

    def _whole_block(self, block: Block) -> Json:
        content: Json = {"text": block.text}
        if block.kind == "reasoning":
            shown = block.text if self._shows_reasoning else ""
            content = {"thinking": shown, "signature": self._signature(block)}
        elif block.kind == "call":
            content = {"input": _input(block)}
        return _empty_block(block) | content

    def _signature(self, block: Block) -> str:
        """Clients drop reasoning with no signature, so even one that carries nothing is sent."""
        return pack_reasoning("" if self._shows_reasoning else block.text)

    def _message(self, reply: GenerateReply, usage: Usage) -> Json:
        return {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": reply.model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": _usage(usage),
            "system_fingerprint": reply.fingerprint or None,
        }


def _empty_block(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": "", "signature": ""}
    if block.kind == "call":
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": {}}
    return {"type": "text", "text": ""}


def _input(block: Block) -> Json:
    parsed = block.parsed_arguments()
    return {"arguments": block.text} if parsed is None else parsed


def _ending(reply: GenerateReply) -> Json:
    reason = _STOP_REASONS.get(reply.finish_reason)
    if reply.stop_string and not reason:
        return {"stop_reason": "stop_sequence", "stop_sequence": reply.stop_string}
    return {"stop_reason": reason or "end_turn", "stop_sequence": None}


def _usage(usage: Usage) -> Json:
    """Anthropic's `input_tokens` leaves out those that were read from the cache."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }
