"""Each family's tiny checkpoint as it is published, and a copy that transformers can judge.

As in `checkpoints`, the functions import torch and transformers for themselves.
"""

import base64
import json
import re

from tests.support.checkpoints import (
    FP8_SETTINGS,
    KINDS,
    TEMPLATE,
    edit_config,
    fp8_scale_shape,
    make_checkpoint,
    make_fp8_checkpoints,
    quantise_to_fp8,
    read_tensors,
    reference_model,
    write_tensors,
)
from tests.support.quantised import published_kimi_k2_5

FAMILIES = [
    "kimi-k2",
    "v3.2",
    "v4",
    "llama",
    "qwen2",
    "granite",
    "qwen3",
    "qwen3-moe",
    "glm-5",
    "kimi-k2.5",
]

_MTP_LAYER = 3
MTP = f"model.layers.{_MTP_LAYER}"

_FP4_BLOCK = 32
_V4_SIZES = {"hidden_size": 160, "moe_intermediate_size": 64, "initializer_range": 0.1}
_V4_FP8_MATRIX = re.compile(r"(attn\.w\w+|indexer\.wq_b|\.w\d)\.weight")


def published(family, folder):
    """Returns the folder to serve, and the folder with the same weights for transformers."""
    if family == "v4":
        return _published_v4(folder)
    if family == "kimi-k2.5":
        return published_kimi_k2_5(folder)
    if family == "v3.2":
        return _published_fp8(folder, "v3.2")
    if family == "kimi-k2":
        model, judge = _published_fp8(folder, "v3")
        edit_config(model, model_type="kimi_k2", auto_map={"AutoModel": "missing.Model"})
        _replace_tokenizer_with_tiktoken(model)
        return model, judge
    model = make_checkpoint(folder / "model", family)
    return model, model


def _published_fp8(folder, kind):
    model, judge = make_fp8_checkpoints(folder, kind)
    edit_config(model, rope_parameters=None, rope_scaling=KINDS["v3"]["rope_parameters"])
    return model, judge


def _replace_tokenizer_with_tiktoken(folder):
    single_bytes = [bytes([byte]) for byte in range(256)]
    pairs = [b"a%c" % byte for byte in range(140)]
    tokens = single_bytes + pairs
    lines = [f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(tokens)]
    (folder / "tiktoken.model").write_text("".join(lines))
    added = {len(tokens): {"content": "[BOS]", "special": True}}
    settings = {"chat_template": TEMPLATE, "added_tokens_decoder": added}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "tokenizer.json").unlink()


def _published_v4(folder):
    """V4 has FP4 experts and FP8 projections, whose scales are exponents, and DeepSeek's names."""
    model = make_checkpoint(folder / "model", "v4", **_V4_SIZES)
    judge = make_checkpoint(folder / "judge", "v4", **_V4_SIZES)
    stored = {}
    expanded = {}
    for name, tensor in read_tensors(judge).items():
        stored_name = _deepseeks_name(name)
        scale_name = stored_name.replace(".weight", ".scale")
        if ".experts." in name:
            stored[stored_name], stored[scale_name], expanded[name] = _random_fp4(tensor.shape)
        elif _V4_FP8_MATRIX.search(name):
            stored[stored_name], stored[scale_name], expanded[name] = _to_fp8(tensor.float())
        elif "tid2eid" in name:
            stored[stored_name] = tensor.long()
            expanded[name] = tensor.long()
        else:
            stored[stored_name] = tensor.bfloat16()
            expanded[name] = tensor.float()
    write_tensors(model, stored)
    write_tensors(judge, expanded)
    edit_config(
        model,
        # Only transformers writes these five fields.
        layer_types=None,
        mlp_layer_types=None,
        compress_rates=None,
        partial_rotary_factor=None,
        rope_parameters=None,
        expert_dtype="fp4",
        quantization_config=FP8_SETTINGS | {"scale_fmt": "ue8m0"},
        num_hash_layers=2,
        compress_ratios=[0, 4, 128, 4, 0],
        rope_scaling=KINDS["v4"]["rope_parameters"],
    )
    return model, judge


