"""One of a request's answers: turns decode's tokens into replies, and applies stop strings."""

from splitserve.errors import InvalidRequestError
from splitserve.router.request import Job
from splitserve.text.detokenizer import Detokenizer
from splitserve.text.stops import StopStrings
from splitserve.v1.common_pb2 import FINISH_REASON_STOP
from splitserve.v1.decode_pb2 import DecodeReply, Scores
from splitserve.v1.router_pb2 import GenerateReply, Logprob, TokenLogprobs


class Answer:
    def __init__(self, job: Job, index: int) -> None:
        self.index = index
        self.tokens: list[int] = []
        self._job = job
        self._tokenizer = job.model.tokenizer
        self._detokenizer = Detokenizer(self._tokenizer, job.prompt, job.skip_special_tokens)
        self._stops = StopStrings(job.stops)
        self.is_finished = False
        if earlier := job.resume.answers.get(index):
            # The same tokens leave the same text held back, so the caller sees no gap or repeat.
            self.is_finished = earlier.is_finished
            replayed = self.take(DecodeReply(tokens=earlier.token_ids))
            if replayed.finish_reason and not earlier.is_finished:
                raise InvalidRequestError("A resumed answer already contains a stop string.")

    def take(self, news: DecodeReply) -> GenerateReply:
        """Tokens after the one that completes a stop string are dropped."""
        reply = GenerateReply(index=self.index, finish_reason=news.finish_reason)
        last = len(news.tokens) - 1
        for i, token in enumerate(news.tokens):
            self.tokens.append(token)
            reply.token_ids.append(token)
            if news.scores:
                reply.logprobs.append(self._logprobs(token, news.scores[i]))
            is_final = i == last and news.finish_reason
            is_stop_token = is_final and news.finish_reason == FINISH_REASON_STOP
            text = "" if is_stop_token else self._detokenizer.push(token)
            if is_final:
                text += self._detokenizer.rest()
            may_stop = len(self.tokens) > self._job.sampling.min_tokens
            reply.text += self._stops.push(text, may_stop)
            if self._stops.matched is not None:
                reply.finish_reason = FINISH_REASON_STOP
                break
        if reply.finish_reason:
            reply.text += self._stops.rest()
        return reply

    def _logprobs(self, token: int, scores: Scores) -> TokenLogprobs:
        top = map(self._logprob, scores.top_tokens, scores.top_logprobs)
        return TokenLogprobs(chosen=self._logprob(token, scores.logprob), top=top)

    def _logprob(self, token: int, logprob: float) -> Logprob:
        return Logprob(token_id=token, token=self._tokenizer.token_bytes(token), logprob=logprob)
