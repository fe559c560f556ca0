"""Checks a request and turns it into tokens and sampling settings."""

import secrets
from dataclasses import dataclass
from typing import Any

from splitserve.engine.sequence import Precedence
from splitserve.errors import InvalidRequestError
from splitserve.kvcache.blocks import BlockHashes
from splitserve.router.accounts import Account
from splitserve.router.chat import read_tools
from splitserve.router.guidance import guidance_of, must_fit_grammar
from splitserve.router.model import Model
from splitserve.router.prompt import explain_context, prompt_text, prompt_tokens
from splitserve.rpc import limits
from splitserve.rpc.messages import has_progress, has_seed
from splitserve.rpc.sizes import check_answer_products, check_sizes, scored_alternatives
from splitserve.rpc.validation import check_range, check_sampling, check_token_ids
from splitserve.text.parser import Thinking
from splitserve.text.tools import ToolFormat
from splitserve.v1.decode_pb2 import Guidance, Sampling
from splitserve.v1.router_pb2 import GenerateRequest, Resume


@dataclass(frozen=True)
class Job:
    """A request that has been checked and tokenized, with every default filled in."""

    id: str
    model: Model
    prompt: list[int]
    # These are the hashes of the prompt's blocks that a cache could supply.
    hashes: list[bytes]
    hash_chain: BlockHashes
    cache_salt: str
    precedence: Precedence
    answers: int
    sampling: Sampling
    # A worker must have room for this many more tokens. It is below `sampling.max_tokens` if the
    # caller left the length to the server.
    min_room: int
    stops: list[str]
    includes_stop: bool
    # These count the alternatives that come with each token. None stands for no logprobs.
    answer_logprobs: int | None
    prompt_logprobs: int | None
    skip_special_tokens: bool
    resume: Resume
    thinking: Thinking
    tools: ToolFormat | None
    single_tool_call: bool
    # The parser looks for these tokens, so they are decoded even if they are special.
    markers: frozenset[int]
    guidance: Guidance | None
    echoes: bool
    # This is empty unless the prompt came as text, and was left as it came.
    prompt_text: str
    # A request with `max_tokens` of 0 wants only the echo.
    wants_no_tokens: bool

    @property
    def is_resumed(self) -> bool:
        return has_progress(self.resume)

    def hashes_added_by(self, answer: list[int]) -> list[bytes]:
        """The hashes that follow `hashes` for the prompt and this answer together."""
        known = len(self.hashes)
        chain = self.hash_chain
        added = chain.of(self.prompt)[known:] + chain.further(self.prompt, answer)
        return added[: (len(self.prompt) + len(answer) - 1) // self.model.block_size - known]


def prepare(
    request: GenerateRequest, model: Model, max_model_len: int, account: Account | None = None
) -> Job:
    account = account or Account()
    answers = _field_or(request, "n", 1)
    check_sizes(request)
    check_range("n", answers, 1, limits.ANSWERS.most)
    check_range("logprobs", request.logprobs, 0, limits.LOGPROBS.most)
    check_range("prompt_logprobs", request.prompt_logprobs, -1, limits.LOGPROBS.most)
    if not all(request.stop):
        raise InvalidRequestError("A stop string is empty.")
    tools = read_tools(request, model.chat)
    text, thinking = prompt_text(request, model, tools.offered)
    prompt = prompt_tokens(request, text, model, max_model_len)
    max_tokens = _max_tokens(request, model, len(prompt), max_model_len)
    _check_products(request, len(prompt), answers)
    guidance = guidance_of(request, model, tools, thinking)
    markers = map(model.tokenizer.id_of, model.chat.markers if request.messages else ())
    _check_resume(request.resume, answers, max_tokens, model)
    answer_logprobs = _field_or(request, "logprobs", None)
    prompt_logprobs = scored_alternatives(request)
    sampling = _sampling(request, model, max_tokens, must_fit_grammar(guidance))
    # Decode scores the prompt and the answer alike, and each then keeps what it asked for.
    if prompt_logprobs is not None:
        sampling.logprobs = max(prompt_logprobs, request.logprobs)
    needed_room = request.min_tokens
    if not request.fit_max_tokens:
        needed_room = _field_or(request, "max_tokens", needed_room)
    cache_salt = account.salt(request.cache_salt)
    hash_chain = BlockHashes(model.block_size, cache_salt, model.hash_lookahead)
    is_altered = request.suffix or request.HasField("truncate_prompt_tokens")
    return Job(
        id=request.request_id,
        model=model,
        prompt=prompt,
        # The last token is always computed, so no cache can supply its block.
        hashes=hash_chain.of_first(len(prompt) - 1, prompt),
        hash_chain=hash_chain,
        cache_salt=cache_salt,
        precedence=account.precedence(request.priority),
        answers=answers,
        sampling=sampling,
        min_room=max(1, needed_room),
        stops=list(request.stop),
        includes_stop=request.include_stop_str_in_output,
        answer_logprobs=answer_logprobs,
        prompt_logprobs=prompt_logprobs,
        skip_special_tokens=_field_or(request, "skip_special_tokens", True),
        resume=request.resume,
        thinking=thinking,
        tools=tools.call_format,
        single_tool_call=request.single_tool_call,
        markers=frozenset(token for token in markers if token is not None),
        guidance=guidance,
        echoes=request.echo and not request.resume.answers,
        prompt_text="" if is_altered else request.prompt,
        wants_no_tokens=_field_or(request, "max_tokens", 1) == 0,
    )


def _check_products(request: GenerateRequest, prompt_tokens: int, answers: int) -> None:
    check_answer_products(request, prompt_tokens, answers, prompts=1)
    alternatives = scored_alternatives(request)
    if alternatives is not None:
        limits.ECHO_LOGPROBS.check(prompt_tokens * (max(alternatives, request.logprobs) + 1))


def _check_resume(resume: Resume, answers: int, max_tokens: int, model: Model) -> None:
    for index, answer in resume.answers.items():
        check_range("An index in resume", index, 0, answers - 1)
        # An answer that goes on needs room for at least one more token.
        most = max_tokens if answer.is_finished else max_tokens - 1
        check_range("The number of a resumed answer's tokens", len(answer.token_ids), 0, most)
        check_token_ids(answer.token_ids, model.vocab_size, "resume")
    finished = [answer for answer in resume.answers.values() if answer.is_finished]
    if len(finished) == answers:
        raise InvalidRequestError("Every answer in resume is finished already.")


def _field_or(request: GenerateRequest, name: Any, default: Any) -> Any:
    return getattr(request, name) if request.HasField(name) else default


def _max_tokens(request: GenerateRequest, model: Model, length: int, max_model_len: int) -> int:
    room = max_model_len - length
    default = max(request.min_tokens, int(model.defaults.get("max_tokens", room)))
    wanted: int = _field_or(request, "max_tokens", min(room, default))
    if request.fit_max_tokens:
        wanted = min(wanted, room)
    if wanted > room:
        finding = f"the prompt has {length} and max_tokens is {wanted}"
        raise InvalidRequestError(explain_context(max_model_len, finding))
    check_range("max_tokens", wanted, 0 if request.echo else 1, room)
    return max(1, wanted)


def _sampling(
    request: GenerateRequest, model: Model, max_tokens: int, has_grammar: bool
) -> Sampling:
    def field_or_model_default(field: str, default: float) -> Any:
        return _field_or(request, field, model.defaults.get(field, default))

    check_range("min_tokens", request.min_tokens, 0, max_tokens)
    check_range("top_k", request.top_k, -1, 2**31)
    eos_tokens = []
    # Nothing else is allowed after a grammar's end, so the answer must then be able to stop.
    if has_grammar or not request.ignore_eos:
        eos_tokens = [token for token in model.tokenizer.eos_tokens if token < model.vocab_size]
    sampling = Sampling(
        max_tokens=max_tokens,
        min_tokens=request.min_tokens,
        stop_tokens=[*request.stop_token_ids, *eos_tokens],
        seed=request.seed % 2**64 if has_seed(request) else secrets.randbits(64),
        temperature=field_or_model_default("temperature", 1.0),
        top_k=max(0, int(field_or_model_default("top_k", 0))),
        top_p=field_or_model_default("top_p", 1.0),
        min_p=field_or_model_default("min_p", 0.0),
        presence_penalty=request.presence_penalty,
        frequency_penalty=request.frequency_penalty,
        repetition_penalty=field_or_model_default("repetition_penalty", 1.0),
        logit_bias=request.logit_bias,
        logprobs=_field_or(request, "logprobs", None),
    )
    check_sampling(sampling, model.vocab_size)
    return sampling
