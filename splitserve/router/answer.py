"""One of a request's answers: turns decode's tokens into text, reasoning and tool calls."""

import secrets
from collections.abc import Iterable

from splitserve.errors import InvalidRequestError
from splitserve.router.request import Job
from splitserve.text.detokenizer import Detokenizer
from splitserve.text.parser import AnswerParser, Part, Piece
from splitserve.text.stops import StopStrings
from splitserve.v1.common_pb2 import (
    FINISH_REASON_LENGTH,
    FINISH_REASON_STOP,
    FINISH_REASON_TOOL_CALLS,
)
from splitserve.v1.decode_pb2 import DecodeReply, Scores
from splitserve.v1.router_pb2 import Echo, GenerateReply, Logprob, TokenLogprobs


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
        self._calls = 0
        self._is_in_the_gap = job.thinking == "open"  # between the reasoning and the answer
        self.is_finished = False
        if earlier := job.resume.answers.get(index):
            # The same tokens leave the same text held back, so the caller sees no gap or repeat.
            self.is_finished = earlier.is_finished
            replayed = self.take(DecodeReply(tokens=earlier.token_ids))
            if replayed.finish_reason and not earlier.is_finished:
                raise InvalidRequestError("A resumed answer already contains a stop string.")

    def take(self, news: DecodeReply) -> GenerateReply:
        """Tokens after the one that completes a stop string are dropped."""
        reply = GenerateReply(index=self.index)
        if self._job.wants_no_tokens:
            reply.finish_reason = FINISH_REASON_LENGTH
            return reply
        for i, token in enumerate(news.tokens):
            self.tokens.append(token)
            reply.token_ids.append(token)
            if news.scores:
                reply.logprobs.append(self._logprobs(token, news.scores[i]))
            is_final = i == len(news.tokens) - 1 and news.finish_reason
            if not (is_final and news.finish_reason == FINISH_REASON_STOP):
                was_reasoning = self._parser.part is Part.REASONING
                self._add(reply, self._parser.push(self._detokenizer.push(token)))
                self.reasoning_tokens += was_reasoning and self._parser.part is Part.REASONING
            if is_final:
                self._add(
                    reply, [*self._parser.push(self._detokenizer.rest()), *self._parser.rest()]
                )
                reply.finish_reason = reply.finish_reason or news.finish_reason
            if reply.finish_reason:
                reply.text += self._stops.rest()
                break
        if self._calls and reply.finish_reason == FINISH_REASON_STOP:
            reply.finish_reason = FINISH_REASON_TOOL_CALLS
        return reply

    def echo(self, scores: Iterable[Scores]) -> Echo:
        job = self._job
        text = job.prompt_text or self._tokenizer.decode(job.prompt, skip_special_tokens=False)
        echo = Echo(text=text, token_ids=job.prompt)
        if job.sampling.HasField("logprobs"):
            echo.logprobs.add(chosen=self._logprob(job.prompt[0], 0))
            echo.logprobs.extend(map(self._logprobs, job.prompt[1:], scores))
        return echo

    def _add(self, reply: GenerateReply, pieces: Iterable[Piece]) -> None:
        for part, text in pieces:
            if reply.finish_reason:
                return
            if part is Part.REASONING:
                reply.reasoning += text
                self._is_in_the_gap = True
            elif part is Part.TEXT:
                if self._is_in_the_gap:  # whose blank lines must not count as a stop string
                    blank, text = text.removesuffix(text.lstrip()), text.lstrip()
                    reply.text += blank
                    self._is_in_the_gap = not text
                reply.text += self._stops.push(
                    text, len(self.tokens) > self._job.sampling.min_tokens
                )
                if self._stops.matched is not None:
                    reply.finish_reason = FINISH_REASON_STOP
            elif part is Part.NAME:
                reply.text += self._stops.rest()
                self._stops = StopStrings(self._job.stops)
                reply.tool_calls.add(
                    index=self._calls, id=f"call_{secrets.token_hex(12)}", name=text
                )
                self._calls += 1
            elif part is Part.ARGUMENTS:
                if not reply.tool_calls:
                    reply.tool_calls.add(index=self._calls - 1)
                reply.tool_calls[-1].arguments += text
            elif self._job.single_tool_call:
                reply.finish_reason = FINISH_REASON_STOP

    def _logprobs(self, token: int, scores: Scores) -> TokenLogprobs:
        top = map(self._logprob, scores.top_tokens, scores.top_logprobs)
        return TokenLogprobs(chosen=self._logprob(token, scores.logprob), top=top)

    def _logprob(self, token: int, logprob: float) -> Logprob:
        return Logprob(token_id=token, token=self._tokenizer.token_bytes(token), logprob=logprob)
