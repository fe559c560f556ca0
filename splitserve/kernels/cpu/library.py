"""Finds the compiled libraries and declares their functions and structures."""

import ctypes
import functools
from ctypes import c_double, c_int64, c_void_p
from importlib.util import find_spec

BUILD_REMEDY = "Install a C compiler (gcc or clang) and reinstall splitserve."

INSTRUCTION_SETS = ("portable", "avx2", "avx512")

# Arguments of each function: p is a pointer, i an int64 and d a double.
_SIGNATURES = {
    "instruction_set_level": "",
    "set_threads": "i",
    "read_memory": "pi",
    "multiply_add": "i",
    "scratch_bytes": "",
    "pack": "pipp",
    "linear": "ppiiip",
    "rms_norm": "pippiidp",
    "rope_and_cache": "ppiiiipipidpp",
    "absorbed_attention": "pppipppiiiiidpp",
    "grouped_attention": "pppiiiidp",
    "select_entries": "ppppiiiiip",
    "compress": "ppipipipdpipp",
    "sinkhorn": "piiid",
    "expanded_attention": "ppipppidp",
    "route": "ppppipp",
    "add_experts": "pppiippp",
    "checksums": "piipip",
}
_C_TYPES = {"p": c_void_p, "i": c_int64, "d": c_double}


def _fields(code: str, names: str) -> list[tuple[str, type]]:
    return [(name, _C_TYPES[code]) for name in names.split()]


class Matrix(ctypes.Structure):
    _fields_ = (
        _fields("p", "data phases")
        + _fields("i", "type gated groups outputs inputs")
        + _fields("d", "limit")
    )


class Cache(ctypes.Structure):
    _fields_ = _fields("p", "data") + _fields(
        "i", "type block_stride block_size entry_bytes latent width"
    )


class Pages(ctypes.Structure):
    _fields_ = _fields("p", "block_tables sequence_of positions query_starts") + _fields(
        "i", "table_stride"
    )


class Gate(ctypes.Structure):
    _fields_ = _fields(
        "i", "experts top_k groups top_groups group_score_terms scoring normalize"
    ) + _fields("d", "scale")


def _path(instruction_set: str) -> str | None:
    spec = find_spec(f"{__package__}._{instruction_set}")
    return spec.origin if spec else None


@functools.cache
def load(instruction_set: str) -> ctypes.CDLL:
    library = ctypes.CDLL(_path(instruction_set))
    for name, codes in _SIGNATURES.items():
        function = getattr(library, name)
        function.argtypes = [_C_TYPES[code] for code in codes]
        function.restype = c_int64
    return library


def usable_instruction_sets() -> list[str]:
    """Those that were built and that this processor runs, the fastest last."""
    if not _path("portable"):
        return []
    level = load("portable").instruction_set_level()
    return [name for name in INSTRUCTION_SETS[: level + 1] if _path(name)]
