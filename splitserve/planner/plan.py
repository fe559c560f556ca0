"""Each rank's layers and memory under a layout, or the reason that there is no such plan."""

from dataclasses import dataclass, replace

from splitserve.config import SMALL_STEP_TOKENS, EngineConfig
from splitserve.kernels.backend import Backend
from splitserve.kernels.formats.registry import QUANTISED_FORMATS
from splitserve.kernels.sizes import ceil_div, readable
from splitserve.kvcache.blocks import blocks_for
from splitserve.kvcache.sliding_window import WindowBudget
from splitserve.kvcache.spec import FULL, CacheSpec
from splitserve.layout import Layout, RankCoords
from splitserve.models.config import ModelConfig
from splitserve.models.quantisation import check_can_quantise
from splitserve.models.shard import ModelShard
from splitserve.planner.expert_load import Counts
from splitserve.planner.experts import place_experts
from splitserve.planner.footprint import Footprint
from splitserve.planner.stages import balance_stages

# Without --max-model-len, a cache that holds fewer tokens than this is of no use.
_LEAST_TOKENS = 4096
# Each sliding-window pool has this many blocks for the rows that pad a graph.
_WINDOW_PADDING_BLOCKS = 1


@dataclass(frozen=True)
class RankPlan:
    layers: range
    weight_bytes: int
    workspace_bytes: int
    communication_bytes: int
    # The rank's piece of one block of the full cache group.
    block_bytes: int
    # Its piece of all the sliding-window pools, whose sizes do not depend on the free memory.
    window_bytes: int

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
    # The blocks that each replica's sequences can be given, by cache group.
    blocks: dict[str, int]
    # Why the plan does not fit. The full group then has no blocks.
    problem: str | None = None

    @property
    def config(self) -> ModelConfig:
        return self.footprint.config

    @property
    def engine_config(self) -> EngineConfig:
        """The settings, with the backend's defaults applied."""
        return self.footprint.engine_config

    @property
    def backend(self) -> Backend:
        return self.footprint.backend

    @property
    def layout(self) -> Layout:
        return self.footprint.layout

    @property
    def usable_bytes(self) -> int:
        return self.backend.usable_bytes(self.engine_config)

    def padding_blocks(self, group: str) -> int:
        """The blocks at the end of a group's pool, to which a graph's padding rows write."""
        if group != FULL:
            return _WINDOW_PADDING_BLOCKS
        return 1 if self.backend.pads_graphs(self.engine_config) else 0

    def shard(self, coords: RankCoords, expert_load: Counts) -> ModelShard:
        """The layers that a rank holds, and where their experts go under a recorded load."""
        layers = self.ranks[coords.rank].layers
        even_load = [0] * self.config.n_routed_experts
        slots = self.footprint.expert_slots
        placements = {
            layer: place_experts(expert_load.get(layer, even_load), self.layout.ep, slots)
            for layer in filter(self.config.has_experts, layers)
        }
        return ModelShard(coords, layers, placements)


def why_illegal(config: ModelConfig, layout: Layout) -> str | None:
    """The reason that a layout cannot divide a model, whatever memory there is."""
    if layout.stage_ranks % layout.ep:
        return f"ep={layout.ep} does not divide the {layout.stage_ranks} ranks of a stage (dp x tp)"
    if config.num_attention_heads % layout.tp:
        return f"tp={layout.tp} does not divide the {config.num_attention_heads} attention heads"
    if layout.pp > config.num_hidden_layers:
        return f"pp={layout.pp} is more than the {config.num_hidden_layers} layers"
    split_widths = [config.vocab_size, config.intermediate_size, config.shared_size]
    if any(0 < width < layout.tp for width in split_widths):
        return f"tp={layout.tp} leaves a rank no part of a layer"
    slices = layout.expert_slices
    if config.expert_layers and slices > config.moe_intermediate_size:
        return f"an expert cannot be cut into {slices} slices (dp x tp / ep)"
    alignment = (
        QUANTISED_FORMATS[config.expert_format].input_alignment if config.expert_format else 1
    )
    if alignment > 1 and config.moe_intermediate_size % (alignment * slices):
        name = str(config.expert_format).upper()
        return f"{slices} slices (dp x tp / ep) cut an {name} expert inside its blocks"
    return config.why_not_split(layout.tp)


def make_plan(
    config: ModelConfig, layout: Layout, engine_config: EngineConfig, backend: Backend
) -> Plan:
    """The layout must be legal. If the backend's default step does not fit, a small one may."""
    plan = _plan_for(config, layout, engine_config, backend)
    has_default_step = engine_config.max_num_batched_tokens is None
    if plan.problem and has_default_step and plan.engine_config.step_tokens > SMALL_STEP_TOKENS:
        smaller = replace(engine_config, max_num_batched_tokens=SMALL_STEP_TOKENS)
        return _plan_for(config, layout, smaller, backend)
    return plan


def able_to_decode(plan: Plan) -> Plan:
    """A prefill worker's plan, with its steps and its cache, and with decode's graphs too."""
    tokens = plan.blocks[FULL] * plan.cache.block_size * plan.layout.dp
    engine_config = replace(
        plan.engine_config.for_role("decode"),
        kv_cache_tokens=tokens,
        max_num_batched_tokens=plan.engine_config.step_tokens,
    )
    return _plan_for(plan.config, plan.layout, engine_config, plan.backend)


