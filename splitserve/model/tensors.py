"""The tensors that a config calls for, by published name and shape."""

import math

from splitserve.model.config import ModelConfig

Shapes = dict[str, tuple[int, ...]]


def expected_tensors(config: ModelConfig) -> Shapes:
    vocabulary = (config.vocab_size, config.hidden_size)
    shapes: Shapes = {
        "model.embed_tokens.weight": vocabulary,
        "model.norm.weight": (config.hidden_size,),
    }
    if not config.tie_word_embeddings:
        shapes["lm_head.weight"] = vocabulary
    for layer in range(config.num_hidden_layers):
        shapes |= _under(f"model.layers.{layer}", _layer(config, layer))
    return shapes


def may_be_fp8(name: str) -> bool:
    """Embeddings, norms and gates are never quantised."""
    return "_proj" in name


def count_parameters(config: ModelConfig) -> int:
    return sum(map(math.prod, expected_tensors(config).values()))


def _under(prefix: str, shapes: Shapes) -> Shapes:
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def _layer(config: ModelConfig, layer: int) -> Shapes:
    hidden = config.hidden_size
    mlp = _experts(config) if config.has_experts(layer) else _mlp(hidden, config.intermediate_size)
    norms: Shapes = {
        "input_layernorm.weight": (hidden,),
        "post_attention_layernorm.weight": (hidden,),
    }
    return norms | _under("self_attn", _attention(config)) | _under("mlp", mlp)


def _attention(config: ModelConfig) -> Shapes:
    hidden, heads, latent = config.hidden_size, config.num_attention_heads, config.kv_lora_rank
    shapes: Shapes = {
        "kv_a_proj_with_mqa.weight": (latent + config.qk_rope_head_dim, hidden),
        "kv_a_layernorm.weight": (latent,),
        "kv_b_proj.weight": (heads * (config.qk_nope_head_dim + config.v_head_dim), latent),
        "o_proj.weight": (hidden, heads * config.v_head_dim),
    }
    if config.q_lora_rank is None:
        return shapes | {"q_proj.weight": (heads * config.qk_head_dim, hidden)}
    return shapes | {
        "q_a_proj.weight": (config.q_lora_rank, hidden),
        "q_a_layernorm.weight": (config.q_lora_rank,),
        "q_b_proj.weight": (heads * config.qk_head_dim, config.q_lora_rank),
    }


def _mlp(hidden: int, inner: int) -> Shapes:
    return {
        "gate_proj.weight": (inner, hidden),
        "up_proj.weight": (inner, hidden),
        "down_proj.weight": (hidden, inner),
    }


def _experts(config: ModelConfig) -> Shapes:
    hidden, inner = config.hidden_size, config.moe_intermediate_size
    shapes: Shapes = {"gate.weight": (config.n_routed_experts, hidden)}
    if config.topk_method == "noaux_tc":
        shapes["gate.e_score_correction_bias"] = (config.n_routed_experts,)
    if config.n_shared_experts:
        shapes |= _under("shared_experts", _mlp(hidden, config.shared_size))
    for expert in range(config.n_routed_experts):
        shapes |= _under(f"experts.{expert}", _mlp(hidden, inner))
    return shapes
