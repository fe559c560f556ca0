"""All that can be checked and decided before torch is imported or a weight is read."""

from dataclasses import dataclass, field
from pathlib import Path

from splitserve.checkpoint.folder import Checkpoint, open_checkpoint
from splitserve.config import EngineConfig
from splitserve.kernels.cpu.library import usable_instruction_sets
from splitserve.layout import Layout, RankCoords
from splitserve.models.config import ModelConfig
from splitserve.models.shard import ModelShard
from splitserve.planner.advice import checked_plan
from splitserve.planner.devices import Device
from splitserve.planner.expert_load import Counts, read_expert_load
from splitserve.planner.experts import place_experts
from splitserve.planner.plan import Plan
from splitserve.text.files import TextFiles
from splitserve.text.tokenizer import Tokenizer
from splitserve.worker.gpus import Gpu
from splitserve.worker.resources import available_memory, usable_cores
from splitserve.worker.settings import KernelChoice, Role


@dataclass(frozen=True)
class Preflight:
    checkpoint: Checkpoint
    text: TextFiles
    plan: Plan
    expert_load: Counts

    def shard(self, coords: RankCoords) -> ModelShard:
        config, groups = self.checkpoint.config, coords.layout.ep
        layers, experts = self.plan.ranks[coords.rank].layers, config.n_routed_experts
        slots = self.plan.footprint.expert_slots
        placements = {
            layer: place_experts(self.expert_load.get(layer, [0] * experts), groups, slots)
            for layer in filter(config.has_experts, layers)
        }
        return ModelShard(coords, layers, placements)


@dataclass(frozen=True)
class Host:
    """This machine, as the ranks on it divide it."""

    ranks: int  # of all workers
    threads: int | None
    kernels: KernelChoice
    gpus: list[Gpu]  # of one worker
    memory: int = field(default_factory=available_memory)

    def plan(
        self, config: ModelConfig, layout: Layout, engine_config: EngineConfig, is_whole: bool
    ) -> Plan:
        """`is_whole` says that all of the layout's ranks are here."""
        is_native = self.kernels in ("auto", "native") and bool(usable_instruction_sets())
        cores = usable_cores()

        def device_for(other: Layout) -> Device:
            if self.gpus:
                return Device(min(gpu.memory for gpu in self.gpus), True)
            sharing = self.ranks + (other.ranks - layout.ranks if is_whole else 0)
            threads = self.threads or max(1, cores // sharing)
            return Device(self.memory // sharing, False, threads, is_native)

        return checked_plan(config, layout, engine_config, device_for)


def preflight(
    checkpoint: Checkpoint, plan: Plan, role: Role, expert_load: Path | None
) -> Preflight:
    if plan.footprint.config.uses_mtp:
        checkpoint = open_checkpoint(checkpoint.folder, plan.footprint.config)
    text = TextFiles.read(checkpoint.folder)
    Tokenizer(text)  # a damaged one should fail now, not in the router after the load
    load = read_expert_load(expert_load, role, checkpoint.config) if expert_load else {}
    return Preflight(checkpoint, text, plan, load)
