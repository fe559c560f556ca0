"""Each family's tiny checkpoint as it is published, and a copy that transformers can judge."""

import base64
import json
import re

import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.modeling_layers import MtpLayer

from tests.support.checkpoints import (
    FP8_SETTINGS,
    KINDS,
    TEMPLATE,
    edit_config,
    make_checkpoint,
    make_fp8_checkpoints,
    reference_model,
)

FAMILIES = ["kimi-k2", "v3.2", "v4", "llama", "qwen2", "granite"]
MTP = "model.layers.3"


def published(family, folder):
    if family == "v4":
        return _v4(folder)
    if family not in ("kimi-k2", "v3.2"):
        return [make_checkpoint(folder / "model", family)] * 2
    model, judge = make_fp8_checkpoints(folder, "v3" if family == "kimi-k2" else family)
    edit_config(model, rope_parameters=None, rope_scaling=KINDS["v3"]["rope_parameters"])
    if family == "kimi-k2":
        edit_config(model, model_type="kimi_k2", auto_map={"AutoModel": "missing.Model"})
        tokens = [bytes([byte]) for byte in range(256)] + [b"a%c" % byte for byte in range(140)]
        lines = (f"{base64.b64encode(token).decode()} {i}\n" for i, token in enumerate(tokens))
        (model / "tiktoken.model").write_text("".join(lines))
        added = {396: {"content": "[BOS]", "special": True}}
        settings = {"chat_template": TEMPLATE, "added_tokens_decoder": added}
        (model / "tokenizer_config.json").write_text(json.dumps(settings))
        (model / "tokenizer.json").unlink()
    return model, judge


def _v4(folder):
    """FP4 experts and FP8 projections, with scales that are exponents, under DeepSeek's names."""
    sizes = {"hidden_size": 160, "moe_intermediate_size": 64, "initializer_range": 0.1}
    model, judge = (make_checkpoint(folder / name, "v4", **sizes) for name in ("model", "judge"))
    plain = {name: t.float() for name, t in load_file(judge / "model.safetensors").items()}
    stored = {}
    for name, tensor in plain.items():
        own = name.removeprefix("model.").replace("embed_tokens", "embed")
        own = own.replace("hc_head.hc_", "hc_head_").replace("attn.norm", "attn.kv_norm")
        scale = own.replace(".weight", ".scale")
        if ".experts." in name:
            rows, columns = tensor.shape
            stored[own] = torch.randint(-128, 128, (rows, columns // 2), dtype=torch.int8)
            stored[scale] = (2.0 ** torch.randint(-6, -3, (rows, columns // 32))).to(
                torch.float8_e8m0fnu
            )
            plain[name] = Fp8Dequantize(None)._dequantize_one(
                stored[own], stored[scale], torch.float32
            )
        elif re.search(r"(attn\.w\w+|indexer\.wq_b|\.w\d)\.weight", name):
            powers = 2.0 ** torch.randint(-9, -6, [-(-size // 128) for size in tensor.shape])
            spread = torch.kron(powers, torch.ones(128, 128))[: len(tensor), : tensor.shape[1]]
            stored[own] = (tensor / spread).to(torch.float8_e4m3fn)
            stored[scale], plain[name] = (
                powers.to(torch.float8_e8m0fnu),
                stored[own].float() * spread,
            )
        else:
            stored[own] = tensor.long() if "tid2eid" in name else tensor.bfloat16()
    plain = {name: t.long() if "tid2eid" in name else t for name, t in plain.items()}
    save_file(stored, model / "model.safetensors", {"format": "pt"})
    save_file(plain, judge / "model.safetensors", {"format": "pt"})
    written = ["layer_types", "mlp_layer_types", "compress_rates", "partial_rotary_factor"]
    edit_config(
        model,
        **dict.fromkeys([*written, "rope_parameters"]),
        expert_dtype="fp4",
        quantization_config=FP8_SETTINGS | {"scale_fmt": "ue8m0"},
        num_hash_layers=2,
        compress_ratios=[0, 4, 128, 4, 0],
        rope_scaling=KINDS["v4"]["rope_parameters"],
    )
    return model, judge


def with_mtp(folder, drafts="random", kind="v3"):
    """Three layers and an MTP layer, whose drafts are random, mostly "right" or always "wrong".

    For the last two, the layers are so faint that a token alone all but decides its successor. The
    MTP layer then passes that token on, and its norm keeps or reverses the order of the logits.
    """
    donor, model = (make_checkpoint(folder / name, kind) for name in ("donor", "model"))
    tensors = {name: t.clone() for name, t in load_file(model / "model.safetensors").items()}
    hidden = len(norm := tensors["model.norm.weight"])
    own = {name: torch.rand(hidden) + 0.5 for name in ("enorm", "hnorm", "shared_head.norm")}
    own["eh_proj"] = torch.randn(hidden, 2 * hidden) * 0.1
    if drafts != "random":
        for name, tensor in tensors.items():
            tensor *= 0.003 if re.search("(o|down)_proj", name) else 1
        own["enorm"], own["eh_proj"] = torch.ones(hidden), torch.eye(hidden, 2 * hidden)
        own["shared_head.norm"] = norm * (1 if drafts == "right" else -1)
    tensors |= {f"{MTP}.{name}.weight": tensor.bfloat16() for name, tensor in own.items()}
    save_file(tensors, model / "model.safetensors", {"format": "pt"})
    layers = dict.fromkeys(["layer_types", "mlp_layer_types"])
    edit_config(model, num_hidden_layers=3, num_nextn_predict_layers=1, **layers)
    return model, donor


def reference_drafts(model, donor, tokens, count):
    """transformers' MTP layer, on its own model's states, with no cache."""
    main, other = reference_model(model), reference_model(donor)
    layer = MtpLayer(other.config, type(other.model.layers[3]), type(main.model.norm), 3)
    layer.mtp_block, tensors = other.model.layers[3], load_file(model / "model.safetensors")
    for name in ("enorm", "hnorm", "eh_proj", "post_norm"):
        stored = name.replace("post_norm", "shared_head.norm")
        getattr(layer, name).weight.data = tensors[f"{MTP}.{stored}.weight"].float()
    ids = torch.tensor([tokens])
    with torch.inference_mode():
        states = main.model(ids[:, :-1]).last_hidden_state
        for _ in range(count):
            positions = torch.arange(1, ids.shape[1])[None]
            cos_sin = main.model.rotary_emb(states, positions)
            last = layer(
                main.model.embed_tokens(ids[:, 1:]), states, cos_sin, None, positions, None
            )[:, -1:]
            ids, states = (
                torch.cat([ids, main.lm_head(last).argmax(-1)], 1),
                torch.cat([states, last], 1),
            )
    return ids[0, len(tokens) :].tolist()
