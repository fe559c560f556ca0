"""Turns a request's formats, tools, budget and token lists into what decode enforces."""

from collections.abc import Iterator

import numpy as np

from splitserve.errors import InvalidRequestError
from splitserve.router.chat import RequestTools, parse_object, read_text_format
from splitserve.router.model import Model
from splitserve.rpc.validation import check_range, check_token_ids
from splitserve.text.grammar import Grammar
from splitserve.text.parser import THINK_END, Thinking
from splitserve.text.tokenizer import Tokenizer
from splitserve.v1.decode_pb2 import Guidance
from splitserve.v1.router_pb2 import GenerateRequest


def guidance_of(
    request: GenerateRequest, model: Model, tools: RequestTools, thinking: Thinking
) -> Guidance | None:
    guidance = Guidance()
    check_range("thinking_token_budget", request.thinking_token_budget, 0, 2**31)
    if thinking != "closed" and request.HasField("thinking_token_budget"):
        guidance.thinking_budget = request.thinking_token_budget

    guidance.grammar = _answers_grammar(request, model.tokenizer, tools, thinking)
    if guidance.grammar:
        _check_grammar_can_apply(request, thinking)
    elif tools.call_format and any(tool.is_always_enforced for tool in tools.offered):
        grammar = Grammar(model.tokenizer)
        grammar.add_begun_calls(tools.call_format, tools.offered, request.single_tool_call)
        guidance.grammar = grammar.source()
        guidance.trigger = tools.call_format.calls_begin

    if request.allowed_token_ids:
        guidance.allowed_tokens = _allowed_mask(request, model)
    for word in request.bad_words:
        for tokens in _spellings(word, model.tokenizer):
            check_token_ids(tokens, model.vocab_size, "bad_words")
            guidance.banned_sequences.add(ids=tokens)
    if not guidance.ListFields():
        return None
    guidance.thinking = thinking
    return guidance


def must_fit_grammar(guidance: Guidance | None) -> bool:
    """Whether a grammar covers the whole answer."""
    return bool(guidance and guidance.grammar and not guidance.trigger)


def _answers_grammar(
    request: GenerateRequest, tokenizer: Tokenizer, tools: RequestTools, thinking: Thinking
) -> str:
    """The grammar of structured output, or "" if the answer is free.

    With a format, a model that has tools may call them instead.
    """
    text_format = read_text_format(request.text_format, "structured_outputs")
    if text_format and request.json_schema:
        raise InvalidRequestError("Give a JSON format or a format of text, not both.")
    grammar = Grammar(tokenizer, follows_reasoning=thinking != "closed")
    if request.json_schema and not tools.required:
        schema = parse_object(request.json_schema, "response_format")
        grammar.add_json(schema, "response_format", request.relax_json_schema)
    if text_format and not tools.required:
        grammar.add_text(text_format)
    if tools.call_format and (tools.required or request.json_schema or text_format):
        is_single_call = request.single_tool_call or bool(request.required_tool)
        grammar.add_calls(tools.call_format, tools.required or tools.offered, is_single_call)
    return grammar.source()


def _check_grammar_can_apply(request: GenerateRequest, thinking: Thinking) -> None:
    if request.min_tokens:
        raise InvalidRequestError("min_tokens cannot be combined with a schema or a required tool.")
    if request.continue_final_message and request.messages and thinking != "open":
        _, _, after_reasoning = request.messages[-1].content.rpartition(THINK_END)
        if after_reasoning.strip():
            raise InvalidRequestError(
                "A schema or a required tool cannot apply to a continued answer that has begun."
            )


def _allowed_mask(request: GenerateRequest, model: Model) -> bytes:
    tokens = set(request.allowed_token_ids)
    check_token_ids(tokens, model.vocab_size, "allowed_token_ids")
    if request.min_tokens and tokens <= {*request.stop_token_ids, *model.tokenizer.eos_tokens}:
        raise InvalidRequestError("min_tokens cannot be met if allowed_token_ids only stop.")
    allowed = np.zeros(model.vocab_size, bool)
    allowed[list(tokens)] = True
    return np.packbits(allowed, bitorder="little").tobytes()


def _spellings(word: str, tokenizer: Tokenizer) -> Iterator[list[int]]:
    """A word has other tokens at the start of a text than after a space."""
    if not word:
        raise InvalidRequestError("A word in bad_words is empty.")
    bare = word.lstrip() or word
    for text in (bare, f" {bare}"):
        if tokens := tokenizer.encode(text, add_special_tokens=False):
            yield tokens
