"""Finds the compiled libraries and declares their functions and structures."""

import ctypes
import functools
from collections.abc import Sequence
from ctypes import c_double, c_int64, c_void_p
from importlib.util import find_spec
from typing import Any, Self

BUILD_REMEDY = "Install a C compiler (gcc or clang) and reinstall splitserve."

INSTRUCTION_SETS = ("portable", "avx2", "avx512")

# These are each C function's parameters, in order. ctypes takes arguments only by position.
_SIGNATURES: dict[str, dict[str, type]] = {
    "instruction_set_level": {},
    "reads_compact_panels": {},
    "set_threads": {"threads": c_int64},
    "share_cores": {
        "flags": c_void_p,
        "workers": c_int64,
        "own_threads": c_int64,
        "host_cores": c_int64,
    },
    "usable_threads": {},
    "read_memory": {"memory": c_void_p, "bytes": c_int64},
    "multiply_add": {"rounds": c_int64},
    "scratch_bytes": {},
    "replay": {"calls": c_void_p, "count": c_int64},
    "pack": {"matrix": c_void_p, "group": c_int64, "values": c_void_p, "scales": c_void_p},
    "look_up": {"matrix": c_void_p, "rows": c_void_p, "count": c_int64, "y": c_void_p},
    "linear": {
        "matrix": c_void_p,
        "x": c_void_p,
        "row_stride": c_int64,
        "group_stride": c_int64,
        "rows": c_int64,
        "y": c_void_p,
    },
    "rms_norm": {
        "x": c_void_p,
        "stride": c_int64,
        "addend": c_void_p,
        "weight": c_void_p,
        "rows": c_int64,
        "width": c_int64,
        "eps": c_double,
        "y": c_void_p,
    },
    "rope_and_cache": {
        "cache": c_void_p,
        "q": c_void_p,
        "q_stride": c_int64,
        "tokens": c_int64,
        "heads": c_int64,
        "head_width": c_int64,
        "kv": c_void_p,
        "kv_stride": c_int64,
        "weight": c_void_p,
        "latent": c_int64,
        "eps": c_double,
        "cos_sin": c_void_p,
        "slots": c_void_p,
    },
    "absorbed_attention": {
        "cache": c_void_p,
        "pages": c_void_p,
        "slots": c_void_p,
        "slot_stride": c_int64,
        "counts": c_void_p,
        "q_latent": c_void_p,
        "q_rope": c_void_p,
        "rope_token_stride": c_int64,
        "rope_head_stride": c_int64,
        "tokens": c_int64,
        "heads": c_int64,
        "latent": c_int64,
        "scale": c_double,
        "is_exact": c_int64,
        "out": c_void_p,
        "lse": c_void_p,
    },
    "grouped_attention": {
        "cache": c_void_p,
        "group_stride": c_int64,
        "value_offset": c_int64,
        "pages": c_void_p,
        "q": c_void_p,
        "q_stride": c_int64,
        "tokens": c_int64,
        "groups": c_int64,
        "group_heads": c_int64,
        "scale": c_double,
        "out": c_void_p,
    },
    "select_entries": {
        "cache": c_void_p,
        "pages": c_void_p,
        "q": c_void_p,
        "weights": c_void_p,
        "tokens": c_int64,
        "heads": c_int64,
        "top_k": c_int64,
        "ratio": c_int64,
        "block_size": c_int64,
        "chosen": c_void_p,
    },
    "compress": {
        "raw": c_void_p,
        "recent": c_void_p,
        "recent_stride": c_int64,
        "positions": c_void_p,
        "tokens": c_int64,
        "bias": c_void_p,
        "ratio": c_int64,
        "norm_weight": c_void_p,
        "eps": c_double,
        "cos_sin": c_void_p,
        "rope": c_int64,
        "cache": c_void_p,
        "slots": c_void_p,
    },
    "sinkhorn": {
        "squares": c_void_p,
        "count": c_int64,
        "side": c_int64,
        "iterations": c_int64,
        "eps": c_double,
    },
    "expanded_attention": {
        "cache": c_void_p,
        "pages": c_void_p,
        "sequences": c_int64,
        "key_up": c_void_p,
        "value_up": c_void_p,
        "q": c_void_p,
        "q_stride": c_int64,
        "scale": c_double,
        "is_exact": c_int64,
        "out": c_void_p,
    },
    "route": {
        "gate": c_void_p,
        "matrix": c_void_p,
        "bias": c_void_p,
        "x": c_void_p,
        "tokens": c_int64,
        "chosen": c_void_p,
        "weights": c_void_p,
        "counts": c_void_p,
    },
    "add_experts": {
        "gate_up": c_void_p,
        "down": c_void_p,
        "x": c_void_p,
        "tokens": c_int64,
        "top_k": c_int64,
        "chosen": c_void_p,
        "weights": c_void_p,
        "out": c_void_p,
    },
    "checksums": {
        "pool": c_void_p,
        "words": c_int64,
        "first_word": c_int64,
        "blocks": c_void_p,
        "count": c_int64,
        "out": c_void_p,
    },
}


