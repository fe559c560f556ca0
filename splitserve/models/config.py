"""What every family's config has, and what each must declare. `registry` lists the families."""

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Literal, Protocol, Self

from splitserve.config import CacheDType, EngineConfig
from splitserve.errors import UserError
from splitserve.kernels.backend import Backend
from splitserve.kernels.formats.plain import PLAIN_FORMATS
from splitserve.kernels.gate import Gate, Scoring
from splitserve.kvcache.spec import CacheSpec
from splitserve.models.config_fields import Json, check_signs
from splitserve.models.precision import Precision
from splitserve.models.rope_config import RopeConfig as RopeConfig

# This maps tensors' names to their shapes.
Shapes = dict[str, tuple[int, ...]]

# Norm weights, biases and other small tensors are kept in float32.
VECTOR_ELEMENT_BYTES = 4

# Two configs that differ only in these fields give the same logits and the same cache entries.
FIELDS_THAT_CHANGE_NO_LOGIT = ("max_position_embeddings", "dtype", "num_nextn_predict_layers")


class MatrixBytes(Protocol):
    """Gives the memory that a matrix takes once a backend has packed it."""

    def __call__(
        self, outputs: int, inputs: int, precision: Precision = Precision.USUAL
    ) -> int: ...


def with_prefix(prefix: str, shapes: Shapes) -> Shapes:
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


