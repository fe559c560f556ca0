"""The Router service's Tokenize and Detokenize, which need a model and no worker."""

from array import array
from collections import Counter

from splitserve.router.chat import read_tools
from splitserve.router.model import Model
from splitserve.router.prompt import prompt_text, token_pieces
from splitserve.rpc import limits
from splitserve.rpc.sizes import check_sizes
from splitserve.rpc.validation import check_token_ids
from splitserve.v1.router_pb2 import (
    DetokenizeReply,
    DetokenizeRequest,
    GenerateRequest,
    TokenizeReply,
)


def tokenize(request: GenerateRequest, model: Model) -> TokenizeReply:
    """This goes beyond the context, because clients use it to learn that a prompt is too long."""
    check_sizes(request)
    text, _ = prompt_text(request, model, read_tools(request, model.chat).offered)
    reply = TokenizeReply()
    for tokens in token_pieces(request, text, model):
        check_token_ids(tokens, model.vocab_size, "the prompt")
        reply.token_ids.extend(tokens)
    return reply


def detokenize(request: DetokenizeRequest, model: Model) -> DetokenizeReply:
    limits.TOKEN_IDS.check(len(request.token_ids))
    counts = Counter(request.token_ids)
    check_token_ids(counts, model.vocab_size, "tokens")
    size = sum(count * len(model.tokenizer.token_bytes(token)) for token, count in counts.items())
    limits.DETOKENIZED_BYTES.check(size)
    tokens = array("I", request.token_ids)
    return DetokenizeReply(text=model.tokenizer.decode(tokens, skip_special_tokens=False))