def _plan_for(
    config: ModelConfig, layout: Layout, engine_config: EngineConfig, backend: Backend
) -> Plan:
    check_can_quantise(config, engine_config.quantization)
    engine_config = backend.with_defaults(engine_config, layout)
    config = config.with_speculation(engine_config)
    footprint = Footprint(config, layout, engine_config, backend)
    spec = config.cache_spec(engine_config.cache_dtype(config.dtype), engine_config.block_size)
    window_blocks = _window_blocks(spec, engine_config, layout)
    plan = Plan(
        footprint=footprint,
        cache=spec,
        context_length=config.context_length(engine_config.max_model_len),
        ranks=_rank_plans(footprint, spec, window_blocks),
        blocks={FULL: 0, **window_blocks},
    )
    return _with_full_group(plan)


def _with_full_group(plan: Plan) -> Plan:
    """Sizes the full cache group by the rank that has the least room left for it."""
    engine_config = plan.engine_config
    block_size = engine_config.block_size
    rooms = [
        (plan.usable_bytes - rank.fixed_bytes) // rank.block_bytes - plan.padding_blocks(FULL)
        for rank in plan.ranks
    ]
    room = min(rooms)
    if engine_config.kv_cache_tokens:
        least = blocks_for(ceil_div(engine_config.kv_cache_tokens, plan.layout.dp), block_size)
        blocks = least
    else:
        least_tokens = engine_config.max_model_len or min(plan.context_length, _LEAST_TOKENS)
        least = blocks_for(least_tokens, block_size)
        ever_needed = engine_config.max_num_seqs * blocks_for(plan.context_length, block_size)
        blocks = max(least, plan.backend.default_cache_blocks(room, ever_needed))
    if room < least:
        return replace(plan, problem=_why_too_large(plan, rooms.index(room), least, room))
    return replace(plan, blocks=plan.blocks | {FULL: blocks})


def _window_blocks(spec: CacheSpec, engine_config: EngineConfig, layout: Layout) -> dict[str, int]:
    """Each window has room for every sequence, and for a quarter as many cached prefixes."""
    sequences = engine_config.max_num_seqs
    prefixes = max(4, sequences // 4)
    return {
        group.name: WindowBudget.of(group, engine_config, layout.pp).blocks(sequences + prefixes)
        for group in spec.sliding
    }


def _stages(footprint: Footprint) -> list[range]:
    """Cuts the layers so that the stages' weights are as even as they can be."""
    config = footprint.config
    # Where a split is uneven, the first rank has the larger share.
    largest = RankCoords(footprint.layout, 0)
    sizes = footprint.layers(largest, range(config.layer_count))
    if config.uses_mtp:
        # The MTP layer stays with the head, and needs the embedding too.
        mtp_layer = sizes.pop()
        sizes[-1] += mtp_layer + footprint.embedding(largest)
    sizes[0] += footprint.embedding(largest)
    sizes[-1] += footprint.head(largest)
    stages = balance_stages(sizes, footprint.layout.pp)
    stages[-1] = range(stages[-1].start, config.layer_count)
    return stages


def _rank_plans(
    footprint: Footprint, spec: CacheSpec, window_blocks: dict[str, int]
) -> list[RankPlan]:
    layout = footprint.layout
    communication_bytes = footprint.communication()
    stages = _stages(footprint)
    plans = []
    for rank in range(layout.ranks):
        coords = RankCoords(layout, rank)
        layers = stages[coords.stage]
        window_bytes = sum(
            len(group.piece(layers)) * (window_blocks[group.name] + _WINDOW_PADDING_BLOCKS)
            for group in spec.sliding
        )
        plans.append(
            RankPlan(
                layers=layers,
                weight_bytes=footprint.weights(coords, layers),
                workspace_bytes=footprint.workspace(coords),
                communication_bytes=communication_bytes,
                block_bytes=spec.full.held_bytes(layers, spec.head_share(layout.tp, 0)),
                window_bytes=window_bytes,
            )
        )
    return plans


def _why_too_large(plan: Plan, index: int, least_blocks: int, room: int) -> str:
    engine_config = plan.engine_config
    rank = plan.ranks[index]
    cache_bytes = least_blocks * rank.block_bytes
    windows = ""
    if rank.window_bytes:
        sequences = f"--max-num-seqs {engine_config.max_num_seqs}"
        windows = f", {readable(rank.window_bytes)} for the sliding windows of {sequences}"
    problem = (
        f"rank {index} needs {readable(rank.weight_bytes)} for weights, "
        f"{readable(rank.workspace_bytes)} of workspace, {readable(rank.communication_bytes)} for "
        f"communication{windows} and {readable(cache_bytes)} to cache "
        f"{least_blocks * engine_config.block_size:,} tokens, "
        f"but {plan.backend.describe_usable_bytes(engine_config)}"
    )
    if room > 0:
        tokens = room * engine_config.block_size
        if engine_config.kv_cache_tokens:
            return f"{problem}. Use at most --kv-cache-tokens {tokens * plan.layout.dp}"
        return f"{problem}. Use at most --max-model-len {tokens}"
    return problem
