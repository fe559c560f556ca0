"""Rewrites a grouped-query Llama as a DeepSeek-V3 checkpoint that computes the same function.

The value heads, side by side, become the latent, and the key heads, interleaved, become the shared
RoPE key. Every factor is a power of two, so bf16 weights carry over exactly.
"""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from splitserve.checkpoint.safetensors_header import read_header
from splitserve.checkpoint.weight_files import SINGLE_FILE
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


@dataclass(frozen=True)
class _Heads:
    """The shape of the Llama's attention, and of the MLA that stands in for it."""

    query_heads: int
    kv_heads: int
    head_dim: int

    @property
    def kv_width(self) -> int:
        """All the KV heads side by side, which is the width of the latent and of the RoPE key."""
        return self.kv_heads * self.head_dim

    @property
    def nope_dim(self) -> int:
        """The part of each widened head that RoPE leaves alone. It holds only zeros."""
        return _WIDENING * self.head_dim - self.kv_width


def rewrite(source: Path, target: Path, extra_config: dict[str, Any]) -> None:
    llama = read_json_object(source / "config.json")
    heads = _Heads(
        query_heads=llama["num_attention_heads"],
        kv_heads=llama["num_key_value_heads"],
        head_dim=llama["hidden_size"] // llama["num_attention_heads"],
    )
    # Unlike `load_file`, this gives an error that names the file if it is damaged.
    read_header(source / SINGLE_FILE)
    tensors = load_file(source / SINGLE_FILE)
    for layer in range(llama["num_hidden_layers"]):
        prefix = f"model.layers.{layer}.self_attn"
        q = tensors.pop(f"{prefix}.q_proj.weight")
        k = tensors.pop(f"{prefix}.k_proj.weight")
        v = tensors.pop(f"{prefix}.v_proj.weight")
        for name, tensor in _mla_tensors(q, k, v, heads).items():
            tensors[f"{prefix}.{name}.weight"] = tensor
    try:
        save_file(tensors, target / SINGLE_FILE, {"format": "pt"})
    except SafetensorError as error:
        raise OSError(str(error)) from None
    config = _mla_config(llama, heads) | extra_config
    (target / "config.json").write_text(json.dumps(config, indent=2))
    for name in TEXT_FILES:
        if (source / name).exists():
            (target / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(source / name, target / name)


def _mla_tensors(q: Tensor, k: Tensor, v: Tensor, heads: _Heads) -> dict[str, Tensor]:
    hidden = q.shape[1]
    head_dim = heads.head_dim
    frequencies = head_dim // 2
    # Llama pairs row i with row i + head_dim / 2. Here the order is [frequency, KV head, pair].
    keys = k.view(heads.kv_heads, 2, frequencies, hidden).permute(2, 0, 1, 3)
    queries = q.new_zeros(heads.query_heads, _WIDENING * head_dim, hidden)
    kv_up = q.new_zeros(heads.query_heads, heads.nope_dim + head_dim, heads.kv_width)
    for head, rows in enumerate(q.view(heads.query_heads, 2, frequencies, hidden)):
        # A query is zero except against its own KV head's key, and it picks that head's value.
        kv_head = head // (heads.query_heads // heads.kv_heads)
        rope_rows = queries[head, heads.nope_dim :].view(frequencies, heads.kv_heads, 2, hidden)
        rope_rows[:, kv_head] = rows.transpose(0, 1) * _WIDENING**0.5
        value_columns = slice(kv_head * head_dim, (kv_head + 1) * head_dim)
        kv_up[head, heads.nope_dim :, value_columns] = torch.eye(head_dim)
    return {
        "q_proj": queries.flatten(0, 1),
        "kv_a_proj_with_mqa": torch.cat([v * _SHRINK, keys.reshape(-1, hidden)]),
        "kv_a_layernorm": torch.full([heads.kv_width], LATENT_NORM_EPS**0.5 / _SHRINK),
        "kv_b_proj": kv_up.flatten(0, 1),
    }


def _mla_config(llama: dict[str, Any], heads: _Heads) -> dict[str, Any]:
    theta = llama["rope_theta"]
    rope_width = heads.kv_width
    # These factors make each of Llama's frequencies appear once for every key head.
    factors = [
        theta ** (-2 * (pair % heads.kv_heads) / rope_width) for pair in range(rope_width // 2)
    ]
    return {name: llama[name] for name in _KEPT_FIELDS} | {
        "architectures": ["DeepseekV3ForCausalLM"],
        "model_type": "deepseek_v3",
        "dtype": "bfloat16",
        "num_key_value_heads": llama["num_attention_heads"],
        "first_k_dense_replace": llama["num_hidden_layers"],
        "q_lora_rank": None,
        "kv_lora_rank": heads.kv_width,
        "qk_nope_head_dim": heads.nope_dim,
        "qk_rope_head_dim": rope_width,
        "v_head_dim": heads.head_dim,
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
