"""Makes a request's prompt, as text and as tokens, and holds it to the context."""

from collections import deque
from collections.abc import Iterable, Sequence
from itertools import chain, islice

from splitserve.errors import InvalidRequestError, PromptTooLongError
from splitserve.router.chat import render
from splitserve.router.model import Model
from splitserve.rpc import limits
from splitserve.rpc.validation import check_token_ids
from splitserve.text.parser import Thinking
from splitserve.text.tools import Tool
from splitserve.v1.router_pb2 import GenerateRequest

_FILL_IN_MARKERS = ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>")


def prompt_text(request: GenerateRequest, model: Model, tools: list[Tool]) -> tuple[str, Thinking]:
    """The text is empty if the prompt came as token ids."""
    forms = [request.HasField("prompt"), bool(request.messages), bool(request.prompt_token_ids)]
    if forms.count(True) != 1:
        raise InvalidRequestError("Give exactly one of prompt, messages and prompt_token_ids.")
    if request.suffix:
        return _around_the_gap(request, model), "closed"
    if request.messages:
        return render(request, model, tools)
    return request.prompt, "closed"


def _around_the_gap(request: GenerateRequest, model: Model) -> str:
    if not request.HasField("prompt"):
        raise InvalidRequestError("suffix needs a prompt that is text.")
    if any(model.tokenizer.id_of(marker) is None for marker in _FILL_IN_MARKERS):
        raise InvalidRequestError(
            "suffix needs a model with DeepSeek's fill-in-the-middle tokens, which this one lacks."
        )
    begin, hole, end = _FILL_IN_MARKERS
    return f"{begin}{request.prompt}{hole}{request.suffix}{end}"


def _adds_special_tokens(request: GenerateRequest) -> bool:
    """A template writes its own special tokens."""
    if request.HasField("add_special_tokens"):
        return request.add_special_tokens
    return not request.messages


def token_pieces(request: GenerateRequest, text: str, model: Model) -> Iterable[Sequence[int]]:
    """All the prompt's tokens, even if they are more than the context holds."""
    if request.prompt_token_ids:
        return [request.prompt_token_ids]
    limits.TOKENIZED_BYTES.check(len(text.encode()))
    return model.tokenizer.encode_in_pieces(text, _adds_special_tokens(request))


def prompt_tokens(
    request: GenerateRequest, text: str, model: Model, max_model_len: int
) -> list[int]:
    """The tokens leave room in the context for at least one more."""
    if request.HasField("truncate_prompt_tokens"):
        tokens = _truncated(
            request, chain.from_iterable(token_pieces(request, text, model)), max_model_len
        )
    else:
        tokens = list(request.prompt_token_ids) or _encode(request, text, model, max_model_len)
    check_token_ids(tokens, model.vocab_size, "the prompt")
    if not tokens:
        raise InvalidRequestError("The prompt is empty.")
    if len(tokens) >= max_model_len:
        raise _prompt_too_long(max_model_len, len(tokens), f"the prompt alone has {len(tokens)}")
    return tokens


def _encode(request: GenerateRequest, text: str, model: Model, max_model_len: int) -> list[int]:
    # A text that could not fit even if every token were the longest is not worth tokenizing.
    if len(text) > max_model_len * model.tokenizer.longest_token:
        fewest = len(text) // model.tokenizer.longest_token
        raise _prompt_too_long(max_model_len, fewest, f"the prompt has {len(text)} characters")
    tokens: list[int] = []
    for piece in model.tokenizer.encode_in_pieces(text, _adds_special_tokens(request)):
        if len(tokens) >= max_model_len:
            finding = f"the prompt alone has over {len(tokens)}"
            raise _prompt_too_long(max_model_len, len(tokens) + len(piece), finding)
        tokens += piece
    return tokens


def _truncated(request: GenerateRequest, tokens: Iterable[int], max_model_len: int) -> list[int]:
    kept = request.truncate_prompt_tokens
    if kept == -1:
        kept = max(1, max_model_len - max(1, request.max_tokens))
    if kept < 1:
        raise InvalidRequestError("truncate_prompt_tokens must be -1 or positive.")
    if request.truncation_side not in ("", "left", "right"):
        raise InvalidRequestError("truncation_side must be left or right.")
    # One token past the context is enough to refuse the prompt.
    kept = min(kept, max_model_len)
    return list(islice(tokens, kept) if request.truncation_side == "right" else deque(tokens, kept))


def _prompt_too_long(max_model_len: int, tokens: int, finding: str) -> PromptTooLongError:
    return PromptTooLongError(explain_context(max_model_len, finding), tokens, max_model_len - 1)


def explain_context(max_model_len: int, finding: str) -> str:
    return (
        f"This model's maximum context length is {max_model_len} tokens for a prompt and its "
        f"answer, but {finding}. Shorten the request, or raise --max-model-len or "
        "--kv-cache-tokens."
    )
