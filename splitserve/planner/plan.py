"""Each rank's layers and memory under a layout, or the reason that there is no such plan."""

from dataclasses import dataclass

from splitserve.config import EngineConfig
from splitserve.kernels.formats import FP4_BLOCK, ceil_div
from splitserve.kvcache.blocks import blocks_for
from splitserve.kvcache.spec import CacheSpec
from splitserve.kvcache.windows import WindowNeeds
from splitserve.layout import Layout, RankCoords
from splitserve.models.config import ModelConfig
from splitserve.planner.devices import Device, readable
from splitserve.planner.footprint import Footprint
from splitserve.planner.stages import balance_stages

# A host has other work, where a GPU has none, so its cache takes only this much of what is left.
_HOST_CACHE_SHARE = 0.25
# Unless told otherwise, a cache that holds less than this is no use.
_LEAST_TOKENS = 4096


@dataclass(frozen=True)
class RankPlan:
    layers: range
    weight_bytes: int
    workspace_bytes: int
    communication_bytes: int
    block_bytes: int
    window_bytes: int  # of all the window blocks, whose number does not depend on the memory

    @property
    def fixed_bytes(self) -> int:
        return (
            self.weight_bytes + self.workspace_bytes + self.communication_bytes + self.window_bytes
        )


@dataclass(frozen=True)
class Plan:
    footprint: Footprint
    cache: CacheSpec
    context_length: int
    ranks: list[RankPlan]
    usable_bytes: int
    blocks: int  # for each replica; 0 if the plan does not fit
    problem: str | None

    @property
    def layout(self) -> Layout:
        return self.footprint.layout

    @property
    def window_needs(self) -> WindowNeeds:
        return _window_needs(self.footprint, self.cache)

    @property
    def window_blocks(self) -> int:
        """The last is spare, for the rows that pad a graph."""
        return _window_blocks(self.footprint, self.cache)


def _window_needs(footprint: Footprint, spec: CacheSpec) -> WindowNeeds:
    step = blocks_for(footprint.engine_config.max_num_batched_tokens, spec.block_size)
    drafts = blocks_for(footprint.engine_config.speculative_tokens, spec.block_size)
    return WindowNeeds(spec.reach_blocks, drafts, step * max(2, footprint.layout.pp))


