"""Reads config.json, as DeepSeek publishes it and as transformers writes it.

pydantic is imported only to read a file, so that `make gpu-check` runs without it.
"""

import dataclasses
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from splitserve.errors import UserError, describe_invalid
from splitserve.jsonfile import read_json_object
from splitserve.kernels.formats import FP8_BLOCK, fp8_entry_bytes
from splitserve.kernels.gate import Gate
from splitserve.model.cache_spec import ELEMENT_BYTES, CacheDType, CacheGroup, CacheSpec

MODEL_TYPES = ("deepseek_v2", "deepseek_v3")
LATENT_NORM_EPS = 1e-6  # DeepSeek's code does not pass `rms_norm_eps` to the two latent norms


def _check_signs(config: Any) -> None:
    """Numbers must be positive, or may be zero if that is their default."""
    for field in dataclasses.fields(config):
        given = getattr(config, field.name)
        for value in given if isinstance(given, tuple) else [given]:
            if type(value) in (int, float) and not (value > 0 or value == field.default):
                raise ValueError(f"{field.name} must be positive, not {value}")


@dataclass(frozen=True, kw_only=True)
class RopeConfig:
    rope_type: Literal["default", "yarn", "longrope"] = "default"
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

    def __post_init__(self) -> None:
        _check_signs(self)

    def yarn_gain(self, mscale: float) -> float:
        return 0.1 * mscale * math.log(self.factor) + 1 if self.factor > 1 else 1.0


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """The fields of config.json that change the result, under their published names."""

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

    q_lora_rank: int | None = None
    kv_lora_rank: int
    qk_nope_head_dim: int
    qk_rope_head_dim: int
    v_head_dim: int
    rope_parameters: RopeConfig
    rope_interleave: bool = True

    first_k_dense_replace: int = 0
    moe_layer_freq: int = 1
    moe_intermediate_size: int = 0
    n_routed_experts: int = 0
    n_shared_experts: int = 0
    num_experts_per_tok: int = 0
    n_group: int = 1
    topk_group: int = 1
    topk_method: Literal["greedy", "group_limited_greedy", "noaux_tc"]
    scoring_func: Literal["softmax", "sigmoid"]
    norm_topk_prob: bool
    routed_scaling_factor: float = 1.0

    # How the files store the weights. The planner, which has only the config, goes by these.
    dtype: str = "bfloat16"
    is_fp8: bool = False

    def __post_init__(self) -> None:
        _check_signs(self)
        if self.qk_rope_head_dim % 2:
            raise ValueError("qk_rope_head_dim must be even")
        rope, pairs = self.rope_parameters, self.qk_rope_head_dim // 2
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
            sigmoid=self.scoring_func == "sigmoid",
            normalize=self.norm_topk_prob,
            scale=self.routed_scaling_factor if scaled else 1.0,
        )

    @property
    def qk_head_dim(self) -> int:
        return self.qk_nope_head_dim + self.qk_rope_head_dim

    @property
    def softmax_scale(self) -> float:
        rope = self.rope_parameters
        gain = 1.0 if rope.rope_type == "default" else rope.yarn_gain(rope.mscale_all_dim)
        return gain * gain / math.sqrt(self.qk_head_dim)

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

    def cache_spec(self, dtype: CacheDType, block_size: int) -> CacheSpec:
        latent, rope = self.kv_lora_rank, self.qk_rope_head_dim
        size = (
            fp8_entry_bytes(latent, rope)
            if dtype == "fp8"
            else (latent + rope) * ELEMENT_BYTES[dtype]
        )
        return CacheSpec(
            (CacheGroup("latent", range(self.num_hidden_layers), dtype, size),), block_size
        )


def read_config(path: Path) -> ModelConfig:
    import pydantic

    raw = _without_nulls(read_json_object(path))
    model_type = raw.get("model_type")
    if model_type not in MODEL_TYPES:
        raise UserError(
            f"{path} has model_type {model_type!r}, which is not supported. "
            f"splitserve serves {' and '.join(MODEL_TYPES)} (DeepSeek-V2, V3 and R1)."
        )
    is_v3 = model_type == "deepseek_v3"
    implied = {
        "topk_method": "noaux_tc" if is_v3 else "greedy",
        "scoring_func": "sigmoid" if is_v3 else "softmax",
        "norm_topk_prob": is_v3,
        "dtype": raw.get("torch_dtype", "bfloat16"),
    }
    derived = {"rope_parameters": _rope_fields(raw), "is_fp8": _is_fp8(raw, path)}
    try:
        return pydantic.TypeAdapter(ModelConfig).validate_python(implied | raw | derived)
    except pydantic.ValidationError as error:
        raise UserError(f"{path} cannot be served: {describe_invalid(error.errors())}.") from None


def _is_fp8(raw: dict[str, Any], path: Path) -> bool:
    if not (settings := raw.get("quantization_config")):
        return False
    settings = settings if isinstance(settings, dict) else {}
    wanted = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [FP8_BLOCK, FP8_BLOCK]}
    for name, value in wanted.items():
        if (given := ({"fmt": "e4m3"} | settings).get(name)) != value:
            raise UserError(
                f"{path} describes weights quantised with {name} {given!r}, which is not "
                f"supported. Use unquantised weights, or FP8 in {FP8_BLOCK}-wide square blocks."
            )
    return True


def _without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _rope_fields(raw: dict[str, Any]) -> Any:
    given = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    if not isinstance(given, dict):
        return given
    most = raw.get("max_position_embeddings")
    original = raw.get("original_max_position_embeddings", most)
    fields = {"rope_theta": raw.get("rope_theta"), "original_max_position_embeddings": original}
    fields = _without_nulls(fields) | _without_nulls(given)
    fields.setdefault("rope_type", fields.get("type", "default"))
    original = fields.get("original_max_position_embeddings")
    if isinstance(most, int) and isinstance(original, int) and original > 0:
        fields.setdefault("factor", most / original)
    return fields
