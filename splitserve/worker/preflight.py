"""All that a worker can check and decide before torch is imported or a weight is read."""

from dataclasses import dataclass

from splitserve.checkpoint.find import find_model
from splitserve.checkpoint.folder import Checkpoint, open_checkpoint
from splitserve.config import WorkerConfig
from splitserve.distributed.environment import RankEnvironment
from splitserve.kernels.gpu.devices import assign_gpus, choose_gpus
from splitserve.kvtransfer.allocator import use_shareable_allocations
from splitserve.models.config import ModelConfig
from splitserve.planner.expert_load import Counts, read_expert_load
from splitserve.planner.plan import Plan
from splitserve.text.files import TextFiles
from splitserve.text.tokenizer import Tokenizer
from splitserve.worker.host import Host
from splitserve.worker.tiers import check_tier_flags


@dataclass(frozen=True)
class Preflight:
    model_name: str
    checkpoint: Checkpoint
    text: TextFiles
    plan: Plan
    expert_load: Counts


def find_host(config: WorkerConfig) -> Host:
    """Chooses the worker's devices, and measures its share of this host."""
    environment = RankEnvironment.read(config.layout)
    runtime = config.runtime
    usable_gpus = choose_gpus(runtime.devices, runtime.kernels)
    (gpus,) = assign_gpus(usable_gpus, [environment.local_world_size])
    if gpus and runtime.transport != "tcp":
        use_shareable_allocations()
    host = Host(
        ranks=max(config.host_ranks or 1, environment.local_world_size),
        runtime=runtime,
        gpus=gpus,
        local_rank=environment.local_rank,
        spans_hosts=environment.spans_hosts,
        container_ranks=environment.local_world_size if config.own_container else None,
    )
    check_tier_flags(config, environment.local_world_size, host.memory)
    return host


def preflight(config: WorkerConfig, host: Host) -> Preflight:
    """Finds the model, downloading it if need be, and plans its memory on this host."""
    runtime = config.runtime

    def plan_for(model_config: ModelConfig) -> Plan:
        return host.plan(model_config, config.layout, config.engine.for_role(config.role))

    # The config alone is planned first, so a model that cannot fit is not downloaded.
    name, checkpoint = find_model(config.model, config.hub, plan_for)
    text = TextFiles.read(checkpoint.folder)
    if RankEnvironment.read(config.layout).rank == 0:
        checkpoint.with_remarks(*text.remarks).log_remarks()
    plan = plan_for(checkpoint.config)
    if plan.config.uses_mtp:
        checkpoint = open_checkpoint(checkpoint.folder, plan.config)

    # A damaged tokenizer should fail now, and not in the router after the weights are loaded.
    Tokenizer(text)
    expert_load = {}
    if runtime.expert_load:
        expert_load = read_expert_load(runtime.expert_load, config.role, checkpoint.config)
    return Preflight(name, checkpoint, text, plan, expert_load)
