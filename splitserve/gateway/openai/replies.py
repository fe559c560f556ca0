"""Writes the router's replies as OpenAI's objects, streamed or whole."""

import secrets
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice

from splitserve.gateway.errors import ApiError, Json
from splitserve.gateway.json_pieces import LongItems
from splitserve.gateway.openai.errors import error_body
from splitserve.gateway.openai.events import DONE_EVENT, encode_events, encode_long_events
from splitserve.gateway.openai.requests import GenerationBody
from splitserve.gateway.whole import AnswerPart, WholeAnswers
from splitserve.rpc.messages import to_json
from splitserve.v1.common_pb2 import (
    FINISH_REASON_LENGTH,
    FINISH_REASON_STOP,
    FINISH_REASON_TOOL_CALLS,
)
from splitserve.v1.router_pb2 import GenerateReply, Logprob, ToolCall

_FINISH_REASONS = {
    FINISH_REASON_STOP: "stop",
    FINISH_REASON_LENGTH: "length",
    FINISH_REASON_TOOL_CALLS: "tool_calls",
}
# JSON has no infinity, so lower logprobs are raised to this.
_MIN_LOGPROB = -9999.0
_MAX_ID_CHARACTERS = 128


class Writer(ABC):
    """The ReplyWriter of one request. Subclasses fill in the choices.

    An array that grows with an answer is an iterator, whose items are made as they are written.
    """

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, body: GenerationBody) -> None:
        request_id = body.request_id[:_MAX_ID_CHARACTERS] or secrets.token_hex(12)
        self.id = f"{self.id_prefix}-{request_id}"
        self._includes_usage = body.stream_options.include_usage
        self._returns_token_ids = body.return_token_ids
        self._created = int(time.time())
        self._model = ""
        self._fingerprint = ""

    def whole(self, answers: WholeAnswers) -> Json:
        self._model = answers.model
        self._fingerprint = answers.fingerprint
        choices = LongItems(self._choice(answer, streamed=False) for answer in answers.take())
        last = answers.last_reply
        ending = {"usage": _usage(last), "splitserve": to_json(last.trace)}
        return self._envelope(self.whole_object, choices) | ending

    def error_body(self, error: ApiError) -> Json:
        return error_body(error)

    def events(self, reply: GenerateReply) -> bytes:
        encode = encode_long_events if reply.HasField("echo") else encode_events
        return encode(self._chunks(reply))

    def error_event(self, error: ApiError) -> bytes:
        return encode_events([error_body(error)])

    def stream_end(self) -> bytes:
        return DONE_EVENT

    def _chunks(self, reply: GenerateReply) -> Iterator[Json]:
        """The stream's last chunk has the trace. With `include_usage`, it is an extra one."""
        self._model = self._model or reply.model
        self._fingerprint = self._fingerprint or reply.fingerprint
        chunk = self._envelope(
            self.chunk_object, [self._choice(AnswerPart.of(reply), streamed=True)]
        )
        if reply.HasField("usage"):
            if self._includes_usage:
                yield chunk
                chunk = self._envelope(self.chunk_object, []) | {"usage": _usage(reply)}
            chunk["splitserve"] = to_json(reply.trace)
        yield chunk

    def _envelope(self, kind: str, choices: list[Json] | LongItems) -> Json:
        return {
            "id": self.id,
            "object": kind,
            "created": self._created,
            "model": self._model,
            "system_fingerprint": self._fingerprint or None,
            "choices": choices,
        }

    def _choice(self, part: AnswerPart, streamed: bool) -> Json:
        reply = part.reply
        choice = {
            "index": reply.index,
            **self._content(reply, streamed),
            "logprobs": self._logprobs(part) if part.logprob_runs else None,
            "finish_reason": _FINISH_REASONS.get(reply.finish_reason),
        }
        if self._returns_token_ids:
            choice["token_ids"] = iter(reply.token_ids)
        return choice

    @abstractmethod
    def _content(self, reply: GenerateReply, streamed: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, part: AnswerPart) -> Json: ...


