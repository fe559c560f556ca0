"""The file of token counts that `splitserve expert-load` writes and `--expert-load` reads."""

from pathlib import Path
from typing import Literal

import pydantic

from splitserve.errors import UserError, describe_invalid
from splitserve.models.config import ModelConfig
from splitserve.text.jsonfile import read_json_object

# These are the tokens routed to each expert, by layer and then by expert.
Counts = dict[int, list[pydantic.NonNegativeInt]]


class ExpertLoad(pydantic.BaseModel):
    format_version: Literal[1]
    prefill: Counts = {}
    decode: Counts = {}


def read_expert_load(path: Path, role: str, config: ModelConfig) -> Counts:
    """Prompts and answers load experts differently, so a role gets its own counts if any."""
    try:
        load = ExpertLoad.model_validate(read_json_object(path))
    except pydantic.ValidationError as error:
        raise UserError(
            f"{path} is not an expert-load file: {describe_invalid(error.errors())}."
        ) from None
    preferred = load.prefill if role == "prefill" else load.decode
    fallback = load.decode if role == "prefill" else load.prefill
    for layer, row in [*preferred.items(), *fallback.items()]:
        if layer not in config.expert_layers or len(row) != config.n_routed_experts:
            raise UserError(
                f"{path} is for another model: this one's layer {layer} does not have "
                f"{len(row)} experts."
            )
    return fallback | {layer: row for layer, row in preferred.items() if any(row)}