@dataclass(frozen=True, kw_only=True)
class ModelConfig(ABC):
    """The fields of config.json that change the result, under their published names.

    The names are also part of the workers' signature, so renaming a field breaks compatibility.
    """

    # These patterns and replacements turn a checkpoint's tensor names into the model's.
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

    # These describe the mixture-of-experts (MoE) layers.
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
    # This many leading layers use hash routing: a table gives the experts of each token id.
    num_hash_layers: int = 0

    # The checkpoint has this many multi-token prediction (MTP) layers.
    num_nextn_predict_layers: int = 0
    # If this is set, the first MTP layer is loaded, as the layer after the last.
    uses_mtp: bool = False

    # These say how the files store the weights. The planner has only the config to go by.
    dtype: str = "bfloat16"
    # These name the quantised formats of the projections and of the routed experts, if any.
    weight_format: str | None = None
    expert_format: str | None = None

    # Every family implements the following.

    @classmethod
    @abstractmethod
    def fields_of(cls, raw: Json) -> Json:
        """Fills in what the family's config.json implies, or spells in its own way."""

    @property
    @abstractmethod
    def rope_width(self) -> int:
        """How many values of each head RoPE rotates."""

    @abstractmethod
    def attention_tensors(self, layer: int) -> Shapes:
        """A layer's tensors, apart from its two norms and its feed-forward part."""

    @abstractmethod
    def attention_bytes(self, layer: int, tp: int, matrix: MatrixBytes) -> int:
        """The memory that one of `tp` ranks needs for its part of `attention_tensors`."""

    @abstractmethod
    def attention_activations(self, tp: int, context: int) -> int:
        """A bound on the values that attention holds at once, for each token of a step."""

    @abstractmethod
    def attention_scratch(self, backend: Backend, tp: int, tokens: int, element_bytes: int) -> int:
        """What the backend needs, beside the activations, for the kernels that attention calls."""

    @abstractmethod
    def cache_spec(self, dtype: CacheDType, block_size: int) -> CacheSpec:
        """The entries that attention caches."""

    @classmethod
    @abstractmethod
    def fixed_fields(cls, model_type: str) -> Json:
        """Fields that transformers ignores for this type, each with the value that it assumes.

        A config with another value is refused, because nothing says which of the two is meant.
        """

    # A family may override the following.

    @classmethod
    def text_fields(cls, given: Json) -> Json:
        """The part of config.json that describes the language model."""
        return given

    @classmethod
    def absent_fields(cls, raw: Json) -> Json:
        """The values that transformers gives to absent fields, where they differ from ours."""
        return {}

    def remarks_on(self, raw: Json) -> Iterator[str]:
        """Names each field of config.json whose effect may not be the one that its author meant."""
        window = raw.get("sliding_window")
        is_turned_off = raw.get("use_sliding_window") is False
        is_narrow = isinstance(window, int) and 0 < window < self.max_position_embeddings
        if is_narrow and not is_turned_off and not hasattr(self, "sliding_window"):
            yield "Ignoring sliding_window in config.json: every layer attends to all the context."
        if self.expert_layers and self.moe_layer_freq != 1:
            yield "Applying moe_layer_freq as DeepSeek's code does. transformers ignores it."

    def head_tensors(self) -> Shapes:
        """Any tensors that the last stage keeps in float32, beside its norm."""
        return {}

    def expanded_products(self) -> tuple[int, int] | None:
        """The multiplications of a head's expanded form, for each key and for each query-key pair.

        It is None for a model whose prompts attend as its streams do.
        """
        return None

    def why_not_split(self, tp: int) -> str | None:
        """Any reason, beyond the number of heads, that `tp` ranks cannot share the attention."""
        return None

    def layer_kind(self, layer: int) -> object:
        """A key that is equal for layers whose tensors have the same shapes."""
        return self.has_experts(layer)

    @property
    def residual_width(self) -> int:
        return self.hidden_size

    @property
    def carried_words(self) -> int:
        """The 32-bit words for each token that a pipeline stage passes on, beside the residual."""
        return 0

    # The rest is the same for all families.

    def __post_init__(self) -> None:
        check_signs(self)
        self._check_rope()
        if self.expert_layers:
            self._check_gate()

    def _check_rope(self) -> None:
        if self.rope_width % 2:
            raise ValueError("the part of a head that RoPE turns must have an even width")
        rope = self.rope_parameters
        pairs = self.rope_width // 2
        has_all_factors = len(rope.short_factor) == len(rope.long_factor) == pairs
        if rope.rope_type == "longrope" and not has_all_factors:
            raise ValueError(f"longrope needs {pairs} values in short_factor and in long_factor")

    def _check_gate(self) -> None:
        gate = self.gate
        group_size, remainder = divmod(gate.experts, gate.groups)
        if remainder or gate.top_groups > gate.groups or group_size < gate.group_score_terms:
            raise ValueError("n_routed_experts, n_group and topk_group do not fit together")
        candidates = gate.top_groups * group_size
        if not 0 < gate.top_k <= candidates:
            raise ValueError(f"num_experts_per_tok must be 1 to {candidates}")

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

    @property
    def layer_count(self) -> int:
        """The layers that are loaded, including any MTP layer."""
        return self.num_hidden_layers + 1 if self.uses_mtp else self.num_hidden_layers

    def has_experts(self, layer: int) -> bool:
        return (
            self.n_routed_experts > 0
            and layer >= self.first_k_dense_replace
            and layer % self.moe_layer_freq == 0
        )

    @property
    def expert_layers(self) -> list[int]:
        """The MoE layers, apart from any MTP layer."""
        return [layer for layer in range(self.num_hidden_layers) if self.has_experts(layer)]

    @property
    def shared_size(self) -> int:
        """The intermediate size of all the shared experts, which run as one dense layer."""
        return self.moe_intermediate_size * self.n_shared_experts

    @property
    def gate(self) -> Gate:
        is_grouped = self.topk_method != "greedy"
        # DeepSeek's V2 code either normalises the weights or scales them. V3 does both.
        is_scaled = not (self.model_type == "deepseek_v2" and self.norm_topk_prob)
        return Gate(
            experts=self.n_routed_experts,
            top_k=self.num_experts_per_tok,
            groups=self.n_group if is_grouped else 1,
            top_groups=self.topk_group if is_grouped else 1,
            group_score_terms=2 if self.topk_method == "noaux_tc" else 1,
            scoring=self.scoring_func,
            normalize=self.norm_topk_prob,
            scale=self.routed_scaling_factor if is_scaled else 1.0,
        )

    def context_length(self, requested: int | None) -> int:
        """Checks --max-model-len, or supplies its default."""
        rope = self.rope_parameters
        if requested is not None:
            # People add a scaling to config.json by hand, and leave max_position_embeddings alone.
            limit = max(self.max_position_embeddings, rope.stretched_positions)
            if requested > limit:
                raise UserError(
                    f"--max-model-len {requested} is beyond the model's {limit} positions."
                )
            return requested
        # Cached keys cannot change factors as a sequence grows, so the long factors are opt-in.
        if rope.rope_type == "longrope" and rope.short_factor != rope.long_factor:
            return min(self.max_position_embeddings, rope.original_max_position_embeddings)
        return self.max_position_embeddings

    def longrope_factors(self, context_length: int) -> tuple[float, ...]:
        rope = self.rope_parameters
        is_long = context_length > rope.original_max_position_embeddings
        return rope.long_factor if is_long else rope.short_factor

    def unquantised_element_bytes(self, dtype: CacheDType) -> int:
        """The size of one cached value, for a family whose cache has no FP8 form."""
        if dtype == "fp8":
            raise UserError(f"--kv-cache-dtype fp8 is not supported for {self.model_type}.")
        return PLAIN_FORMATS[dtype].element_bytes
