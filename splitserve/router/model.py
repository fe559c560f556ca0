"""The served model, as a router knows it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from splitserve.router.weights import Weights
from splitserve.text.chat import ChatFormat
from splitserve.text.tokenizer import Tokenizer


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
    # A request's own variables for the chat template go before these.
    template_defaults: Mapping[str, Any] = field(default_factory=dict)