class Matrix(ctypes.Structure):
    """A packed weight, as csrc/matmul.h declares it."""

    _fields_ = (
        ("data", c_void_p),
        ("phases", c_void_p),
        ("is_compact", c_void_p),
        ("type", c_int64),
        ("gated", c_int64),
        ("groups", c_int64),
        ("outputs", c_int64),
        ("inputs", c_int64),
        ("limit", c_double),
        ("is_exact", c_int64),
    )


class Cache(ctypes.Structure):
    """One layer of the paged cache, as csrc/cache.h declares it."""

    _fields_ = (
        ("data", c_void_p),
        ("type", c_int64),
        ("block_stride", c_int64),
        ("block_size", c_int64),
        ("entry_bytes", c_int64),
        ("latent", c_int64),
        ("width", c_int64),
    )


class Pages(ctypes.Structure):
    """The addresses of an `AttentionMetadata`'s tensors, as csrc/tile.h declares them."""

    _fields_ = (
        ("block_tables", c_void_p),
        ("sequence_of", c_void_p),
        ("positions", c_void_p),
        ("query_starts", c_void_p),
        ("table_stride", c_int64),
    )


class Gate(ctypes.Structure):
    """The settings of `kernels.gate.Gate`, as csrc/experts.c declares them."""

    _fields_ = (
        ("experts", c_int64),
        ("top_k", c_int64),
        ("groups", c_int64),
        ("top_groups", c_int64),
        ("group_score_terms", c_int64),
        ("scoring", c_int64),
        ("normalize", c_int64),
        ("scale", c_double),
    )


class Call(ctypes.Structure):
    """A call of one of the library's functions, as csrc/replay.c declares it."""

    _fields_ = (("function", c_void_p), ("words", c_int64 * 16), ("number", c_double))

    @classmethod
    def of(cls, function: Any, arguments: Sequence[Any]) -> Self:
        """Whatever the arguments point to must be kept alive by the caller."""
        typed = list(zip(function.argtypes, arguments, strict=True))
        (number,) = [value for kind, value in typed if kind is c_double] or [0]
        words = [
            ctypes.cast(value, c_void_p).value or 0 if kind is c_void_p else value
            for kind, value in typed
            if kind is not c_double
        ]
        return cls(ctypes.cast(function, c_void_p), tuple(words), number)


def _path(instruction_set: str) -> str | None:
    spec = find_spec(f"{__package__}._{instruction_set}")
    return spec.origin if spec else None


@functools.cache
def load(instruction_set: str) -> ctypes.CDLL:
    library = ctypes.CDLL(_path(instruction_set))
    for name, parameters in _SIGNATURES.items():
        function = getattr(library, name)
        function.argtypes = list(parameters.values())
        function.restype = c_int64
    return library


def usable_instruction_sets() -> list[str]:
    """The instruction sets that were built and that this processor runs, with the fastest last."""
    if not _path("portable"):
        return []
    level = load("portable").instruction_set_level()
    return [name for name in INSTRUCTION_SETS[: level + 1] if _path(name)]
