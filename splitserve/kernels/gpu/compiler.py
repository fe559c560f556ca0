"""Compiles variants for a target, with or without a GPU, and loads them onto one."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel

from splitserve.errors import UserError
from splitserve.kernels.gpu.launch import Grid, Run, Variant
from splitserve.kernels.gpu.store import Files, KernelStore
from splitserve.kernels.gpu.targets import Target

_AMD_WARP_SIZE = 64
_NVIDIA_WARP_SIZE = 32
_METADATA_FILE = "kernel.json"


@dataclass(frozen=True)
class Report:
    """What a compiled variant takes of a GPU, and the paths of its files."""

    name: str
    shared_bytes: int
    registers: int
    spill_bytes: int
    binary: str
    assembly: str


class Compiler:
    def __init__(self, target: Target, store: KernelStore) -> None:
        self._target = target
        self._store = store
        self._binary_file = "kernel.hsaco" if target.is_amd else "kernel.cubin"
        self._assembly_file = "kernel.amdgcn" if target.is_amd else "kernel.ptx"
        # Triton builds its C launchers in its own cache, which is otherwise under the home folder.
        is_writable = os.access(store.folder, os.W_OK)
        folder = store.folder if is_writable else Path(_temporary_folder().name)
        triton.knobs.cache.dir = str(folder / f"triton-{triton.__version__}-{os.getuid()}")
        # The store replaces that cache for kernels, so what Triton may find there is not trusted.
        triton.knobs.compilation.always_compile = True

    def report(self, variant: Variant) -> Report:
        entry = self._entry(variant)
        binary = entry / self._binary_file
        assembly = entry / self._assembly_file
        if self._target.is_amd:
            usage = assembly.read_text()
            registers = _number_after(".vgpr_count:", usage)
            spill_bytes = _number_after(".private_segment_fixed_size:", usage)
        else:
            command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", str(binary)]
            usage = subprocess.check_output(command, text=True)
            registers = _number_after("REG:", usage)
            spill_bytes = _number_after("STACK:", usage)
        return Report(
            name=variant.name,
            shared_bytes=json.loads((entry / _METADATA_FILE).read_text())["shared"],
            registers=registers,
            spill_bytes=spill_bytes,
            binary=str(binary),
            assembly=str(assembly),
        )

    def load(self, variant: Variant) -> Run:
        """Loads a variant onto the current device. Several threads may do so at once."""
        entry = self._entry(variant)
        paths = {name: str(entry / name) for name in (_METADATA_FILE, self._binary_file)}
        kernel = CompiledKernel(_source(variant), paths, entry.name)
        try:
            # Giving the kernel a grid loads it now, and not at its first launch.
            kernel[1, 1, 1]
        except triton.OutOfResources as error:
            raise UserError(f"The kernel {variant.name} does not fit this GPU: {error}") from None
        constants = [value for _, value in variant.constants]
        driver = triton.runtime.driver.active
        device = driver.get_current_device()
        current_stream = driver.get_current_stream
        launch = kernel.run
        # The three that are None are for the hooks of Triton's profiler.
        handles = (kernel.function, kernel.packed_metadata, None, None, None)

        def run(grid: Grid, arguments: Sequence[Any]) -> None:
            launch(*grid, current_stream(device), *handles, *arguments, *constants)

        return run

    def _entry(self, variant: Variant) -> Path:
        """The variant's folder in the store. It is compiled if the store lacks it."""
        source = _source(variant)
        identity = f"{triton.__version__} {source.hash()} {variant.warps} {variant.stages}"
        digest = hashlib.sha256(identity.encode()).hexdigest()[:20]
        key = f"{self._target.name}-{source.name}-{digest}"
        return self._store.get(key, lambda: self._compile(variant, source))

    def _compile(self, variant: Variant, source: Any) -> Files:
        options = {"num_warps": variant.warps, "num_stages": variant.stages}
        paths = triton.compile(source, _triton_target(self._target), options).metadata_group
        files = {
            name: Path(paths[source.name + Path(name).suffix]).read_bytes()
            for name in (_METADATA_FILE, self._binary_file, self._assembly_file)
        }
        shutil.rmtree(Path(paths[f"{source.name}.json"]).parent)
        return files


@cache
def _temporary_folder() -> tempfile.TemporaryDirectory[str]:
    """A folder that lasts as long as the process."""
    return tempfile.TemporaryDirectory(prefix="splitserve-triton-")


def _number_after(label: str, text: str) -> int:
    return int(re.findall(rf"{re.escape(label)}\s*(\d+)", text)[0])


def _triton_target(target: Target) -> Any:
    if target.is_amd:
        return GPUTarget("hip", target.name, _AMD_WARP_SIZE)
    return GPUTarget("cuda", int(target.name.removeprefix("sm_")), _NVIDIA_WARP_SIZE)


def _source(variant: Variant) -> Any:
    """Describes a variant as Triton's compiler takes it. An argument that is None is a constant."""
    names = variant.kernel.arg_names
    signature = dict.fromkeys(names, "constexpr")
    constants = dict(variant.constants)
    hints = {}
    for index, argument_type in enumerate(variant.types):
        if argument_type is None:
            constants[names[index]] = None
            continue
        signature[names[index]] = argument_type.name
        if argument_type.is_multiple_of_16:
            hints[(index,)] = [["tt.divisibility", 16]]
    return ASTSource(variant.kernel, signature, constants, hints)