def _deepseeks_name(name):
    name = name.removeprefix("model.").replace("embed_tokens", "embed")
    return name.replace("hc_head.hc_", "hc_head_").replace("attn.norm", "attn.kv_norm")


def _random_fp4(shape):
    """Returns the packed values, their scales, and what transformers expands them to."""
    import torch
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    rows, columns = shape
    values = torch.randint(-128, 128, (rows, columns // 2), dtype=torch.int8)
    powers = 2.0 ** torch.randint(-6, -3, (rows, columns // _FP4_BLOCK))
    scales = powers.to(torch.float8_e8m0fnu)
    return values, scales, Fp8Dequantize(None)._dequantize_one(values, scales, torch.float32)


def _to_fp8(matrix):
    """Returns the FP8 values, their scales, and the float32 matrix that they stand for."""
    import torch

    powers = 2.0 ** torch.randint(-9, -6, fp8_scale_shape(matrix))
    values, expanded = quantise_to_fp8(matrix, powers)
    return values, powers.to(torch.float8_e8m0fnu), expanded


def with_mtp(folder, drafts="random", kind="v3"):
    """Three layers and an MTP layer, whose drafts are random, mostly "right" or always "wrong".

    For the last two, the layers are so faint that a token alone all but decides its successor. The
    MTP layer then passes that token on, and its norm keeps or reverses the order of the logits.
    Also returns the donor, which has the same weights as an ordinary model of four layers.
    """
    import torch

    donor = make_checkpoint(folder / "donor", kind)
    model = make_checkpoint(folder / "model", kind)
    tensors = read_tensors(model)
    final_norm = tensors["model.norm.weight"]
    hidden = len(final_norm)
    mtp = {name: torch.rand(hidden) + 0.5 for name in ("enorm", "hnorm", "shared_head.norm")}
    mtp["eh_proj"] = torch.randn(hidden, 2 * hidden) * 0.1
    if drafts != "random":
        for name, tensor in tensors.items():
            if re.search("(o|down)_proj", name):
                tensor *= 0.003
        mtp["enorm"] = torch.ones(hidden)
        mtp["eh_proj"] = torch.eye(hidden, 2 * hidden)
        mtp["shared_head.norm"] = final_norm.clone() if drafts == "right" else -final_norm
    tensors |= {f"{MTP}.{name}.weight": tensor.bfloat16() for name, tensor in mtp.items()}
    write_tensors(model, tensors)
    edit_config(
        model,
        num_hidden_layers=_MTP_LAYER,
        num_nextn_predict_layers=1,
        layer_types=None,
        mlp_layer_types=None,
    )
    return model, donor


def reference_drafts(model, donor, tokens, count):
    """Drafts with transformers' MTP layer, on its own model's states and with no cache."""
    import torch

    main = reference_model(model)
    mtp_layer = _reference_mtp_layer(model, donor)
    ids = torch.tensor([tokens])
    with torch.inference_mode():
        states = main.model(ids[:, :-1]).last_hidden_state
        for _ in range(count):
            positions = torch.arange(1, ids.shape[1])[None]
            cos_sin = main.model.rotary_emb(states, positions)
            embedded = main.model.embed_tokens(ids[:, 1:])
            last_state = mtp_layer(embedded, states, cos_sin, None, positions, None)[:, -1:]
            ids = torch.cat([ids, main.lm_head(last_state).argmax(-1)], 1)
            states = torch.cat([states, last_state], 1)
    return ids[0, len(tokens) :].tolist()


def _reference_mtp_layer(model, donor):
    from transformers.modeling_layers import MtpLayer

    donor_model = reference_model(donor)
    block = donor_model.model.layers[_MTP_LAYER]
    layer = MtpLayer(donor_model.config, type(block), type(donor_model.model.norm), _MTP_LAYER)
    layer.mtp_block = block
    tensors = read_tensors(model)
    for name in ("enorm", "hnorm", "eh_proj", "post_norm"):
        stored_name = name.replace("post_norm", "shared_head.norm")
        getattr(layer, name).weight.data = tensors[f"{MTP}.{stored_name}.weight"].float()
    return layer
