"""GLM-5: V3.2's sparse attention, in which a layer may reuse an earlier layer's selection."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from splitserve.models.config_fields import Json
from splitserve.models.deepseek_v32.config import DeepseekV32Config

_PATTERN_LETTERS = {"F": "full", "S": "shared"}
# These are transformers' defaults, where they differ from V3's.
_DEFAULTS = {"q_lora_rank": 2048, "rms_norm_eps": 1e-5, "n_group": 1, "topk_group": 1}
_DEFAULT_OFFSET = 2


@dataclass(frozen=True, kw_only=True)
class Glm5Config(DeepseekV32Config):
    # A full layer has an indexer. A shared one reads the tokens that the last full one selected.
    indexer_types: tuple[Literal["full", "shared"], ...]

    @classmethod
    def fields_of(cls, raw: Json) -> Json:
        layers = int(raw["num_hidden_layers"])
        fields = {"indexer_types": _indexer_types(raw, layers)[:layers]}
        # transformers takes these as other names for the number of experts.
        if experts := raw.get("num_local_experts") or raw.get("num_experts"):
            fields["n_routed_experts"] = experts
        return super().fields_of(raw | fields)

    @classmethod
    def fixed_fields(cls, model_type: str) -> Json:
        return super().fixed_fields(model_type) | {"indexer_rope_interleave": True}

    @classmethod
    def absent_fields(cls, raw: Json) -> Json:
        return super().absent_fields(raw) | _DEFAULTS

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.indexer_types) < self.num_hidden_layers or self.indexer_types[0] != "full":
            raise ValueError("indexer_types must list every layer, and the first must be full")

    @property
    def indexer_layers(self) -> Sequence[int]:
        """An MTP layer has an indexer of its own."""
        return tuple(
            layer
            for layer in range(self.layer_count)
            if layer == self.num_hidden_layers or self.indexer_types[layer] == "full"
        )

    @property
    def carried_words(self) -> int:
        """A stage may begin with a shared layer, so each passes on its last selection."""
        return self.index_topk if "shared" in self.indexer_types else 0

    def layer_kind(self, layer: int) -> object:
        return self.has_experts(layer), layer in self.indexer_layers


def _indexer_types(raw: Json, layers: int) -> list[str]:
    """A config lists the types, spells them as letters, or gives the period of the full ones."""
    listed = raw.get("indexer_types", raw.get("index_topk_pattern"))
    if listed is not None:
        return [_PATTERN_LETTERS.get(each, each) for each in listed]
    period = max(raw.get("index_topk_freq", 1), 1)
    last_leading = raw.get("index_skip_topk_offset", _DEFAULT_OFFSET) - 1
    return [
        "shared" if max(layer - last_leading, 0) % period else "full" for layer in range(layers)
    ]
