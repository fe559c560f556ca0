"""A checkpoint folder, checked against its config from the files' headers alone."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from splitserve.checkpoint.fingerprint import fingerprint
from splitserve.checkpoint.safetensors_header import DAMAGE_REMEDY, StoredTensor, read_header
from splitserve.errors import UserError
from splitserve.kernels.formats.base import Shape, StoredForm, WeightFormat
from splitserve.kernels.formats.registry import QUANTISED_FORMATS, config_fields
from splitserve.models.config import ModelConfig
from splitserve.models.registry import read_config
from splitserve.models.tensors import (
    EMBEDDING,
    UNQUANTISED,
    expected_tensors,
    is_hash_routing_table,
    is_routed_expert,
    may_be_quantised,
)
from splitserve.text.jsonfile import read_json_object

INDEX_FILE = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"

# transformers can save all of a layer's experts in one tensor of [experts, rows, columns].
_FUSED_EXPERTS = re.compile(r"(?P<prefix>.*\.experts)\.(?P<projections>gate_up|down)_proj")
_INTEGER_TYPES = ("I32", "I64")


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    config: ModelConfig
    # These are only the tensors that the model reads, under the model's names for them.
    tensors: dict[str, StoredTensor]
    # This has the format of each quantised matrix.
    formats: dict[str, WeightFormat]

    @property
    def size(self) -> int:
        return sum(tensor.size for tensor in self.tensors.values())

    @cached_property
    def fingerprint(self) -> str:
        """Names the weights and the config's fields that change the result. It reads the files."""
        return fingerprint(self.config, self.tensors)


def open_checkpoint(folder: Path, config: ModelConfig | None = None) -> Checkpoint:
    """Checks that the files hold every tensor that the config calls for, in a supported form."""
    config = config or read_config(folder / "config.json")
    stored = dict(_stored_tensors(folder, config))
    expected: dict[str, StoredForm] = {}
    formats = {}
    for name, shape in expected_tensors(config).items():
        weight_format = _quantised_format(name, shape, stored.get(name))
        if weight_format:
            formats[name] = weight_format
            expected |= weight_format.stored_forms(name, shape)
        elif is_hash_routing_table(name):
            expected[name] = StoredForm(shape, _INTEGER_TYPES)
        else:
            expected |= UNQUANTISED.stored_forms(name, shape)

    _check_none_is_missing(folder, expected, stored)
    for name, form in expected.items():
        _check_form(name, stored[name], form)
    return Checkpoint(
        folder=folder,
        config=_corrected_config(config, stored, formats),
        tensors={name: stored[name] for name in expected},
        formats=formats,
    )


def weight_files(folder: Path) -> list[Path]:
    index = folder / INDEX_FILE
    if not index.exists():
        return [folder / SINGLE_FILE]
    weight_map = read_json_object(index).get("weight_map")
    if not isinstance(weight_map, dict):
        raise UserError(f"{index} is damaged: it has no weight_map. {DAMAGE_REMEDY}")
    names = {str(name) for name in weight_map.values()}
    return [folder / name for name in sorted(names)]


def _stored_tensors(folder: Path, config: ModelConfig) -> Iterator[tuple[str, StoredTensor]]:
    """All the tensors in the files, under the model's names for them."""
    renames = [(re.compile(pattern), replacement) for pattern, replacement in config.RENAMES]
    for path in weight_files(folder):
        for name, tensor in read_header(path).items():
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
            yield name, StoredTensor(fused.file, fused.dtype, shape, start=start, size=size)
            start += size


def _quantised_format(name: str, shape: Shape, tensor: StoredTensor | None) -> WeightFormat | None:
    """The quantised format that a tensor is stored in, among those that are allowed for it."""
    if tensor is None or not may_be_quantised(name):
        return None
    for weight_format in QUANTISED_FORMATS.values():
        is_allowed = is_routed_expert(name) or not weight_format.is_for_experts_only
        if is_allowed and weight_format.recognises(tensor.dtype, shape):
            return weight_format
    return None


def _check_none_is_missing(
    folder: Path, expected: dict[str, StoredForm], stored: dict[str, StoredTensor]
) -> None:
    missing = [name for name in expected if name not in stored]
    if missing:
        more = f" and {len(missing) - 1} more tensors" if len(missing) > 1 else ""
        raise UserError(f"{folder} is incomplete: it lacks {missing[0]}{more}. {DAMAGE_REMEDY}")


def _check_form(name: str, tensor: StoredTensor, form: StoredForm) -> None:
    if tensor.shape != form.shape:
        raise UserError(
            f"{tensor.file} holds {name} with shape {list(tensor.shape)}, but config.json "
            f"calls for {list(form.shape)}. Use the config that came with these weights."
        )
    if tensor.dtype not in form.dtypes:
        raise UserError(
            f"{tensor.file} holds {name} as {tensor.dtype}; the supported types are "
            f"{', '.join(form.dtypes)} and, for projections, F8_E4M3."
        )


def _corrected_config(
    config: ModelConfig, stored: dict[str, StoredTensor], formats: dict[str, WeightFormat]
) -> ModelConfig:
    """The files know their own types and layers better than config.json does."""
    has_mtp_layer = f"model.layers.{config.num_hidden_layers}.eh_proj.weight" in stored
    return replace(
        config,
        dtype="bfloat16" if stored[EMBEDDING].dtype == "BF16" else "float32",
        num_nextn_predict_layers=config.num_nextn_predict_layers if has_mtp_layer else 0,
        **config_fields(formats.values()),
    )
