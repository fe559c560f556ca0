"""Writes the router's replies as OpenAI's objects, streamed or whole."""

import secrets
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import chain, islice

from splitserve.gateway.errors import ApiError, Json
from splitserve.gateway.events import encode_events, encode_long_events
from splitserve.gateway.json_pieces import LongItems
from splitserve.gateway.openai.chat_requests import ChatBody
from splitserve.gateway.openai.errors import error_body
from splitserve.gateway.openai.requests import CompletionBody, GenerationBody
from splitserve.gateway.whole import AnswerPart, WholeAnswers
from splitserve.rpc.messages import to_json
from splitserve.v1.common_pb2 import (
    FINISH_REASON_LENGTH,
    FINISH_REASON_STOP,
    FINISH_REASON_TOOL_CALLS,
)
from splitserve.v1.router_pb2 import Echo, GenerateReply, Logprob, TokenLogprobs, ToolCall, Usage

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
    # Programs that read these streams may expect nothing but data.
    keep_alive = b""

    def __init__(self, body: GenerationBody) -> None:
        request_id = body.request_id[:_MAX_ID_CHARACTERS] or secrets.token_hex(12)
        self.id = f"{self.id_prefix}-{request_id}"
        self._includes_usage = body.stream_options.include_usage
        self._running_usage = _RunningUsage(body.n or 1)
        self._repeats_usage = body.stream_options.continuous_usage_stats
        self._returns_token_ids = body.return_token_ids
        self._token_text = _token_id_text if body.return_tokens_as_token_ids else _token_text
        self._prompt_alternatives = body.prompt_logprobs
        self._stop_tokens = set(body.stop_token_ids)
        self._created = int(time.time())
        self._model = ""
        self._fingerprint = ""

    def whole(self, answers: WholeAnswers) -> Json:
        self._model = answers.model
        self._fingerprint = answers.fingerprint
        parts = answers.take()
        first = next(parts)
        choices = LongItems(self._choice(part, streamed=False) for part in chain([first], parts))
        last = answers.last_reply
        ending = {"usage": _usage(last.usage), "splitserve": to_json(last.trace)}
        return (
            self._envelope(self.whole_object, choices) | self._beside_choices(first.reply) | ending
        )

    def error_body(self, error: ApiError) -> Json:
        return error_body(error)

    def events(self, reply: GenerateReply) -> bytes:
        encode = encode_long_events if reply.HasField("echo") else encode_events
        return encode(self._chunks(reply))

    def error_event(self, error: ApiError) -> bytes:
        return encode_events([error_body(error)])

    def stream_end(self) -> bytes:
        return b"data: [DONE]\n\n"

    def _chunks(self, reply: GenerateReply) -> Iterator[Json]:
        """The stream's last chunk has the trace. With `include_usage`, it is an extra one."""
        self._model = self._model or reply.model
        self._fingerprint = self._fingerprint or reply.fingerprint
        chunk = self._envelope(
            self.chunk_object, [self._choice(AnswerPart.of(reply), streamed=True)]
        )
        chunk |= self._beside_choices(reply)
        if self._repeats_usage:
            chunk["usage"] = _usage(self._running_usage.after(reply))
        if reply.HasField("usage"):
            if self._includes_usage:
                yield chunk
                chunk = self._envelope(self.chunk_object, []) | {"usage": _usage(reply.usage)}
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
            "stop_reason": self._stop_reason(reply) if reply.finish_reason else None,
        }
        if self._returns_token_ids:
            choice["token_ids"] = iter(reply.token_ids)
        return choice

    def _stop_reason(self, reply: GenerateReply) -> str | int | None:
        """As in vLLM, this is the request's own stop string or stop token that ended the answer."""
        last_token = reply.token_ids[-1] if reply.token_ids else None
        return reply.stop_string or (last_token if last_token in self._stop_tokens else None)

    def _about_the_prompt(self, echo: Echo) -> Json:
        fields: Json = {}
        if self._returns_token_ids:
            fields["prompt_token_ids"] = iter(echo.token_ids)
        if self._prompt_alternatives is not None:
            rank = partial(_ranked_logprobs, alternatives=self._prompt_alternatives)
            # Nothing predicts the prompt's first token.
            fields["prompt_logprobs"] = chain([None], map(rank, islice(echo.logprobs, 1, None)))
        return fields

    def _beside_choices(self, reply: GenerateReply) -> Json:
        return {}

    @abstractmethod
    def _content(self, reply: GenerateReply, streamed: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, part: AnswerPart) -> Json: ...


