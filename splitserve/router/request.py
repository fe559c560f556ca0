"""Checks a request and turns it into tokens and sampling settings."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from splitserve.engine.sequence import Precedence
from splitserve.errors import InvalidRequestError
from splitserve.kvcache.blocks import BlockHashes
from splitserve.router.accounts import Account
from splitserve.router.chat import RequestTools, grammar_of, read_tools, render
from splitserve.router.weights import Weights
from splitserve.rpc import limits
from splitserve.rpc.messages import has_progress, has_seed
from splitserve.rpc.sizes import check_answer_products, check_sizes
from splitserve.rpc.validation import check_range, check_sampling, check_token_ids
from splitserve.text.chat import ChatFormat
from splitserve.text.parser import Thinking
from splitserve.text.tokenizer import Tokenizer
from splitserve.text.tools import Tool, ToolFormat
from splitserve.v1.decode_pb2 import Guidance, Sampling
from splitserve.v1.router_pb2 import GenerateRequest, Resume


@dataclass(frozen=True)
class Model:
    """What a router knows of the served model. It learns all this from a worker."""

    name: str
    tokenizer: Tokenizer
    chat: ChatFormat
    vocab_size: int
    block_size: int
    # These are the sampling defaults of the model's generation_config.json.
    defaults: Mapping[str, float]
    hash_lookahead: int = 0
    weights: Weights = field(default_factory=Weights)
    # Requests may also ask for the model by these names.
    other_names: tuple[str, ...] = ()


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
    skip_special_tokens: bool
    resume: Resume
    thinking: Thinking
    tools: ToolFormat | None
    single_tool_call: bool
    # The parser looks for these tokens, so they are decoded even if they are special.
    markers: frozenset[int]
    guidance: Guidance | None
    echoes: bool
    # This is empty unless the prompt came as text.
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
    if not all(request.stop):
        raise InvalidRequestError("A stop string is empty.")
    tools = read_tools(request, model.chat)
    text, thinking = prompt_text(request, model, tools.offered)
    prompt = _prompt_tokens(request, text, model, max_model_len)
    if not prompt:
        raise InvalidRequestError("The prompt is empty.")
    max_tokens = _max_tokens(request, model, len(prompt), max_model_len)
    _check_products(request, len(prompt), answers)
    guidance = _guidance(request, model, tools, thinking)
    markers = map(model.tokenizer.id_of, model.chat.markers if request.messages else ())
    _check_resume(request.resume, answers, max_tokens, model)
    has_grammar = bool(guidance and guidance.grammar)
    cache_salt = account.salt(request.cache_salt)
    hash_chain = BlockHashes(model.block_size, cache_salt, model.hash_lookahead)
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
        sampling=_sampling(request, model, max_tokens, has_grammar),
        min_room=max(1, _field_or(request, "max_tokens", request.min_tokens)),
        stops=list(request.stop),
        skip_special_tokens=_field_or(request, "skip_special_tokens", True),
        resume=request.resume,
        thinking=thinking,
        tools=tools.call_format,
        single_tool_call=request.single_tool_call,
        markers=frozenset(token for token in markers if token is not None),
        guidance=guidance,
        echoes=request.echo and not request.resume.answers,
        prompt_text=request.prompt,
        wants_no_tokens=_field_or(request, "max_tokens", 1) == 0,
    )


def _check_products(request: GenerateRequest, prompt_tokens: int, answers: int) -> None:
    check_answer_products(request, prompt_tokens, answers, prompts=1)
    if request.echo and request.HasField("logprobs"):
        limits.ECHO_LOGPROBS.check(prompt_tokens * (request.logprobs + 1))


def _guidance(
    request: GenerateRequest, model: Model, tools: RequestTools, thinking: Thinking
) -> Guidance | None:
    check_range("thinking_token_budget", request.thinking_token_budget, 0, 2**31)
    budget = None if thinking == "closed" else _field_or(request, "thinking_token_budget", None)
    grammar = grammar_of(request, model.tokenizer, tools, thinking)
    if grammar and request.min_tokens:
        raise InvalidRequestError("min_tokens cannot be combined with a schema or a required tool.")
    if not grammar and budget is None:
        return None
    return Guidance(grammar=grammar, thinking=thinking, thinking_budget=budget)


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


def prompt_text(request: GenerateRequest, model: Model, tools: list[Tool]) -> tuple[str, Thinking]:
    """The text is empty if the prompt came as token ids."""
    forms = [request.HasField("prompt"), bool(request.messages), bool(request.prompt_token_ids)]
    if forms.count(True) != 1:
        raise InvalidRequestError("Give exactly one of prompt, messages and prompt_token_ids.")
    if request.messages:
        return render(request, model.chat, tools)
    return request.prompt, "closed"


def adds_special_tokens(request: GenerateRequest) -> bool:
    """A template writes its own special tokens."""
    return bool(_field_or(request, "add_special_tokens", not request.messages))


def _prompt_tokens(
    request: GenerateRequest, text: str, model: Model, max_model_len: int
) -> list[int]:
    # A text that could not fit even if every token were the longest is not worth tokenizing.
    if len(text) > max_model_len * model.tokenizer.longest_token:
        raise _too_long(max_model_len, f"the prompt has {len(text)} characters")
    tokens = list(request.prompt_token_ids)
    if not tokens:
        for piece in model.tokenizer.encode_in_pieces(text, adds_special_tokens(request)):
            if len(tokens) >= max_model_len:
                raise _too_long(max_model_len, f"the prompt alone has over {len(tokens)}")
            tokens += piece
    check_token_ids(tokens, model.vocab_size, "the prompt")
    return tokens


def _max_tokens(request: GenerateRequest, model: Model, length: int, max_model_len: int) -> int:
    room = max_model_len - length
    if room < 1:
        raise _too_long(max_model_len, f"the prompt alone has {length}")
    default = max(request.min_tokens, int(model.defaults.get("max_tokens", room)))
    wanted: int = _field_or(request, "max_tokens", min(room, default))
    if wanted > room:
        raise _too_long(max_model_len, f"the prompt has {length} and max_tokens is {wanted}")
    check_range("max_tokens", wanted, 0 if request.echo else 1, room)
    return max(1, wanted)


def _too_long(max_model_len: int, finding: str) -> InvalidRequestError:
    return InvalidRequestError(
        f"This model's maximum context length is {max_model_len} tokens for a prompt and its "
        f"answer, but {finding}. Shorten the request, or raise --max-model-len or "
        "--kv-cache-tokens."
    )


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
