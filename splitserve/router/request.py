"""Checks a request and turns it into tokens and sampling settings."""

import json
import secrets
from dataclasses import dataclass
from typing import Any

from splitserve.blocks import BlockHashes
from splitserve.errors import InvalidRequestError
from splitserve.limits import MAX_LOGPROBS, check_range, check_sampling, check_token_ids
from splitserve.text.template import ChatTemplate
from splitserve.text.tokenizer import Tokenizer
from splitserve.v1.decode_pb2 import Sampling
from splitserve.v1.router_pb2 import GenerateRequest, Resume

MAX_ANSWERS = 128
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024


@dataclass(frozen=True)
class Model:
    name: str
    tokenizer: Tokenizer
    template: ChatTemplate
    vocab_size: int
    block_size: int


@dataclass(frozen=True)
class Job:
    id: str
    model: Model
    prompt: list[int]
    hashes: list[bytes]  # of the blocks that a cache could supply
    cache_salt: str
    answers: int
    sampling: Sampling
    least_room: int  # below sampling.max_tokens if the caller left the length to the server
    stops: list[str]
    skip_special_tokens: bool
    resume: Resume

    @property
    def is_resumed(self) -> bool:
        return bool(self.resume.answers)


def prepare(request: GenerateRequest, model: Model, max_model_len: int) -> Job:
    answers = _given(request, "n", 1)
    check_range("n", answers, 1, MAX_ANSWERS)
    check_range("The number of stop strings", len(request.stop), 0, MAX_STOPS)
    for stop in request.stop:
        check_range("The length of a stop string", len(stop), 1, MAX_STOP_LENGTH)
    prompt = _prompt(request, model, max_model_len)
    max_tokens = _max_tokens(request, len(prompt), max_model_len)
    _check_resume(request.resume, answers, max_tokens, model)
    return Job(
        id=request.request_id,
        model=model,
        prompt=prompt,
        hashes=BlockHashes(model.block_size, request.cache_salt).of(prompt[:-1]),
        cache_salt=request.cache_salt,
        answers=answers,
        sampling=_sampling(request, model, max_tokens),
        least_room=_given(request, "max_tokens", max(1, request.min_tokens)),
        stops=list(request.stop),
        skip_special_tokens=_given(request, "skip_special_tokens", True),
        resume=request.resume,
    )


def _check_resume(resume: Resume, answers: int, max_tokens: int, model: Model) -> None:
    for index, answer in resume.answers.items():
        check_range("An index in resume", index, 0, answers - 1)
        most = max_tokens - (not answer.is_finished)
        check_range("The number of a resumed answer's tokens", len(answer.token_ids), 0, most)
        check_token_ids(answer.token_ids, model.vocab_size, "resume")
    if sum(answer.is_finished for answer in resume.answers.values()) == answers:
        raise InvalidRequestError("Every answer in resume is finished already.")


def _given(request: GenerateRequest, field: Any, default: Any) -> Any:
    return getattr(request, field) if request.HasField(field) else default


def _prompt(request: GenerateRequest, model: Model, max_model_len: int) -> list[int]:
    if request.HasField("prompt") + bool(request.messages) + bool(request.prompt_token_ids) != 1:
        raise InvalidRequestError("Give exactly one of prompt, messages and prompt_token_ids.")
    if request.prompt_token_ids:
        tokens = list(request.prompt_token_ids)
    else:
        text = _render(request, model) if request.messages else request.prompt
        if len(text) > max_model_len * model.tokenizer.longest_token:  # too long to try
            raise _too_long(max_model_len, f"the prompt has {len(text)} characters")
        # A template writes its own special tokens.
        tokens = model.tokenizer.encode(text, add_special_tokens=not request.messages)
    if not tokens:
        raise InvalidRequestError("The prompt is empty.")
    check_token_ids(tokens, model.vocab_size, "the prompt")
    return tokens


def _render(request: GenerateRequest, model: Model) -> str:
    try:
        variables = json.loads(request.chat_template_kwargs_json or "{}")
    except (ValueError, RecursionError):
        variables = None
    if not isinstance(variables, dict):
        raise InvalidRequestError("chat_template_kwargs must be a JSON object.")
    messages = [
        {"role": m.role, "content": m.content} | ({"name": m.name} if m.HasField("name") else {})
        for m in request.messages
    ]
    return model.template.render(messages, variables)


def _max_tokens(request: GenerateRequest, prompt_length: int, max_model_len: int) -> int:
    room = max_model_len - prompt_length
    if room < 1:
        raise _too_long(max_model_len, f"the prompt alone has {prompt_length}")
    wanted: int = _given(request, "max_tokens", room)
    if wanted > room:
        raise _too_long(max_model_len, f"the prompt has {prompt_length} and max_tokens is {wanted}")
    check_range("max_tokens", wanted, 1, room)
    return wanted


def _too_long(max_model_len: int, finding: str) -> InvalidRequestError:
    return InvalidRequestError(
        f"This model's maximum context length is {max_model_len} tokens for a prompt and its "
        f"answer, but {finding}. Shorten the request, or raise --max-model-len or "
        "--kv-cache-tokens."
    )


def _sampling(request: GenerateRequest, model: Model, max_tokens: int) -> Sampling:
    check_range("min_tokens", request.min_tokens, 0, max_tokens)
    check_range("top_k", request.top_k, -1, 2**31)
    check_range("logprobs", request.logprobs, 0, MAX_LOGPROBS)
    eos = [t for t in model.tokenizer.eos_tokens if t < model.vocab_size and not request.ignore_eos]
    sampling = Sampling(
        max_tokens=max_tokens,
        min_tokens=request.min_tokens,
        stop_tokens=[*request.stop_token_ids, *eos],
        seed=_given(request, "seed", secrets.randbits(64)) % 2**64,
        temperature=_given(request, "temperature", 1.0),
        top_k=max(0, request.top_k),
        top_p=_given(request, "top_p", 1.0),
        min_p=request.min_p,
        presence_penalty=request.presence_penalty,
        frequency_penalty=request.frequency_penalty,
        repetition_penalty=_given(request, "repetition_penalty", 1.0),
        logit_bias=request.logit_bias,
        logprobs=_given(request, "logprobs", None),
    )
    check_sampling(sampling, model.vocab_size)
    return sampling
