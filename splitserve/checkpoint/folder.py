"""A checkpoint folder, checked against its config from the files' headers.

A folder gives the weights that transformers would load from it, or else it is refused. Whatever is
stored in it and has no effect gets a remark.
"""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from splitserve.checkpoint.adapters import check_no_adapter
from splitserve.checkpoint.fingerprint import fingerprint, have_same_values
from splitserve.checkpoint.remarks import config_remarks, first_and_count
from splitserve.checkpoint.safetensors_header import (
    DAMAGE_REMEDY,
    StoredTensor,
    Tensors,
    read_header,
)
from splitserve.checkpoint.stored_tensors import check_unused, has_mtp_layer, with_model_names
from splitserve.checkpoint.weight_files import WeightFiles, find_weight_files, list_folder
from splitserve.errors import UserError
from splitserve.kernels.formats.base import Shape, StoredForm, WeightFormat
from splitserve.kernels.formats.registry import QUANTISED_FORMATS, config_fields
from splitserve.models.config import ModelConfig
from splitserve.models.registry import read_config
from splitserve.models.tensors import (
    EMBEDDING,
    LM_HEAD,
    UNQUANTISED,
    expected_tensors,
    is_hash_routing_table,
    is_routed_expert,
    may_be_quantised,
)

log = logging.getLogger(__name__)

_INTEGER_TYPES = ("I32", "I64")


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    config: ModelConfig
    # These are only the tensors that the model reads, under the model's names for them.
    tensors: Tensors
    # This has the format of each quantised matrix.
    formats: dict[str, WeightFormat]
    # Each of these sentences names something in the folder that is ignored or overruled.
    remarks: tuple[str, ...] = ()

    @property
    def size(self) -> int:
        return sum(tensor.size for tensor in self.tensors.values())

    @cached_property
    def fingerprint(self) -> str:
        """Names the weights and the config's fields that change the result. It reads the files."""
        return fingerprint(self.config, self.tensors)

    def with_remarks(self, *remarks: str) -> "Checkpoint":
        return replace(self, remarks=(*self.remarks, *remarks))

    def log_remarks(self) -> None:
        for remark in self.remarks:
            log.warning("%s: %s", self.folder, remark)


def open_checkpoint(folder: Path, config: ModelConfig | None = None) -> Checkpoint:
    """Checks that the files hold every tensor that the config calls for, in a supported form."""
    if config is None:
        config = read_folder_config(folder)
        return open_checkpoint(folder, config).with_remarks(*config_remarks(folder, config))
    files = find_weight_files(folder, list_folder(folder))
    checkpoint = match_headers(config, files, {path: read_header(path) for path in files.paths})
    if config.tie_word_embeddings and LM_HEAD in checkpoint.tensors:
        return _tied_if_equal(checkpoint)
    return checkpoint


def read_folder_config(folder: Path) -> ModelConfig:
    # An adapter's own folder has no config.json, and that is not the cause to report.
    check_no_adapter(folder, list_folder(folder))
    return read_config(folder / "config.json")


def match_headers(
    config: ModelConfig, files: WeightFiles, headers: Mapping[Path, Tensors]
) -> Checkpoint:
    """Makes every check that needs no tensor's values, so the files need not be on disk yet."""
    merged, index_remarks = files.merge(headers)
    stored = with_model_names(merged, config)
    if config.tie_word_embeddings and LM_HEAD in stored:
        if EMBEDDING in stored:
            config = replace(config, tie_word_embeddings=False)
        else:
            # Some tools keep the head's name for a tied pair, and drop the embedding's.
            stored[EMBEDDING] = stored.pop(LM_HEAD)

    expected, formats = _expected_forms(config, stored)
    _check_none_is_missing(files.folder, expected, stored)
    for name, form in expected.items():
        _check_form(name, stored[name], form)
    unused_remarks = check_unused(config, stored, expected)
    tensors = {name: stored[name] for name in expected}
    return Checkpoint(
        folder=files.folder,
        config=_corrected_config(config, stored, formats),
        tensors=tensors,
        formats=formats,
        remarks=(*files.remarks, *index_remarks, *unused_remarks, *_rounding_remarks(tensors)),
    )


