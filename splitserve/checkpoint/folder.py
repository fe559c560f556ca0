"""A checkpoint folder, checked against its config from the files' headers alone."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path

from safetensors import SafetensorError, safe_open

from splitserve.errors import UserError
from splitserve.kernels.formats.base import Shape, StoredForm, WeightFormat
from splitserve.kernels.formats.plain import PLAIN_FORMATS
from splitserve.kernels.formats.registry import QUANTISED_FORMATS, config_fields
from splitserve.models.config import ModelConfig
from splitserve.models.registry import read_config
from splitserve.models.tensors import expected_tensors, is_routed_expert, is_table, may_be_quantised
from splitserve.text.jsonfile import read_json_object

INDEX_FILE = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"

_FUSED = re.compile(r"(.*\.experts)\.(gate_up|down)_proj")
_HASH_WHOLE_BELOW = 4 << 30
_SAMPLE_BYTES = 4096
_READ_BYTES = 1 << 20
_REMEDY = "Download or copy the checkpoint again."


@dataclass(frozen=True)
class StoredTensor:
    file: Path
    dtype: str
    shape: tuple[int, ...]
    start: int
    size: int


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    config: ModelConfig
    tensors: dict[str, StoredTensor]  # only those that the model reads
    # The format of each quantised matrix.
    formats: dict[str, WeightFormat]

    @property
    def size(self) -> int:
        return sum(tensor.size for tensor in self.tensors.values())

    def fingerprint(self) -> str:
        """Tells weights apart, however they are sharded. Large checkpoints are sampled."""
        import xxhash  # which `make gpu-check` does without

        whole = self.size < _HASH_WHOLE_BELOW
        total = 0
        by_place = sorted(self.tensors.items(), key=lambda item: (item[1].file, item[1].start))
        for path, tensors in groupby(by_place, key=lambda item: item[1].file):
            with path.open("rb", buffering=0) as file:
                for name, tensor in tensors:
                    digest = xxhash.xxh3_64(f"{name} {tensor.dtype}".encode())
                    length = _READ_BYTES if whole else _SAMPLE_BYTES
                    step = length if whole else max(length, tensor.size // 2)
                    for offset in range(0, tensor.size, step):
                        file.seek(tensor.start + offset)
                        digest.update(file.read(min(length, tensor.size - offset)))
                    total ^= digest.intdigest()
        return f"{total:016x}"


def open_checkpoint(folder: Path, config: ModelConfig | None = None) -> Checkpoint:
    config = config or read_config(folder / "config.json")
    stored = dict(_by_our_names(folder, config))
    expected: dict[str, StoredForm] = {}
    formats = {}
    for name, shape in expected_tensors(config).items():
        weight_format = _quantised_format(name, shape, stored.get(name))
        if weight_format:
            formats[name] = weight_format
            expected |= weight_format.stored_forms(name, shape)
        elif is_table(name):
            expected[name] = StoredForm(shape, ("I32", "I64"))
        else:
            expected |= PLAIN_FORMATS["bfloat16"].stored_forms(name, shape)
    if missing := [name for name in expected if name not in stored]:
        more = f" and {len(missing) - 1} more tensors" if len(missing) > 1 else ""
        raise UserError(f"{folder} is incomplete: it lacks {missing[0]}{more}. {_REMEDY}")
    for name, (shape, types) in expected.items():
        tensor = stored[name]
        if tensor.shape != shape:
            raise UserError(
                f"{tensor.file} holds {name} with shape {list(tensor.shape)}, but config.json "
                f"calls for {list(shape)}. Use the config that came with these weights."
            )
        if tensor.dtype not in types:
            raise UserError(
                f"{tensor.file} holds {name} as {tensor.dtype}; the supported types are "
                f"{', '.join(types)} and, for projections, F8_E4M3."
            )
    # The files know their own types and layers better than the config does.
    has_mtp = f"model.layers.{config.num_hidden_layers}.eh_proj.weight" in stored
    config = replace(
        config,
        dtype="bfloat16" if stored["model.embed_tokens.weight"].dtype == "BF16" else "float32",
        **config_fields(formats.values()),
        num_nextn_predict_layers=config.num_nextn_predict_layers * has_mtp,
    )
    return Checkpoint(folder, config, {name: stored[name] for name in expected}, formats)


def _quantised_format(name: str, shape: Shape, tensor: StoredTensor | None) -> WeightFormat | None:
    """The quantised format that a tensor is stored in, among those that are allowed for it."""
    if tensor is None or not may_be_quantised(name):
        return None
    for weight_format in QUANTISED_FORMATS.values():
        is_allowed = is_routed_expert(name) or not weight_format.is_for_experts_only
        if is_allowed and weight_format.recognises(tensor.dtype, shape):
            return weight_format
    return None


def _by_our_names(folder: Path, config: ModelConfig) -> Iterator[tuple[str, StoredTensor]]:
    """Experts that were saved in one tensor come apart."""
    renames = [(re.compile(pattern), ours) for pattern, ours in config.RENAMES]
    for path in weight_files(folder):
        for name, tensor in read_header(path).items():
            for pattern, ours in renames:
                name = pattern.sub(ours, name)
            if not (fused := _FUSED.fullmatch(name)) or len(tensor.shape) != 3 or not tensor.size:
                yield name, tensor
                continue
            kinds, (experts, rows, columns) = fused[2].split("_"), tensor.shape
            size, shape = tensor.size // (experts * len(kinds)), (rows // len(kinds), columns)
            for i in range(experts * len(kinds)):
                own = f"{fused[1]}.{i // len(kinds)}.{kinds[i % len(kinds)]}_proj.weight"
                yield own, StoredTensor(path, tensor.dtype, shape, tensor.start + i * size, size)


def weight_files(folder: Path) -> list[Path]:
    index = folder / INDEX_FILE
    if not index.exists():
        return [folder / SINGLE_FILE]
    weight_map = read_json_object(index).get("weight_map")
    if not isinstance(weight_map, dict):
        raise UserError(f"{index} is damaged: it has no weight_map. {_REMEDY}")
    return [folder / name for name in sorted(set(map(str, weight_map.values())))]


def read_header(path: Path) -> dict[str, StoredTensor]:
    if not path.is_file():
        remedy = _REMEDY
        if any(path.parent.glob("*.bin")):
            remedy = "Pickled .bin weights can run code and are not read: convert to safetensors."
        raise UserError(f"{path} is missing. {remedy}")
    try:
        with path.open("rb") as file, safe_open(path, "numpy"):  # checks the header and the length
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length))
    except (SafetensorError, ValueError) as error:
        raise UserError(f"{path} is damaged or cut short ({error}). {_REMEDY}") from None
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror or error}.") from None
    header.pop("__metadata__", None)
    return {
        name: StoredTensor(path, entry["dtype"], tuple(entry["shape"]), 8 + length + a, b - a)
        for name, entry in header.items()
        for a, b in [entry["data_offsets"]]
    }
