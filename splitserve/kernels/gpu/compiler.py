"""Compiles variants for a target, with or without a GPU, and loads them onto one."""

import hashlib
import json
import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel

from splitserve.errors import UserError
from splitserve.kernels.gpu.launch import Grid, Run, Variant
from splitserve.kernels.gpu.store import Files, KernelStore
from splitserve.kernels.gpu.targets import Target


@dataclass(frozen=True)
class Report:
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
        self._binary, self._assembly = ("hsaco", "amdgcn") if target.is_amd else ("cubin", "ptx")

    def report(self, variant: Variant) -> Report:
        entry = self._entry(variant)
        binary, assembly = entry / f"kernel.{self._binary}", entry / f"kernel.{self._assembly}"
        if self._target.is_amd:
            text, names = assembly.read_text(), (r"\.vgpr_count:", r"\.private_segment_fixed_size:")
        else:
            command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", str(binary)]
            text, names = subprocess.check_output(command, text=True), ("REG:", "STACK:")
        registers, spills = (int(re.findall(rf"{name}\s*(\d+)", text)[0]) for name in names)
        shared = json.loads((entry / "kernel.json").read_text())["shared"]
        return Report(variant.name, shared, registers, spills, str(binary), str(assembly))

    def load(self, variant: Variant) -> Run:
        """Onto the current device."""
        entry = self._entry(variant)
        paths = {name: str(entry / name) for name in ("kernel.json", f"kernel.{self._binary}")}
        kernel = CompiledKernel(_source(variant), paths, entry.name)
        try:
            kernel[1, 1, 1]  # loads it now, not at its first launch
        except triton.OutOfResources as error:
            raise UserError(f"The kernel {variant.name} does not fit this GPU: {error}") from None
        named = dict(variant.constants)
        constants = [named[name] for name in variant.kernel.arg_names[len(variant.types) :]]

        def run(grid: Grid, arguments: list[Any]) -> None:
            kernel[grid](*arguments, *constants)

        return run

    def _entry(self, variant: Variant) -> Path:
        source, name = _source(variant), self._target.name
        identity = f"{triton.__version__} {source.hash()} {variant.warps} {variant.stages}"
        key = f"{name}-{source.name}-{hashlib.sha256(identity.encode()).hexdigest()[:20]}"
        return self._store.get(key, lambda: self._compile(variant, source))

    def _compile(self, variant: Variant, source: Any) -> Files:
        name = self._target.name
        target = (
            GPUTarget("hip", name, 64)
            if self._target.is_amd
            else GPUTarget("cuda", int(name.removeprefix("sm_")), 32)
        )
        with tempfile.TemporaryDirectory() as scratch, triton.knobs.cache.scope():
            triton.knobs.cache.dir = scratch
            options = {"num_warps": variant.warps, "num_stages": variant.stages}
            made = triton.compile(source, target, options).metadata_group
            kinds = ("json", self._binary, self._assembly)
            return {f"kernel.{k}": Path(made[f"{source.name}.{k}"]).read_bytes() for k in kinds}


def _source(variant: Variant) -> Any:
    names, constants = variant.kernel.arg_names, dict(variant.constants)
    types = dict(zip(names, variant.types, strict=False))
    constants |= {name: None for name, kind in types.items() if kind is None}
    signature = {name: (types.get(name) or "constexpr").rstrip("+") for name in names}
    hints = {
        (index,): [["tt.divisibility", 16]]
        for index, kind in enumerate(variant.types)
        if kind and kind.endswith("+")
    }
    return ASTSource(variant.kernel, signature, constants, hints)
