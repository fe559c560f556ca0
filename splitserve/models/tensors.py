"""The tensors that a config calls for, by name and shape."""

import math
import re

from splitserve.kernels.formats.base import WeightFormat
from splitserve.kernels.formats.plain import PLAIN_FORMATS
from splitserve.kernels.formats.registry import QUANTISED_FORMATS
from splitserve.models.config import ModelConfig, Shapes, with_prefix

EMBEDDING = "model.embed_tokens.weight"
FINAL_NORM = "model.norm.weight"
LM_HEAD = "lm_head.weight"

# The plain formats differ only in what a backend keeps. Any of them reads any unquantised tensor.
UNQUANTISED: WeightFormat = PLAIN_FORMATS["bfloat16"]

_PROJECTION = re.compile(r"(_proj\w*|\.wq_b|\.wk)\.weight$")
_NEVER_QUANTISED = re.compile(r"(eh|weights|(compressor|indexer)\.(kv|gate))_proj")


def expected_tensors(config: ModelConfig) -> Shapes:
    shapes: Shapes = {
        EMBEDDING: (config.vocab_size, config.hidden_size),
        FINAL_NORM: (config.hidden_size,),
    }
    if not config.tie_word_embeddings:
        shapes[LM_HEAD] = (config.vocab_size, config.hidden_size)
    for layer in range(config.layer_count):
        shapes |= with_prefix(f"model.layers.{layer}", _layer_tensors(config, layer))
    if config.uses_mtp:
        shapes |= with_prefix(f"model.layers.{config.num_hidden_layers}", _mtp_tensors(config))
    return shapes | config.head_tensors()


def may_be_quantised(name: str) -> bool:
    """Whether published checkpoints quantise this tensor."""
    return bool(_PROJECTION.search(name)) and not _NEVER_QUANTISED.search(name)


def is_routed_expert(name: str) -> bool:
    return ".experts." in name


def is_in_mtp_layer(config: ModelConfig, name: str) -> bool:
    return name.startswith(f"model.layers.{config.num_hidden_layers}.")


def is_hash_routing_table(name: str) -> bool:
    """Whether this tensor holds the experts of each token id, and so is no parameter."""
    return name.endswith(".tid2eid")


def format_of(config: ModelConfig, name: str) -> WeightFormat:
    """The format that a config announces for a tensor."""
    format_name = config.expert_format if is_routed_expert(name) else config.weight_format
    if format_name and may_be_quantised(name):
        return QUANTISED_FORMATS[format_name]
    return UNQUANTISED


def count_parameters(config: ModelConfig) -> int:
    return sum(
        math.prod(shape)
        for name, shape in expected_tensors(config).items()
        if not is_hash_routing_table(name)
    )


def _layer_tensors(config: ModelConfig, layer: int) -> Shapes:
    norms: Shapes = {
        "input_layernorm.weight": (config.hidden_size,),
        "post_attention_layernorm.weight": (config.hidden_size,),
    }
    if config.has_experts(layer):
        mlp = _moe_tensors(config, layer)
    else:
        mlp = _mlp_tensors(config.hidden_size, config.intermediate_size)
    return norms | config.attention_tensors(layer) | with_prefix("mlp", mlp)


def _mtp_tensors(config: ModelConfig) -> Shapes:
    """The MTP layer's embedding and head are copies of the model's, so they are not read."""
    hidden = config.hidden_size
    return {
        "enorm.weight": (hidden,),
        "hnorm.weight": (hidden,),
        "shared_head.norm.weight": (hidden,),
        "eh_proj.weight": (hidden, 2 * hidden),
    }


def _mlp_tensors(hidden: int, intermediate: int) -> Shapes:
    return {
        "gate_proj.weight": (intermediate, hidden),
        "up_proj.weight": (intermediate, hidden),
        "down_proj.weight": (hidden, intermediate),
    }


def _moe_tensors(config: ModelConfig, layer: int) -> Shapes:
    hidden = config.hidden_size
    shapes: Shapes = {"gate.weight": (config.n_routed_experts, hidden)}
    if layer < config.num_hash_layers:
        shapes["gate.tid2eid"] = (config.vocab_size, config.num_experts_per_tok)
    elif config.topk_method == "noaux_tc":
        shapes["gate.e_score_correction_bias"] = (config.n_routed_experts,)
    if config.n_shared_experts:
        shapes |= with_prefix("shared_experts", _mlp_tensors(hidden, config.shared_size))
    one_expert = _mlp_tensors(hidden, config.moe_intermediate_size)
    for expert in range(config.n_routed_experts):
        shapes |= with_prefix(f"experts.{expert}", one_expert)
    return shapes
