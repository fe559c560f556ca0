"""The file of token counts that `splitserve expert-load` writes and `--expert-load` reads."""

from pathlib import Path
from typing import Literal

import pydantic

from splitserve.errors import UserError, describe_invalid
from splitserve.models.config import ModelConfig
from splitserve.text.jsonfile import read_json_object

Counts = dict[int, list[pydantic.NonNegativeInt]]  # by layer, then by expert


class ExpertLoad(pydantic.BaseModel):
    format_version: Literal[1]
    prefill: Counts = {}
    decode: Counts = {}


def read_expert_load(path: Path, role: str, config: ModelConfig) -> Counts:
    """The role's own counts, as prompts and answers differ; where it has none, the other's."""
    try:
        load = ExpertLoad.model_validate(read_json_object(path))
    except pydantic.ValidationError as error:
        raise UserError(
            f"{path} is not an expert-load file: {describe_invalid(error.errors())}."
        ) from None
    own, other = (load.prefill, load.decode) if role == "prefill" else (load.decode, load.prefill)
    for layer, row in [*own.items(), *other.items()]:
        if layer not in config.expert_layers or len(row) != config.n_routed_experts:
            raise UserError(
                f"{path} is for another model: this one's layer {layer} does not have "
                f"{len(row)} experts."
            )
    return other | {layer: row for layer, row in own.items() if any(row)}
