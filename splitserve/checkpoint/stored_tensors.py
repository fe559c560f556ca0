"""Gives the tensors in a checkpoint's files the model's names, and accounts for any left over."""

import re
from collections.abc import Collection, Iterator
from dataclasses import replace

from splitserve.checkpoint.remarks import first_and_count
from splitserve.checkpoint.safetensors_header import StoredTensor, Tensors
from splitserve.errors import UserError
from splitserve.models.config import ModelConfig
from splitserve.models.tensors import is_in_mtp_layer

# A model that was saved without its head has no prefix, and transformers reads that too.
_BASE_MODEL_RENAME = (r"^(?=(embed_tokens|layers|norm)\.)", "model.")
# compressed-tensors gives the values of a packed matrix a name of their own.
_PACKED_EXPERT_RENAME = (r"(\.experts\.\d+\.\w+\.weight)_packed$", r"\1")
# transformers can save all of a layer's experts in one tensor of [experts, rows, columns].
_FUSED_EXPERTS = re.compile(r"(?P<prefix>.*\.experts)\.(?P<projections>gate_up|down)_proj")
# These change no result: RoPE's tables and a packed matrix's shape follow from the config, and
# V4's MTP layer only drafts.
_NEEDLESS = re.compile(
    r"\.rotary_emb\.(inv_freq|cos_cached|sin_cached)$|\.weight_shape$|^model\.mtp\."
)
# These are calibrations for rounding activations or a cache. The weights are whole without them.
_ACTIVATION_SCALE = re.compile(r"\.(input|output|activation|k|v|kv)_scale$")


def with_model_names(stored: Tensors, config: ModelConfig) -> Tensors:
    renamed: Tensors = {}
    for name, tensor in _renamed(stored, config):
        if name in renamed:
            raise UserError(
                f"{tensor.file} holds {name}, which the checkpoint also has under another name. "
                "Save the model again, into an empty folder."
            )
        renamed[name] = tensor
    return renamed


def _renamed(stored: Tensors, config: ModelConfig) -> Iterator[tuple[str, StoredTensor]]:
    listed = (*config.RENAMES, _BASE_MODEL_RENAME, _PACKED_EXPERT_RENAME)
    renames = [(re.compile(old), new) for old, new in listed]
    for name, tensor in stored.items():
        for pattern, replacement in renames:
            name = pattern.sub(replacement, name)
        fused = _FUSED_EXPERTS.fullmatch(name)
        if fused and len(tensor.shape) == 3 and tensor.size:
            yield from _split_experts(fused["prefix"], fused["projections"].split("_"), tensor)
        else:
            yield name, tensor


def _split_experts(
    prefix: str, projections: list[str], fused: StoredTensor
) -> Iterator[tuple[str, StoredTensor]]:
    """A fused tensor has each expert's projections one after another."""
    experts, rows, columns = fused.shape
    shape = (rows // len(projections), columns)
    size = fused.size // (experts * len(projections))
    start = fused.start
    for expert in range(experts):
        for projection in projections:
            name = f"{prefix}.{expert}.{projection}_proj.weight"
            yield name, replace(fused, shape=shape, start=start, size=size)
            start += size


def has_mtp_layer(config: ModelConfig, stored: Tensors) -> bool:
    return f"model.layers.{config.num_hidden_layers}.eh_proj.weight" in stored


def check_unused(config: ModelConfig, stored: Tensors, used: Collection[str]) -> list[str]:
    """Refuses a tensor that would alter a weight in use, and remarks on any other unused one."""
    only_drafts = has_mtp_layer(config, stored)
    unused = [
        name
        for name in stored
        if name not in used
        and not _NEEDLESS.search(name)
        and not (only_drafts and is_in_mtp_layer(config, name))
    ]
    for name in unused:
        weight = _weight_beside(name, used)
        if weight and not _ACTIVATION_SCALE.search(name):
            raise UserError(
                f"{stored[name].file} holds {name}, which splitserve would not apply to {weight} "
                "under this config.json. Merge any adapter or scale into the weights, or use the "
                "config that came with them."
            )
    if not unused:
        return []
    return [f"Ignoring tensors that config.json does not call for: {first_and_count(unused)}."]


def _weight_beside(name: str, used: Collection[str]) -> str | None:
    """The weight of the module that a bias, a scale or an adapter's tensor belongs to."""
    module = name
    while "." in module:
        module = module.rpartition(".")[0]
        if f"{module}.weight" in used:
            return f"{module}.weight"
    return None
