"""The tensors that a config calls for, by name and shape."""

import math
import re

from splitserve.kernels.formats.base import WeightFormat
from splitserve.kernels.formats.plain import PLAIN_FORMATS
from splitserve.kernels.formats.registry import QUANTISED_FORMATS
from splitserve.models.config import ModelConfig, Shapes

_QUANTISED = re.compile(r"(_proj\w*|\.wq_b|\.wk)\.weight$")
_NEVER_QUANTISED = re.compile(r"(eh|weights|(compressor|indexer)\.(kv|gate))_proj")


def expected_tensors(config: ModelConfig) -> Shapes:
    hidden, last = config.hidden_size, f"model.layers.{config.num_hidden_layers}"
    shapes: Shapes = {
        "model.embed_tokens.weight": (config.vocab_size, hidden),
        "model.norm.weight": (hidden,),
    }
    if not config.tie_word_embeddings:
        shapes["lm_head.weight"] = config.vocab_size, hidden
    for layer in range(config.layer_count):
        shapes |= _under(f"model.layers.{layer}", _layer(config, layer))
    if config.uses_mtp:  # its embedding and its head are copies of the model's, and are not read
        shapes |= {f"{last}.{n}.weight": (hidden,) for n in ("enorm", "hnorm", "shared_head.norm")}
        shapes[f"{last}.eh_proj.weight"] = hidden, 2 * hidden
    return shapes | config.head_tensors()


def may_be_quantised(name: str) -> bool:
    """Whether published checkpoints quantise this tensor."""
    return bool(_QUANTISED.search(name)) and not _NEVER_QUANTISED.search(name)


def is_routed_expert(name: str) -> bool:
    return ".experts." in name


def format_of(config: ModelConfig, name: str) -> WeightFormat:
    """The format that a config announces for a tensor."""
    format_name = config.expert_format if is_routed_expert(name) else config.weight_format
    if format_name and may_be_quantised(name):
        return QUANTISED_FORMATS[format_name]
    return PLAIN_FORMATS["bfloat16"]


def is_table(name: str) -> bool:
    """It holds the experts of each token id."""
    return name.endswith(".tid2eid")


def count_parameters(config: ModelConfig) -> int:
    return sum(math.prod(s) for name, s in expected_tensors(config).items() if not is_table(name))


def _under(prefix: str, shapes: Shapes) -> Shapes:
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def _layer(config: ModelConfig, layer: int) -> Shapes:
    hidden, is_sparse = config.hidden_size, config.has_experts(layer)
    mlp = _experts(config, layer) if is_sparse else _mlp(hidden, config.intermediate_size)
    norms: Shapes = {
        "input_layernorm.weight": (hidden,),
        "post_attention_layernorm.weight": (hidden,),
    }
    return norms | config.attention_tensors(layer) | _under("mlp", mlp)


def _mlp(hidden: int, inner: int) -> Shapes:
    return {
        "gate_proj.weight": (inner, hidden),
        "up_proj.weight": (inner, hidden),
        "down_proj.weight": (hidden, inner),
    }


def _experts(config: ModelConfig, layer: int) -> Shapes:
    hidden, inner = config.hidden_size, config.moe_intermediate_size
    shapes: Shapes = {"gate.weight": (config.n_routed_experts, hidden)}
    if layer < config.num_hash_layers:
        shapes["gate.tid2eid"] = config.vocab_size, config.num_experts_per_tok
    elif config.topk_method == "noaux_tc":
        shapes["gate.e_score_correction_bias"] = (config.n_routed_experts,)
    if config.n_shared_experts:
        shapes |= _under("shared_experts", _mlp(hidden, config.shared_size))
    for expert in range(config.n_routed_experts):
        shapes |= _under(f"experts.{expert}", _mlp(hidden, inner))
    return shapes