class ChatWriter(Writer):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, body: ChatBody) -> None:
        super().__init__(body)
        self._includes_reasoning = body.include_reasoning
        self._begun_answers: set[int] = set()

    def _beside_choices(self, reply: GenerateReply) -> Json:
        return self._about_the_prompt(reply.echo) if reply.HasField("echo") else {}

    def _content(self, reply: GenerateReply, streamed: bool) -> Json:
        message: Json = {}
        if reply.index not in self._begun_answers:
            self._begun_answers.add(reply.index)
            message["role"] = "assistant"
        message["content"] = reply.text
        # Clients tell a turn that only reasoned or called tools by its null content.
        if not reply.text and (reply.reasoning or reply.tool_calls):
            message["content"] = None
        if reply.reasoning and self._includes_reasoning:
            message["reasoning"] = reply.reasoning
            message["reasoning_content"] = reply.reasoning
        if reply.tool_calls:
            message["tool_calls"] = [_tool_call(call, streamed) for call in reply.tool_calls]
        return {"delta" if streamed else "message": message}

    def _logprobs(self, part: AnswerPart) -> Json:
        def describe(entry: Logprob) -> Json:
            return {
                "token": self._token_text(entry),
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

    def __init__(self, body: CompletionBody) -> None:
        super().__init__(body)
        self._echoes = body.echo
        self._alternatives = body.logprobs
        # For each answer, this is where its next token starts in the text, in characters.
        self._text_offsets: Counter[int] = Counter()

    def _choice(self, part: AnswerPart, streamed: bool) -> Json:
        reply = part.reply
        if not reply.HasField("echo"):
            return super()._choice(part, streamed)
        echo = reply.echo
        if not self._echoes:
            return super()._choice(part, streamed) | self._about_the_prompt(echo)
        if echo.logprobs and self._alternatives is not None:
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
        return choice | self._about_the_prompt(echo)

    def _content(self, reply: GenerateReply, streamed: bool) -> Json:
        return {"text": reply.text}

    def _logprobs(self, part: AnswerPart) -> Json:
        return {
            "tokens": (self._token_text(token.chosen) for token in part.logprobs()),
            "token_logprobs": (_finite_logprob(token.chosen) for token in part.logprobs()),
            "top_logprobs": (
                {
                    self._token_text(entry): _finite_logprob(entry)
                    for entry in [*token.top[: self._alternatives], token.chosen]
                }
                for token in part.logprobs()
            ),
            "text_offset": self._offsets(part),
        }

    def _offsets(self, part: AnswerPart) -> Iterator[int]:
        index = part.reply.index
        for token in part.logprobs():
            yield max(0, self._text_offsets[index])
            self._text_offsets[index] += _count_characters(token.chosen.token)


class _RunningUsage:
    """The usage of all a request's answers so far."""

    def __init__(self, answers_per_prompt: int) -> None:
        self._answers_per_prompt = answers_per_prompt
        self._begun_prompts: set[int] = set()
        self._usage = Usage()

    def after(self, reply: GenerateReply) -> Usage:
        prompt_index = reply.index // self._answers_per_prompt
        if prompt_index not in self._begun_prompts:
            self._begun_prompts.add(prompt_index)
            self._usage.prompt_tokens += reply.prompt_tokens
            self._usage.cached_tokens += reply.cached_tokens
        self._usage.completion_tokens += len(reply.token_ids)
        return reply.usage if reply.HasField("usage") else self._usage


def _ranked_logprobs(token: TokenLogprobs, alternatives: int) -> Json:
    """vLLM's form. A token that is not among the alternatives has no rank here."""
    ranks = {entry.token_id: rank for rank, entry in enumerate(token.top, 1)}
    return {
        str(entry.token_id): {
            "logprob": _finite_logprob(entry),
            "rank": ranks.get(entry.token_id),
            "decoded_token": _token_text(entry),
        }
        for entry in [token.chosen, *token.top[:alternatives]]
    }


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


def _token_id_text(entry: Logprob) -> str:
    return f"token_id:{entry.token_id}"


def _token_text(entry: Logprob) -> str:
    try:
        # Vocabularies are padded, so some ids have no bytes.
        return entry.token.decode() or _token_id_text(entry)
    except UnicodeDecodeError:
        # The token is part of a character. Escaping its bytes keeps such tokens distinct.
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in entry.token)


def _finite_logprob(entry: Logprob) -> float:
    return max(entry.logprob, _MIN_LOGPROB)


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }
