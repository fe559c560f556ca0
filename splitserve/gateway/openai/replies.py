"""Writes the router's replies as OpenAI's objects, streamed or whole."""

import secrets
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator
from typing import Any

from splitserve.gateway.openai.requests import GenerationBody
from splitserve.rpc.messages import join_answers, join_replies, to_json
from splitserve.v1.common_pb2 import (
    FINISH_REASON_LENGTH,
    FINISH_REASON_STOP,
    FINISH_REASON_TOOL_CALLS,
)
from splitserve.v1.router_pb2 import GenerateReply, Logprob, ToolCall

Json = dict[str, Any]

_FINISH_REASONS = {
    FINISH_REASON_STOP: "stop",
    FINISH_REASON_LENGTH: "length",
    FINISH_REASON_TOOL_CALLS: "tool_calls",
}
_LEAST_LOGPROB = -9999.0  # JSON has no infinity


class Writer(ABC):
    """One for each request."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, body: GenerationBody) -> None:
        self.id = f"{self.id_prefix}-{body.request_id[:128] or secrets.token_hex(12)}"
        self._body = body
        self._created = int(time.time())
        self._model = ""

    def chunks(self, reply: GenerateReply) -> Iterator[Json]:
        self._model = self._model or reply.model
        chunk = self._envelope(self.chunk_object, [self._choice(reply, streamed=True)])
        if reply.HasField("usage"):
            if self._body.stream_options.include_usage:
                yield chunk
                chunk = self._envelope(self.chunk_object, []) | {"usage": _usage(reply)}
            chunk["splitserve"] = to_json(reply.trace)
        yield chunk

    def whole(self, replies: list[GenerateReply]) -> Json:
        self._model = replies[0].model
        choices = [self._choice(answer, streamed=False) for answer in join_answers(replies)]
        ending = {"usage": _usage(replies[-1]), "splitserve": to_json(replies[-1].trace)}
        return self._envelope(self.whole_object, choices) | ending

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        return {
            "id": self.id,
            "object": kind,
            "created": self._created,
            "model": self._model,
            "choices": choices,
        }

    def _choice(self, reply: GenerateReply, streamed: bool) -> Json:
        choice = {
            "index": reply.index,
            **self._content(reply, streamed),
            "logprobs": self._logprobs(reply) if reply.logprobs else None,
            "finish_reason": _FINISH_REASONS.get(reply.finish_reason),
        }
        if self._body.return_token_ids:
            choice["token_ids"] = list(reply.token_ids)
        return choice

    @abstractmethod
    def _content(self, reply: GenerateReply, streamed: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, reply: GenerateReply) -> Json: ...


class ChatWriter(Writer):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: GenerationBody) -> None:
        super().__init__(body)
        self._begun: set[int] = set()

    def _content(self, reply: GenerateReply, streamed: bool) -> Json:
        role = {} if reply.index in self._begun else {"role": "assistant"}
        self._begun.add(reply.index)
        # Clients tell a turn that only reasoned or called tools by its null content.
        is_other = reply.reasoning or reply.tool_calls
        message: Json = role | {"content": reply.text or (None if is_other else "")}
        if reply.reasoning:
            message["reasoning_content"] = reply.reasoning
        if reply.tool_calls:
            message["tool_calls"] = [_tool_call(call, streamed) for call in reply.tool_calls]
        return {"delta" if streamed else "message": message}

    def _logprobs(self, reply: GenerateReply) -> Json:
        def describe(entry: Logprob) -> Json:
            return {"token": _spelling(entry), "logprob": _value(entry), "bytes": list(entry.token)}

        content = [
            describe(token.chosen) | {"top_logprobs": [describe(entry) for entry in token.top]}
            for token in reply.logprobs
        ]
        return {"content": content}


class CompletionWriter(Writer):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, body: GenerationBody) -> None:
        super().__init__(body)
        self._characters: Counter[int] = Counter()

    def _choice(self, reply: GenerateReply, streamed: bool) -> Json:
        if not reply.HasField("echo"):
            return super()._choice(reply, streamed)
        echo = GenerateReply(index=reply.index, text=reply.echo.text, logprobs=reply.echo.logprobs)
        if echo.logprobs and not echo.text.encode().startswith(
            bos := echo.logprobs[0].chosen.token
        ):
            self._characters[reply.index] -= _characters(bos)  # the tokenizer added it
        choice = super()._choice(join_replies([echo, reply]), streamed)
        if logprobs := choice["logprobs"]:  # nothing predicts the first token
            logprobs["token_logprobs"][0] = logprobs["top_logprobs"][0] = None
        if self._body.return_token_ids:
            choice["prompt_token_ids"] = list(reply.echo.token_ids)
        return choice

    def _content(self, reply: GenerateReply, streamed: bool) -> Json:
        return {"text": reply.text}

    def _logprobs(self, reply: GenerateReply) -> Json:
        offsets = []
        for token in reply.logprobs:
            offsets.append(max(0, self._characters[reply.index]))
            self._characters[reply.index] += _characters(token.chosen.token)
        return {
            "tokens": [_spelling(token.chosen) for token in reply.logprobs],
            "token_logprobs": [_value(token.chosen) for token in reply.logprobs],
            "top_logprobs": [
                {_spelling(entry): _value(entry) for entry in [*token.top, token.chosen]}
                for token in reply.logprobs
            ],
            "text_offset": offsets,
        }


def _characters(token: bytes) -> int:
    return sum(byte & 0xC0 != 0x80 for byte in token)  # all but continuation bytes start one


def _tool_call(call: ToolCall, streamed: bool) -> Json:
    entry: Json = {"index": call.index} if streamed else {}
    if not call.id:
        return entry | {"function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return entry | {"id": call.id, "type": "function", "function": function}


def _spelling(entry: Logprob) -> str:
    try:
        return entry.token.decode() or f"token_id:{entry.token_id}"  # vocabularies are padded
    except UnicodeDecodeError:  # part of a character; escaping keeps such tokens distinct
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in entry.token)


def _value(entry: Logprob) -> float:
    return max(entry.logprob, _LEAST_LOGPROB)


def _usage(reply: GenerateReply) -> Json:
    usage = reply.usage
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }
