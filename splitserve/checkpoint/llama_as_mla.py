"""Rewrites a grouped-query Llama as a DeepSeek-V3 checkpoint that computes the same function.

The value heads, side by side, become the latent, and the key heads, interleaved, become the shared
RoPE key. Every factor is a power of two, so bf16 weights carry over exactly.
"""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from splitserve.checkpoint.folder import SINGLE_FILE, read_header
from splitserve.models.deepseek_v3.config import LATENT_NORM_EPS
from splitserve.text.files import TEXT_FILES
from splitserve.text.jsonfile import read_json_object

# A latent this small leaves only eps under the norm's root, which makes the norm a fixed scale.
_SHRINK = 2.0**-30
# Heads four times as wide halve the softmax scale, and doubled queries undo that.
_WIDENING = 4
_KEPT_FIELDS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "max_position_embeddings",
    "rms_norm_eps",
    "tie_word_embeddings",
    "hidden_act",
    "bos_token_id",
    "eos_token_id",
)


def rewrite(source: Path, target: Path, extra_config: dict[str, Any]) -> None:
    llama = read_json_object(source / "config.json")
    heads, groups = llama["num_attention_heads"], llama["num_key_value_heads"]
    width = llama["hidden_size"] // heads
    read_header(source / SINGLE_FILE)  # names the file if it is damaged
    tensors = load_file(source / SINGLE_FILE)
    for layer in range(llama["num_hidden_layers"]):
        prefix = f"model.layers.{layer}.self_attn"
        q, k, v = (tensors.pop(f"{prefix}.{name}_proj.weight") for name in "qkv")
        for name, tensor in _attention(q, k, v, heads, groups, width).items():
            tensors[f"{prefix}.{name}.weight"] = tensor
    try:
        save_file(tensors, target / SINGLE_FILE, {"format": "pt"})
    except SafetensorError as error:
        raise OSError(str(error)) from None
    config = _config(llama, groups, width) | extra_config
    (target / "config.json").write_text(json.dumps(config, indent=2))
    for name in TEXT_FILES:
        if (source / name).exists():
            shutil.copyfile(source / name, target / name)


def _attention(
    q: Tensor, k: Tensor, v: Tensor, heads: int, groups: int, width: int
) -> dict[str, Tensor]:
    hidden, nope = q.shape[1], (_WIDENING - groups) * width
    # Llama turns row i with row i + width / 2. Here the order is [frequency, group, the pair].
    keys = k.view(groups, 2, width // 2, hidden).permute(2, 0, 1, 3)
    queries = q.new_zeros(heads, _WIDENING * width, hidden)
    kv_up = q.new_zeros(heads, nope + width, groups * width)
    for head, rows in enumerate(q.view(heads, 2, width // 2, hidden)):
        group = head // (heads // groups)
        slots = queries[head, nope:].view(width // 2, groups, 2, hidden)
        slots[:, group] = rows.transpose(0, 1) * _WIDENING**0.5
        kv_up[head, nope:, group * width : (group + 1) * width] = torch.eye(width)
    return {
        "q_proj": queries.flatten(0, 1),
        "kv_a_proj_with_mqa": torch.cat([v * _SHRINK, keys.reshape(-1, hidden)]),
        "kv_a_layernorm": torch.full([groups * width], LATENT_NORM_EPS**0.5 / _SHRINK),
        "kv_b_proj": kv_up.flatten(0, 1),
    }


def _config(llama: dict[str, Any], groups: int, width: int) -> dict[str, Any]:
    theta, rope_width = llama["rope_theta"], groups * width
    # These factors make each of Llama's frequencies appear once for every key head.
    factors = [theta ** (-2 * (pair % groups) / rope_width) for pair in range(rope_width // 2)]
    return {name: llama[name] for name in _KEPT_FIELDS} | {
        "architectures": ["DeepseekV3ForCausalLM"],
        "model_type": "deepseek_v3",
        "dtype": "bfloat16",
        "num_key_value_heads": llama["num_attention_heads"],
        "first_k_dense_replace": llama["num_hidden_layers"],
        "q_lora_rank": None,
        "kv_lora_rank": groups * width,
        "qk_nope_head_dim": (_WIDENING - groups) * width,
        "qk_rope_head_dim": rope_width,
        "v_head_dim": width,
        "rope_parameters": {
            "rope_type": "longrope",
            "rope_theta": theta,
            "factor": 1.0,
            "attention_factor": 1.0,
            "original_max_position_embeddings": llama["max_position_embeddings"],
            "short_factor": factors,
            "long_factor": factors,
        },
    }