def _tied_if_equal(checkpoint: Checkpoint) -> Checkpoint:
    """Decides between a config that ties the head to the embedding, and files that hold both."""
    tensors = dict(checkpoint.tensors)
    if have_same_values(tensors.pop(LM_HEAD), tensors[EMBEDDING]):
        config = replace(checkpoint.config, tie_word_embeddings=True)
        return replace(checkpoint, config=config, tensors=tensors)
    return checkpoint.with_remarks(
        f"Ignoring tie_word_embeddings and using the stored {LM_HEAD}, which differs from the "
        "embedding, as transformers does."
    )


def _expected_forms(
    config: ModelConfig, stored: Tensors
) -> tuple[dict[str, StoredForm], dict[str, WeightFormat]]:
    """The tensors that the files must hold, and the format of each quantised matrix."""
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
    return expected, formats


def _quantised_format(name: str, shape: Shape, tensor: StoredTensor | None) -> WeightFormat | None:
    """The quantised format that a tensor is stored in, among those that are allowed for it."""
    if tensor is None or not may_be_quantised(name):
        return None
    for weight_format in QUANTISED_FORMATS.values():
        is_allowed = is_routed_expert(name) or not weight_format.is_for_experts_only
        if is_allowed and weight_format.recognises(tensor.dtype, shape):
            return weight_format
    return None


def _check_none_is_missing(folder: Path, expected: dict[str, StoredForm], stored: Tensors) -> None:
    missing = [name for name in expected if name not in stored]
    if missing:
        remedy = _remedy_for_missing(missing, [name for name in stored if name not in expected])
        raise UserError(f"{folder} is incomplete: it lacks {first_and_count(missing)}. {remedy}")


def _remedy_for_missing(missing: list[str], unexpected: list[str]) -> str:
    if missing == [LM_HEAD] and not unexpected:
        return "If the embedding is also the head, set tie_word_embeddings to true in config.json."
    if missing == [LM_HEAD]:
        return f"It has {unexpected[0]} instead, and only models that generate text are served."
    module = missing[0].rpartition(".")[0]
    similar = next((name for name in unexpected if f"{module}." in name), None)
    if similar:
        return (
            f"It has {similar} instead. Save the plain model: unwrapped, with any adapter merged, "
            "and either unquantised or in block FP8."
        )
    return f"Check that config.json belongs to these weights. {DAMAGE_REMEDY}"


def _check_form(name: str, tensor: StoredTensor, form: StoredForm) -> None:
    if tensor.shape != form.shape:
        raise UserError(
            f"{tensor.file} holds {name} with shape {list(tensor.shape)}, but config.json "
            f"calls for {list(form.shape)}. Use the config that came with these weights."
        )
    if tensor.dtype not in form.dtypes:
        raise UserError(
            f"{tensor.file} holds {name} as {tensor.dtype}. Save the model in one of the supported "
            f"types, which are {', '.join(form.dtypes)} and, for projections, F8_E4M3."
        )


def _rounding_remarks(tensors: Tensors) -> list[str]:
    """A fine-tune may leave the matrices that it trained in a wider type than the rest."""
    finer = [
        name
        for name, tensor in tensors.items()
        if tensor.dtype in ("F16", "F32") and (may_be_quantised(name) or name == LM_HEAD)
    ]
    if not finer or tensors[EMBEDDING].dtype != "BF16":
        return []
    return [f"Reading {first_and_count(finer)} as bfloat16, which is the embedding's type."]


def _corrected_config(
    config: ModelConfig, stored: Tensors, formats: dict[str, WeightFormat]
) -> ModelConfig:
    """The files know their own types and layers better than config.json does."""
    mtp_layers = config.num_nextn_predict_layers if has_mtp_layer(config, stored) else 0
    return replace(
        config,
        dtype="bfloat16" if stored[EMBEDDING].dtype == "BF16" else "float32",
        num_nextn_predict_layers=mtp_layers,
        **config_fields(formats.values()),
    )
