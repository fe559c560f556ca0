"""Checkpoints in INT4 as Kimi publishes them, and the weights that `--quantization` stands for.

As in `checkpoints`, the functions import torch for themselves.
"""

import json
import re
import shutil

from tests.support.checkpoints import edit_config, make_checkpoint, read_tensors, write_tensors

_GROUP = 32
# With these sizes, the shards of two or four ranks begin at whole groups.
ALIGNED_SIZES = {
    "hidden_size": 96,
    "intermediate_size": 128,
    "moe_intermediate_size": 128,
    "v_head_dim": 32,
    "kv_lora_rank": 64,
    "initializer_range": 0.1,
}


def int4_settings(**changes):
    weights = {
        "group_size": _GROUP,
        "num_bits": 4,
        "strategy": "group",
        "symmetric": True,
        "type": "int",
    }
    return {
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights | changes}},
        "format": "pack-quantized",
        "ignore": ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*"],
        "quant_method": "compressed-tensors",
    }


def published_kimi_k2_5(folder):
    """Returns a folder whose experts compressed-tensors packed, and their values in float32."""
    import torch
    from compressed_tensors.compressors import pack_to_int32

    model = make_checkpoint(folder / "model", "v3", **ALIGNED_SIZES)
    judge = shutil.copytree(model, folder / "judge")
    stored = {}
    expanded = {}
    for name, tensor in read_tensors(model).items():
        if ".experts." not in name:
            stored[name] = tensor
            expanded[name] = tensor.float()
            continue
        codes = torch.randint(-8, 8, tensor.shape, dtype=torch.int8)
        scales = (0.01 + 0.02 * torch.rand(len(codes), codes.shape[1] // _GROUP)).bfloat16()
        stored[f"{name}_packed"] = pack_to_int32(codes, num_bits=4)
        stored[f"{name}_scale"] = scales
        stored[f"{name}_shape"] = torch.tensor(tensor.shape, dtype=torch.int32)
        expanded[name] = codes * scales.float().repeat_interleave(_GROUP, 1)
    write_tensors(model, {f"language_model.{name}": tensor for name, tensor in stored.items()})
    write_tensors(judge, expanded)

    edit_config(model, model_type="kimi_k2", quantization_config=int4_settings())
    text = json.loads((model / "config.json").read_text())
    outer = {"model_type": "kimi_k25", "tie_word_embeddings": False, "text_config": text}
    (model / "config.json").write_text(json.dumps(outer | {"eos_token_id": text["eos_token_id"]}))
    return model, judge


def rounded_copy(folder, quantisation):
    """A float32 copy of a checkpoint, with each matrix rounded as docs/quantisation.md says."""
    import torch

    from splitserve.kernels.formats.integer import INT4_FORMAT, INT8_FORMAT
    from splitserve.kernels.formats.integer_matrix import quantise

    def rounded(matrix, int_format, square=False):
        rows = matrix.flatten(0, -2)
        result = quantise(rows, int_format, torch.device("cpu"), square)
        return result.to(torch.float32).reshape(matrix.shape).contiguous()

    copy = shutil.copytree(folder, folder.with_name(f"{folder.name}-{quantisation}"))
    config = json.loads((copy / "config.json").read_text())
    head = "embed_tokens" if config["tie_word_embeddings"] else "lm_head"
    tensors = {name: tensor.float() for name, tensor in read_tensors(copy).items()}
    for name, tensor in tensors.items():
        if "kv_b_proj" in name:
            widths = [config["qk_nope_head_dim"], config["v_head_dim"]]
            parts = tensor.split(widths * config["num_attention_heads"])
            tensors[name] = torch.cat([rounded(part, INT8_FORMAT, square=True) for part in parts])
        elif tensor.dim() > 1 and not re.search(r"\.gate\.|\.router\.", name):
            is_narrow = quantisation == "int4" and head not in name
            tensors[name] = rounded(tensor, INT4_FORMAT if is_narrow else INT8_FORMAT)
    write_tensors(copy, tensors)
    return copy
