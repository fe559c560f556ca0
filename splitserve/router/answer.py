"""One of a request's answers: turns decode's tokens into text, reasoning and tool calls."""

import secrets
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial

from splitserve.errors import InvalidRequestError
from splitserve.router.request import Job
from splitserve.text.detokenizer import Detokenizer
from splitserve.text.parser import AnswerParser, AnswerPart, Piece
from splitserve.text.stops import StopStrings
from splitserve.v1.common_pb2 import (
    FINISH_REASON_LENGTH,
    FINISH_REASON_STOP,
    FINISH_REASON_TOOL_CALLS,
    FINISH_REASON_UNSPECIFIED,
    FinishReason,
)
from splitserve.v1.decode_pb2 import DecodeReply, Scores
from splitserve.v1.router_pb2 import Echo, GenerateReply, Logprob, Resume, TokenLogprobs


@dataclass(slots=True)
class _Delta:
    """What some tokens add to an answer. A message would copy its whole text for each piece."""

    text: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    # These are by the index of the call. A call that began in an earlier reply has no name here.
    names: dict[int, str] = field(default_factory=dict)
    text_offsets: dict[int, int] = field(default_factory=dict)
    arguments: dict[int, list[str]] = field(default_factory=dict)
    finish_reason: "FinishReason.ValueType" = FINISH_REASON_UNSPECIFIED

    def write_to(self, reply: GenerateReply) -> None:
        reply.text = "".join(self.text)
        reply.reasoning = "".join(self.reasoning)
        reply.finish_reason = self.finish_reason
        for index, pieces in self.arguments.items():
            call = reply.tool_calls.add(index=index, arguments="".join(pieces))
            if index in self.names:
                call.id = f"call_{secrets.token_hex(12)}"
                call.name = self.names[index]
                call.text_offset = self.text_offsets[index]