class ChatWriter(Writer):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, body: GenerationBody) -> None:
        super().__init__(body)
        self._begun_answers: set[int] = set()

    def _content(self, reply: GenerateReply, streamed: bool) -> Json:
        message: Json = {}
        if reply.index not in self._begun_answers:
            self._begun_answers.add(reply.index)
            message["role"] = "assistant"
        message["content"] = reply.text
        # Clients tell a turn that only reasoned or called tools by its null content.
        if not reply.text and (reply.reasoning or reply.tool_calls):
            message["content"] = None
        if reply.reasoning:
            message["reasoning_content"] = reply.reasoning
        if reply.tool_calls:
            message["tool_calls"] = [_tool_call(call, streamed) for call in reply.tool_calls]
        return {"delta" if streamed else "message": message}

    def _logprobs(self, part: AnswerPart) -> Json:
        def describe(entry: Logprob) -> Json:
            return {
                "token": _token_text(entry),
                "logprob": _finite_logprob(entry),
                "bytes": list(entry.token),
            }

        content = (
            describe(token.chosen) | {"top_logprobs": [describe(entry) for entry in token.top]}
            for token in part.logprobs()
        )
        return {"content": content}


class CompletionWriter(Writer):
    id_prefix = "cmpl"
    whole_object = "text_completion"
    chunk_object = "text_completion"

    def __init__(self, body: GenerationBody) -> None:
        super().__init__(body)
        # For each answer, this is where its next token starts in the text, in characters.
        self._text_offsets: Counter[int] = Counter()

    def _choice(self, part: AnswerPart, streamed: bool) -> Json:
        reply = part.reply
        if not reply.HasField("echo"):
            return super()._choice(part, streamed)
        echo = reply.echo
        if echo.logprobs:
            part = AnswerPart(reply, [echo.logprobs, *part.logprob_runs])
            first_token = echo.logprobs[0].chosen.token
            # A token that the tokenizer added, such as BOS, takes no room in the text.
            if not echo.text.encode().startswith(first_token):
                self._text_offsets[reply.index] -= _count_characters(first_token)
        choice = super()._choice(part, streamed)
        choice["text"] = echo.text + reply.text
        if choice["logprobs"]:
            # Nothing predicts the prompt's first token.
            for name in ("token_logprobs", "top_logprobs"):
                choice["logprobs"][name] = chain([None], islice(choice["logprobs"][name], 1, None))
        if self._returns_token_ids:
            choice["prompt_token_ids"] = iter(echo.token_ids)
        return choice

    def _content(self, reply: GenerateReply, streamed: bool) -> Json:
        return {"text": reply.text}

    def _logprobs(self, part: AnswerPart) -> Json:
        return {
            "tokens": (_token_text(token.chosen) for token in part.logprobs()),
            "token_logprobs": (_finite_logprob(token.chosen) for token in part.logprobs()),
            "top_logprobs": (
                {_token_text(entry): _finite_logprob(entry) for entry in [*token.top, token.chosen]}
                for token in part.logprobs()
            ),
            "text_offset": self._offsets(part),
        }

    def _offsets(self, part: AnswerPart) -> Iterator[int]:
        index = part.reply.index
        for token in part.logprobs():
            yield max(0, self._text_offsets[index])
            self._text_offsets[index] += _count_characters(token.chosen.token)


def _count_characters(token: bytes) -> int:
    """Counts the characters that start in a token, which is every UTF-8 byte but 10xxxxxx."""
    return sum(1 for byte in token if byte >> 6 != 0b10)


def _tool_call(call: ToolCall, streamed: bool) -> Json:
    entry: Json = {"index": call.index} if streamed else {}
    # Only the first piece of a call has its id and name.
    if not call.id:
        return entry | {"function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return entry | {"id": call.id, "type": "function", "function": function}


def _token_text(entry: Logprob) -> str:
    try:
        # Vocabularies are padded, so some ids have no bytes.
        return entry.token.decode() or f"token_id:{entry.token_id}"
    except UnicodeDecodeError:
        # The token is part of a character. Escaping its bytes keeps such tokens distinct.
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in entry.token)


def _finite_logprob(entry: Logprob) -> float:
    return max(entry.logprob, _MIN_LOGPROB)


def _usage(reply: GenerateReply) -> Json:
    usage = reply.usage
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }
