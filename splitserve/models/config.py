"""What every family's config has, and what each must declare. See `families`."""

import dataclasses
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Protocol, Self

from splitserve.config import CacheDType, EngineConfig
from splitserve.errors import UserError
from splitserve.kernels.backend import Backend
from splitserve.kernels.gate import Gate, Scoring
from splitserve.kvcache.spec import ELEMENT_BYTES, CacheSpec

Shapes = dict[str, tuple[int, ...]]
Json = dict[str, Any]


class MatrixBytes(Protocol):
    def __call__(self, outputs: int, inputs: int, *, quantised: bool = True) -> int: ...


def _check_signs(config: Any) -> None:
    """Numbers must be positive, or may be zero if that is their default."""
    for field in dataclasses.fields(config):
        given = getattr(config, field.name)
        for value in given if isinstance(given, tuple) else [given]:
            if type(value) in (int, float) and not (value > 0 or value == field.default):
                raise ValueError(f"{field.name} must be positive, not {value}")


@dataclass(frozen=True, kw_only=True)
class RopeConfig:
    rope_type: Literal["default", "yarn", "longrope", "llama3"] = "default"
    rope_theta: float = 10000.0
    factor: float
    original_max_position_embeddings: int
    attention_factor: float | None = None
    mscale: float = 0.0
    mscale_all_dim: float = 0.0
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True
    short_factor: tuple[float, ...] = ()
    long_factor: tuple[float, ...] = ()
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0

    def __post_init__(self) -> None:
        _check_signs(self)

    def yarn_gain(self, mscale: float) -> float:
        return 0.1 * mscale * math.log(self.factor) + 1 if self.factor > 1 else 1.0


@dataclass(frozen=True, kw_only=True)
class ModelConfig(ABC):
    """The fields of config.json that change the result, under their published names."""

    # Patterns and replacements that turn stored tensors' names into those of `attention_tensors`.
    RENAMES: ClassVar[tuple[tuple[str, str], ...]] = ()

    model_type: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    max_position_embeddings: int
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    hidden_act: Literal["silu"] = "silu"
    attention_bias: Literal[False] = False
    mlp_bias: Literal[False] = False
    rope_parameters: RopeConfig
    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    logits_scaling: float = 1.0

    first_k_dense_replace: int = 0
    moe_layer_freq: int = 1
    moe_intermediate_size: int = 0
    n_routed_experts: int = 0
    n_shared_experts: int = 0
    num_experts_per_tok: int = 0
    n_group: int = 1
    topk_group: int = 1
    topk_method: Literal["greedy", "group_limited_greedy", "noaux_tc"] = "greedy"
    scoring_func: Scoring = "softmax"
    norm_topk_prob: bool = False
    routed_scaling_factor: float = 1.0
    swiglu_limit: float = math.inf
    num_hash_layers: int = 0  # the first ones choose experts by token id

    num_nextn_predict_layers: int = 0
    uses_mtp: bool = False  # the first of those is loaded, as the layer after the last

    # How the files store the weights. The planner, which has only the config, goes by these.
    dtype: str = "bfloat16"
    # These name the quantised formats of the projections and of the routed experts, if any.
    weight_format: str | None = None
    expert_format: str | None = None

    @classmethod
    @abstractmethod
    def fields_of(cls, raw: Json) -> Json:
        """Fills in what the family's config.json implies, or spells in its own way."""

    @property
    @abstractmethod
    def rope_width(self) -> int: ...

    @abstractmethod
    def attention_tensors(self, layer: int) -> Shapes:
        """A layer's, apart from its two norms and its feed-forward part."""

    @abstractmethod
    def attention_bytes(self, layer: int, tp: int, matrix: MatrixBytes) -> int:
        """What a rank keeps of those."""

    @abstractmethod
    def attention_activations(self, tp: int, context: int) -> int:
        """A bound on the numbers that they need at once for each token of a step."""

    @abstractmethod
    def cache_spec(self, dtype: CacheDType, block_size: int) -> CacheSpec: ...

    @abstractmethod
    def attention_scratch(self, backend: Backend, tp: int, tokens: int, element_bytes: int) -> int:
        """What the backend needs, beside the activations, for the kernels that attention calls."""

    def with_speculation(self, engine_config: EngineConfig) -> Self:
        """Turns the MTP layer on if the settings ask for drafts and it can supply them."""
        has_mtp = self.num_nextn_predict_layers > 0
        method = engine_config.speculative_method
        if engine_config.speculative_tokens and method == "mtp" and not has_mtp:
            raise UserError(
                "This checkpoint has no MTP layer that splitserve can use. "
                "--speculative-method lookup drafts without one."
            )
        is_wanted = engine_config.speculative_tokens > 0 and method != "lookup"
        return dataclasses.replace(self, uses_mtp=has_mtp and is_wanted)

    def head_tensors(self) -> Shapes:
        """Any that the last stage keeps in float32, beside its norm."""
        return {}

    def why_not_split(self, tp: int) -> str | None:
        """Any reason beyond the number of heads."""
        return None

    def layer_kind(self, layer: int) -> object:
        """Equal for layers that have the same shapes."""
        return self.has_experts(layer)

    @property
    def residual_width(self) -> int:
        return self.hidden_size

    @property
    def layer_count(self) -> int:
        return self.num_hidden_layers + self.uses_mtp

    def __post_init__(self) -> None:
        _check_signs(self)
        if self.rope_width % 2:
            raise ValueError("the part of a head that RoPE turns must have an even width")
        rope, pairs = self.rope_parameters, self.rope_width // 2
        factor_counts = {len(rope.short_factor), len(rope.long_factor)}
        if rope.rope_type == "longrope" and factor_counts != {pairs}:
            raise ValueError(f"longrope needs {pairs} values in short_factor and in long_factor")
        if self.expert_layers:
            gate = self.gate
            group_size, rest = divmod(gate.experts, gate.groups)
            if rest or gate.top_groups > gate.groups or group_size < gate.group_score_terms:
                raise ValueError("n_routed_experts, n_group and topk_group do not fit together")
            if not 0 < gate.top_k <= gate.top_groups * group_size:
                raise ValueError(f"num_experts_per_tok must be 1 to {gate.top_groups * group_size}")

    def has_experts(self, layer: int) -> bool:
        is_sparse = layer >= self.first_k_dense_replace and layer % self.moe_layer_freq == 0
        return is_sparse and self.n_routed_experts > 0

    @property
    def expert_layers(self) -> list[int]:
        return list(filter(self.has_experts, range(self.num_hidden_layers)))

    @property
    def shared_size(self) -> int:
        return self.moe_intermediate_size * self.n_shared_experts

    @property
    def gate(self) -> Gate:
        grouped = self.topk_method != "greedy"
        # DeepSeek's V2 code either normalises the weights or scales them. V3 does both.
        scaled = not (self.model_type == "deepseek_v2" and self.norm_topk_prob)
        return Gate(
            experts=self.n_routed_experts,
            top_k=self.num_experts_per_tok,
            groups=self.n_group if grouped else 1,
            top_groups=self.topk_group if grouped else 1,
            group_score_terms=2 if self.topk_method == "noaux_tc" else 1,
            scoring=self.scoring_func,
            normalize=self.norm_topk_prob,
            scale=self.routed_scaling_factor if scaled else 1.0,
        )

    def context_length(self, requested: int | None) -> int:
        """Checks --max-model-len, or supplies its default."""
        rope, most = self.rope_parameters, self.max_position_embeddings
        if requested is None:
            # Cached keys cannot change factors as a sequence grows, so long ones are opt-in.
            switches = rope.rope_type == "longrope" and rope.short_factor != rope.long_factor
            return min(most, rope.original_max_position_embeddings) if switches else most
        if requested > most:
            raise UserError(f"--max-model-len {requested} is beyond the model's {most} positions.")
        return requested

    def longrope_factors(self, context_length: int) -> tuple[float, ...]:
        rope = self.rope_parameters
        is_long = context_length > rope.original_max_position_embeddings
        return rope.long_factor if is_long else rope.short_factor

    def plain_element_bytes(self, dtype: CacheDType) -> int:
        """For caches that have no FP8 form."""
        if dtype == "fp8":
            raise UserError(f"--kv-cache-dtype fp8 is not supported for {self.model_type}.")
        return ELEMENT_BYTES[dtype]


def without_nulls(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def rope_fields(raw: Json) -> Any:
    given = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    if not isinstance(given, dict):
        return given
    most = raw.get("max_position_embeddings")
    original = raw.get("original_max_position_embeddings", most)
    fields = {"rope_theta": raw.get("rope_theta"), "original_max_position_embeddings": original}
    fields = without_nulls(fields) | without_nulls(given)
    fields.setdefault("rope_type", fields.get("type", "default"))
    original = fields.get("original_max_position_embeddings")
    if isinstance(most, int) and isinstance(original, int) and original > 0:
        fields.setdefault("factor", most / original)
    return fields
