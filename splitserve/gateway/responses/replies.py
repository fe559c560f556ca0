"""Writes the router's replies as a response object, streamed or whole."""

import secrets
import time
from collections.abc import Iterable, Iterator
from itertools import count

from splitserve.gateway.blocks import Block, BlockCutter, Change
from splitserve.gateway.errors import ApiError, Json
from splitserve.gateway.events import encode_named_events
from splitserve.gateway.openai.errors import error_body
from splitserve.gateway.responses.items import (
    MessageOutput,
    OutputItem,
    ReasoningOutput,
    call_output,
)
from splitserve.gateway.responses.requests import ResponsesBody
from splitserve.gateway.whole import WholeAnswers
from splitserve.rpc.messages import to_json
from splitserve.v1.common_pb2 import FINISH_REASON_LENGTH
from splitserve.v1.router_pb2 import GenerateReply, Usage

# A response repeats these fields of its request.
_REPEATED_FIELDS = {
    *("instructions", "max_output_tokens", "metadata", "temperature", "top_p", "text"),
    *("tools", "tool_choice", "parallel_tool_calls"),
}


class ResponseWriter:
    """The ReplyWriter of one request."""

    # This is a comment, as the API has no event for it.
    keep_alive = b": keep-alive\n\n"

    def __init__(self, body: ResponsesBody) -> None:
        self.id = f"resp_{secrets.token_hex(12)}"
        self._tools = body.declared_tools
        self._includes_reasoning = body.include_reasoning
        self._packs_reasoning = "reasoning.encrypted_content" in body.include
        self._response = {
            "id": self.id,
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "model": body.model,
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "store": False,
            **body.model_dump(include=_REPEATED_FIELDS, by_alias=True, exclude_none=True),
        }
        self._cutter = BlockCutter()
        self._item: OutputItem | None = None
        self._output: list[Json] = []
        self._numbers = count()
        self._has_started = False

    def whole(self, answers: WholeAnswers) -> Json:
        (answer,) = answers.take()
        *_, last_event = self._events(answer.reply)
        response: Json = last_event["response"]
        return response

    def error_body(self, error: ApiError) -> Json:
        return error_body(error)

    def events(self, reply: GenerateReply) -> bytes:
        return self._encode(self._events(reply))

    def error_event(self, error: ApiError) -> bytes:
        code = "invalid_prompt" if error.status < 500 else "server_error"
        if error.status == 429:
            code = "rate_limit_exceeded"
        failure = {"code": code, "message": error.message}
        response = self._response | {"status": "failed", "output": self._output, "error": failure}
        return self._encode([*self._start(), {"type": "response.failed", "response": response}])

    def stream_end(self) -> bytes:
        return b""

    def _encode(self, events: Iterable[Json]) -> bytes:
        return encode_named_events(
            event | {"sequence_number": next(self._numbers)} for event in events
        )

    def _start(self) -> Iterator[Json]:
        if not self._has_started:
            self._has_started = True
            yield {"type": "response.created", "response": self._response}
            yield {"type": "response.in_progress", "response": self._response}

    def _events(self, reply: GenerateReply) -> Iterator[Json]:
        if not self._has_started:
            self._response |= {
                "model": reply.model,
                "system_fingerprint": reply.fingerprint or None,
            }
        yield from self._start()
        if not self._includes_reasoning:
            reply.reasoning = ""
        status = "incomplete" if reply.finish_reason == FINISH_REASON_LENGTH else "completed"
        changes = list(self._cutter.push(reply))
        for change in changes:
            # Only the item in which the answer was cut off is incomplete.
            yield from self._item_events(change, status if change is changes[-1] else "completed")
        if reply.HasField("usage"):
            yield {"type": f"response.{status}", "response": self._finished(reply, status)}

    def _item_events(self, change: Change, closing_status: str) -> Iterator[Json]:
        if change.step == "begin":
            self._item = self._new_item(change.block)
        assert self._item
        item = self._item
        place = {"output_index": change.block.index}
        of_item = place | {"item_id": item.id}
        if change.step == "begin":
            described = _describe(item, "in_progress")
            yield {"type": "response.output_item.added", "item": described} | place
            yield from (event | of_item for event in item.opening_events())
        elif change.step == "grow":
            yield from (event | of_item for event in item.growth_events(change.added))
        else:
            yield from (event | of_item for event in item.closing_events())
            self._output.append(_describe(item, closing_status))
            yield {"type": "response.output_item.done", "item": self._output[-1]} | place

    def _new_item(self, block: Block) -> OutputItem:
        if block.kind == "call":
            return call_output(block, self._tools.get(block.name))
        if block.kind == "reasoning":
            return ReasoningOutput(block, self._packs_reasoning)
        return MessageOutput(block)

    def _finished(self, reply: GenerateReply, status: str) -> Json:
        return self._response | {
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"}
            if status == "incomplete"
            else None,
            "output": self._output,
            "usage": _usage(reply.usage),
            "splitserve": to_json(reply.trace),
        }


def _describe(item: OutputItem, status: str) -> Json:
    return {"id": item.id, "status": status} | item.describe(status)


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