def _window_blocks(footprint: Footprint, spec: CacheSpec) -> int:
    """Enough for every sequence, and for a quarter as many prefixes beside them."""
    sequences = footprint.engine_config.max_num_seqs
    seats = sequences + max(4, sequences // 4)
    return _window_needs(footprint, spec).blocks(seats) + 1 if spec.window else 0


def why_illegal(config: ModelConfig, layout: Layout) -> str | None:
    if layout.stage_ranks % layout.ep:
        return f"ep={layout.ep} does not divide the {layout.stage_ranks} ranks of a stage (dp x tp)"
    if config.num_attention_heads % layout.tp:
        return f"tp={layout.tp} does not divide the {config.num_attention_heads} attention heads"
    if layout.pp > config.num_hidden_layers:
        return f"pp={layout.pp} is more than the {config.num_hidden_layers} layers"
    if layout.tp > min(
        filter(None, [config.vocab_size, config.intermediate_size, config.shared_size])
    ):
        return f"tp={layout.tp} leaves a rank no part of a layer"
    if config.expert_layers and layout.expert_slices > config.moe_intermediate_size:
        return f"an expert cannot be cut into {layout.expert_slices} slices (dp x tp / ep)"
    if config.has_fp4_experts and config.moe_intermediate_size % (FP4_BLOCK * layout.expert_slices):
        return f"{layout.expert_slices} slices (dp x tp / ep) cut an FP4 expert inside its blocks"
    return config.why_not_split(layout.tp)


def make_plan(
    config: ModelConfig, layout: Layout, engine_config: EngineConfig, device: Device
) -> Plan:
    """The layout must be legal."""
    config = engine_config.with_drafting(config)
    footprint = Footprint(config, layout, engine_config, device)
    spec = config.cache_spec(engine_config.cache_dtype(config), engine_config.block_size)
    context = config.context_length(engine_config.max_model_len)
    ranks = _rank_plans(footprint, spec)
    usable = int(device.memory * (engine_config.gpu_memory_utilization if device.is_gpu else 1))

    def room(rank: int) -> int:
        for_padding = device.is_gpu and bool(engine_config.graph_sizes)
        return (usable - ranks[rank].fixed_bytes) // ranks[rank].block_bytes - for_padding

    tightest = min(range(layout.ranks), key=room)
    if engine_config.kv_cache_tokens:
        blocks = least = blocks_for(
            ceil_div(engine_config.kv_cache_tokens, layout.dp), spec.block_size
        )
    else:
        least = blocks_for(
            engine_config.max_model_len or min(context, _LEAST_TOKENS), spec.block_size
        )
        blocks = room(tightest)
        if not device.is_gpu:
            ever_needed = engine_config.max_num_seqs * blocks_for(context, spec.block_size)
            blocks = max(least, min(ever_needed, int(blocks * _HOST_CACHE_SHARE)))
    if room(tightest) >= least:
        return Plan(footprint, spec, context, ranks, usable, blocks, None)
    problem = _too_large(footprint, tightest, ranks[tightest], usable, least, room(tightest))
    return Plan(footprint, spec, context, ranks, usable, 0, problem)


def _rank_plans(footprint: Footprint, spec: CacheSpec) -> list[RankPlan]:
    config, layout = footprint.config, footprint.layout
    largest = RankCoords(layout, 0)  # where a split is uneven, the first rank has the longer share
    count = config.num_hidden_layers
    of_kind = {config.layer_kind(i): i for i in range(config.layer_count)}
    size_of = {kind: footprint.layer(largest, index) for kind, index in of_kind.items()}
    sizes = [size_of[config.layer_kind(index)] for index in range(count)]
    sizes[0] += footprint.embedding(largest)
    sizes[-1] += footprint.head(largest)
    if config.uses_mtp:  # it stays with the head, and needs the embedding too
        sizes[-1] += size_of[config.layer_kind(count)] + footprint.embedding(largest)
    stages = balance_stages(sizes, layout.pp)
    stages[-1] = range(stages[-1].start, config.layer_count)
    communication = footprint.communication()
    plans = []
    for stage, layers in enumerate(stages):
        block_bytes = len(spec.piece(layers))
        window = (
            len(spec.window.piece(layers)) * _window_blocks(footprint, spec) if spec.window else 0
        )
        for index in range(layout.stage_ranks):
            coords = RankCoords(layout, stage * layout.stage_ranks + index)
            weights, workspace = footprint.weights(coords, layers), footprint.workspace(coords)
            plans.append(RankPlan(layers, weights, workspace, communication, block_bytes, window))
    return plans


def _too_large(
    footprint: Footprint, index: int, rank: RankPlan, usable: int, least: int, room: int
) -> str:
    engine_config, device = footprint.engine_config, footprint.device
    tokens = least * engine_config.block_size
    has = f"its share of the free memory is {readable(usable)}"
    if device.is_gpu:
        has = (
            f"it may use {readable(usable)} ({readable(device.memory)} x "
            f"--gpu-memory-utilization {engine_config.gpu_memory_utilization})"
        )
    problem = (
        f"rank {index} needs {readable(rank.weight_bytes)} for weights, "
        f"{readable(rank.workspace_bytes)} of workspace, {readable(rank.communication_bytes)} for "
        f"communication and {readable(least * rank.block_bytes + rank.window_bytes)} to cache "
        f"{tokens:,} tokens, but {has}"
    )
    if room > 0:
        flag, replicas = "--max-model-len", 1
        if engine_config.kv_cache_tokens:
            flag, replicas = "--kv-cache-tokens", footprint.layout.dp
        return f"{problem}. Use at most {flag} {room * engine_config.block_size * replicas}"
    if rank.weight_bytes < usable:
        return f"{problem}. A lower --max-num-batched-tokens or --max-num-seqs needs less"
    return problem