class Answer:
    def __init__(self, job: Job, index: int) -> None:
        self.index = index
        self.tokens: list[int] = []
        self.reasoning_tokens = 0
        self._job = job
        self._tokenizer = job.model.tokenizer
        self._detokenizer = Detokenizer(
            self._tokenizer, job.prompt, job.skip_special_tokens, job.markers
        )
        self._parser = AnswerParser(job.thinking, job.tools)
        self._stops = StopStrings(job.stops)
        self._tool_calls = 0
        self._text_length = 0
        # Whitespace between the reasoning and the text must not count as a stop string.
        self._awaits_text_after_reasoning = job.thinking == "open"
        # This is true only of an answer that had finished before its request was resumed.
        self.is_finished = False
        earlier = job.resume.answers.get(index)
        if earlier is not None:
            self._replay(earlier)

    def take(self, decoded: DecodeReply) -> GenerateReply:
        """Makes the reply to decode's next tokens. Those after a stop string are dropped."""
        reply = GenerateReply(index=self.index)
        if self._job.wants_no_tokens:
            reply.finish_reason = FINISH_REASON_LENGTH
            return reply
        delta = _Delta()
        alternatives = self._job.answer_logprobs
        last_position = len(decoded.tokens) - 1
        for position, token in enumerate(decoded.tokens):
            self.tokens.append(token)
            reply.token_ids.append(token)
            if decoded.scores and alternatives is not None:
                reply.logprobs.append(self._logprobs(token, decoded.scores[position], alternatives))
            if position == last_position and decoded.finish_reason:
                self._add_last_token(delta, token, decoded.finish_reason)
            else:
                self._add_token(delta, token)
            if delta.finish_reason:
                self._write(delta, self._stops.rest())
                reply.stop_string = self._stops.matched or ""
                break
        if self._tool_calls and delta.finish_reason == FINISH_REASON_STOP:
            delta.finish_reason = FINISH_REASON_TOOL_CALLS
        delta.write_to(reply)
        return reply

    def echo(self, scores: Iterable[Scores]) -> Echo:
        """Describes the prompt. `scores` has one entry for each of its tokens but the first."""
        job = self._job
        text = job.prompt_text or self._tokenizer.decode(job.prompt, skip_special_tokens=False)
        echo = Echo(text=text, token_ids=job.prompt)
        if job.prompt_logprobs is not None:
            describe = partial(self._logprobs, alternatives=job.prompt_logprobs)
            echo.logprobs.add(chosen=self._logprob(job.prompt[0], 0))
            echo.logprobs.extend(map(describe, job.prompt[1:], scores))
        return echo

    def _replay(self, earlier: Resume.Answer) -> None:
        """The same tokens leave the same text held back, so the caller sees no gap or repeat."""
        self.is_finished = earlier.is_finished
        replayed = self.take(DecodeReply(tokens=earlier.token_ids))
        if replayed.finish_reason and not earlier.is_finished:
            raise InvalidRequestError("A resumed answer already contains a stop string.")

    def _add_token(self, delta: _Delta, token: int) -> None:
        was_reasoning = self._parser.part is AnswerPart.REASONING
        self._add_pieces(delta, self._parser.push(self._detokenizer.push(token)))
        if was_reasoning and self._parser.part is AnswerPart.REASONING:
            self.reasoning_tokens += 1

    def _add_last_token(self, delta: _Delta, token: int, reason: "FinishReason.ValueType") -> None:
        # A stop token is no part of the text, unless the request asks for it.
        if reason != FINISH_REASON_STOP or self._job.includes_stop:
            self._add_token(delta, token)
        held_back = [*self._parser.push(self._detokenizer.rest()), *self._parser.rest()]
        self._add_pieces(delta, held_back)
        delta.finish_reason = delta.finish_reason or reason

    def _add_pieces(self, delta: _Delta, pieces: Iterable[Piece]) -> None:
        for part, text in pieces:
            if delta.finish_reason:
                return
            if part is AnswerPart.REASONING:
                delta.reasoning.append(text)
                self._awaits_text_after_reasoning = True
            elif part is AnswerPart.TEXT:
                self._add_text(delta, text)
            elif part is AnswerPart.NAME:
                self._begin_tool_call(delta, name=text)
            elif part is AnswerPart.ARGUMENTS:
                delta.arguments.setdefault(self._tool_calls - 1, []).append(text)
            elif self._job.single_tool_call:
                # The only other piece is the end of a tool call.
                delta.finish_reason = FINISH_REASON_STOP

    def _add_text(self, delta: _Delta, text: str) -> None:
        if self._awaits_text_after_reasoning:
            stripped = text.lstrip()
            self._write(delta, text.removesuffix(stripped))
            text = stripped
            self._awaits_text_after_reasoning = not text
        may_stop = len(self.tokens) > self._job.sampling.min_tokens
        self._write(delta, self._stops.push(text, may_stop))
        if self._stops.matched is not None:
            delta.finish_reason = FINISH_REASON_STOP
            if self._job.includes_stop:
                self._write(delta, self._stops.matched)

    def _write(self, delta: _Delta, text: str) -> None:
        delta.text.append(text)
        self._text_length += len(text)

    def _begin_tool_call(self, delta: _Delta, name: str) -> None:
        # A stop string cannot span a tool call, so the text that was held back is let go.
        self._write(delta, self._stops.rest())
        self._stops = StopStrings(self._job.stops)
        delta.names[self._tool_calls] = name
        delta.text_offsets[self._tool_calls] = self._text_length
        delta.arguments[self._tool_calls] = []
        self._tool_calls += 1

    def _logprobs(self, token: int, scores: Scores, alternatives: int) -> TokenLogprobs:
        top = map(self._logprob, scores.top_tokens[:alternatives], scores.top_logprobs)
        return TokenLogprobs(chosen=self._logprob(token, scores.logprob), top=top)

    def _logprob(self, token: int, logprob: float) -> Logprob:
        return Logprob(token_id=token, token=self._tokenizer.token_bytes(token), logprob=logprob)
