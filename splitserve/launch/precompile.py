"""Compiles a worker's GPU kernels ahead of time, on a machine that needs no GPU."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from splitserve.checkpoint.hub import find_config
from splitserve.config import EngineConfig
from splitserve.errors import UserError
from splitserve.kernels.gpu.backend import TritonBackend
from splitserve.kernels.gpu.store import KernelStore
from splitserve.kernels.gpu.targets import Target
from splitserve.layout import Layout, RankCoords
from splitserve.models.registry import read_config
from splitserve.planner.plan import why_illegal

if TYPE_CHECKING:
    from splitserve.kernels.gpu.compiler import Report
    from splitserve.kernels.gpu.launch import Variant


@dataclass(frozen=True)
class CompiledKernels:
    target: Target
    reports: list["Report"]
    folder: Path
    # The other variants were in the folder already.
    newly_compiled: int

    def check_shared_memory(self) -> None:
        """Refuses the variants that compiled, but that the target could not launch."""
        limit = self.target.shared_bytes
        too_large = [report.name for report in self.reports if report.shared_bytes > limit]
        if too_large:
            raise UserError(
                f"{', '.join(too_large)} need more than the {limit:,} bytes of shared memory "
                f"that {self.target.name} has. A bfloat16 model and cache need the least."
            )


def precompile(
    model: str,
    target: Target,
    layout: Layout,
    engine_config: EngineConfig,
    *,
    kernel_cache: Path | None = None,
    name_contains: str = "",
    track: Callable[[list["Variant"]], Iterable["Variant"]] = iter,
) -> CompiledKernels:
    """Compiles every variant that the worker's ranks would load. `track` can show the progress."""
    config = read_config(find_config(model))
    problem = why_illegal(config, layout)
    if problem:
        raise UserError(f"The layout {layout} cannot work: {problem}.")
    store = KernelStore(kernel_cache)

    # Triton reads this variable when it is imported, so the imports come after it.
    os.environ["TRITON_INTERPRET"] = "0"
    try:
        from splitserve.executor.rehearsal import ModelRehearsal
        from splitserve.kernels.gpu.compiler import Compiler
        from splitserve.kernels.gpu.loading import list_variants
    except ModuleNotFoundError as error:
        raise UserError(f"{error}. Install the version that the workers have.") from None

    # Prefill's steps are the largest, so its variants include all of decode's.
    engine_config = TritonBackend(memory=0).with_defaults(engine_config.for_role("prefill"), layout)
    needed = []
    for coords in _ranks_with_distinct_shapes(layout):
        needed += list_variants(target, ModelRehearsal(config, coords, engine_config))
    variants = [variant for variant in dict.fromkeys(needed) if name_contains in variant.name]
    variants.sort(key=lambda variant: variant.name)
    if not variants:
        raise UserError(f"No variant has {name_contains!r} in its name.")

    compiler = Compiler(target, store)
    reports = [compiler.report(variant) for variant in track(variants)]
    return CompiledKernels(target, reports, store.folder, store.compiled)


def _ranks_with_distinct_shapes(layout: Layout) -> list[RankCoords]:
    """Ranks need the same kernels if they have the same slices of the heads and of the experts."""
    by_slices = {}
    for rank in range(layout.stage_ranks):
        coords = RankCoords(layout, rank)
        by_slices[coords.tp_index, rank % layout.expert_slices] = coords
    return list(by_slices.values())
