"""Short names for a checkpoint's weights, which depend on neither its folder nor its sharding."""

import dataclasses
import json
from collections.abc import Callable, Iterable
from itertools import groupby
from typing import Any, BinaryIO

from splitserve.checkpoint.safetensors_header import StoredTensor, Tensors, open_file_of
from splitserve.models.config import FIELDS_THAT_CHANGE_NO_LOGIT, ModelConfig
from splitserve.models.rope_config import RopeConfig
from splitserve.models.tensors import EMBEDDING, LM_HEAD, is_in_mtp_layer

# This chooses the ranges of a tensor's bytes that are hashed, given its name and its size.
Sampler = Callable[[str, int], Iterable[range]]

# Weights of this size or more are sampled, and smaller ones are read in full.
SAMPLE_FROM_BYTES = 4 << 30
_SAMPLE_BYTES = 4096
# A tensor up to this size costs no more to read than its samples do.
_SMALL_TENSOR_BYTES = 64 << 10
_READ_BYTES = 1 << 20


def fingerprint(config: ModelConfig, tensors: Tensors) -> str:
    """Names the function that the model computes. The MTP layer only drafts, so it is left out."""
    tensors = {name: each for name, each in tensors.items() if not is_in_mtp_layer(config, name)}
    fields = _chosen_fields(config)
    for name in (*FIELDS_THAT_CHANGE_NO_LOGIT, "uses_mtp"):
        fields.pop(name, None)
    # The config fixes every tensor's shape, so the shapes need no hashing of their own.
    described = json.dumps([fields, _hash_tensors(tensors, _fingerprint_samples)], sort_keys=True)
    return f"fp_{_new_hash(described).hexdigest()}"


def signature_digest(tensors: Tensors) -> str:
    """The weights' entry in a worker's signature, which every release must compute alike."""
    return f"{_hash_tensors(tensors, _signature_samples):016x}"


def have_same_values(first: StoredTensor, second: StoredTensor) -> bool:
    """Compares every byte, and stops at the first difference."""
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    with open_file_of(first) as first_file, open_file_of(second) as second_file:
        return all(
            _read(first_file, first, piece) == _read(second_file, second, piece)
            for piece in _pieces(first.size, _READ_BYTES, stride=_READ_BYTES)
        )


def _chosen_fields(config: ModelConfig | RopeConfig) -> dict[str, Any]:
    """Fields at their defaults are left out, so that a new field changes no old fingerprint."""
    if isinstance(config, RopeConfig) and config.rope_type == "default":
        return {"rope_theta": config.rope_theta}
    fields = {}
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        if value != field.default:
            fields[field.name] = _chosen_fields(value) if isinstance(value, RopeConfig) else value
    return fields


def _fingerprint_samples(name: str, size: int) -> Iterable[range]:
    # Training a few new tokens changes only their rows, which samples would miss.
    if size <= _SMALL_TENSOR_BYTES or name in (EMBEDDING, LM_HEAD):
        return _in_full(name, size)
    return [range(start, start + _SAMPLE_BYTES) for start in (0, size // 2, size - _SAMPLE_BYTES)]


def _signature_samples(name: str, size: int) -> Iterable[range]:
    return _pieces(size, _SAMPLE_BYTES, stride=max(_SAMPLE_BYTES, size // 2))


def _in_full(name: str, size: int) -> Iterable[range]:
    return _pieces(size, _READ_BYTES, stride=_READ_BYTES)


def _pieces(size: int, length: int, stride: int) -> Iterable[range]:
    return (range(start, min(start + length, size)) for start in range(0, size, stride))


def _hash_tensors(tensors: Tensors, samples: Sampler) -> int:
    if sum(tensor.size for tensor in tensors.values()) < SAMPLE_FROM_BYTES:
        samples = _in_full
    in_file_order = sorted(tensors.items(), key=lambda item: (item[1].file, item[1].start))
    # Joining the tensors' hashes by XOR makes their order irrelevant.
    combined = 0
    for _, group in groupby(in_file_order, key=lambda item: item[1].file):
        in_file = dict(group)
        with open_file_of(next(iter(in_file.values()))) as file:
            for name, tensor in in_file.items():
                digest = _new_hash(f"{name} {tensor.dtype}")
                for piece in samples(name, tensor.size):
                    digest.update(_read(file, tensor, piece))
                combined ^= digest.intdigest()
    return combined


def _read(file: BinaryIO, tensor: StoredTensor, piece: range) -> bytes:
    file.seek(tensor.start + piece.start)
    return file.read(len(piece))


def _new_hash(text: str) -> Any:
    # This import is here because `make gpu-check` runs without xxhash.
    import xxhash

    return xxhash.xxh3_64(text.encode())
