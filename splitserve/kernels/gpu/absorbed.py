"""Launches MLA on the cache entries themselves. `source.absorbed` says how the keys are shared."""

from dataclasses import dataclass, field
from functools import cache
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from triton import next_power_of_2

from splitserve.kernels.gpu.entries import LOG2_E, cache_format, entry_arguments, padded
from splitserve.kernels.gpu.launch import CallSite, KernelLauncher, Stride, TensorForm, form_of
from splitserve.kernels.gpu.shares import MOST_PROGRAMS, shares_of
from splitserve.kernels.gpu.source import absorbed
from splitserve.kernels.gpu.targets import Target
from splitserve.kernels.interface import AttentionMetadata
from splitserve.kernels.sizes import ceil_div

# With fewer keys than this in a share, merging costs more than splitting gains.
_LEAST_SHARE_KEYS = 128
# Reading a query and writing its result take about as long as this many keys.
_QUERY_KEYS = 64
_SPLITS_MERGED_AT_ONCE = 8


class AbsorbedAttention:
    """Its calls must all go to one stream at a time, because they share scratch."""

    def __init__(self, launch: KernelLauncher, target: Target, device: torch.device) -> None:
        self._launch = launch
        self._target = target
        self._device = device
        self._launches = cache(self._bind)
        self._scratch = cache(self._new_scratch)

    def paged(
        self,
        q_latent: Tensor,
        q_rope: Tensor,
        cache: Tensor,
        metadata: AttentionMetadata,
        scale: float,
    ) -> Tensor:
        launches = self._launches_for(q_latent, q_rope, cache, scale, is_listed=False)
        # A step's layers share its metadata, so only the first of them plans.
        plan = launches.plans.get(metadata)
        if plan is None:
            plan = launches.plan(metadata.positions)
            launches.plans[metadata] = plan
        return launches.attend(
            q_latent,
            q_rope,
            cache,
            metadata.block_tables,
            metadata.sequence_of,
            metadata.positions,
            plan,
            lse=None,
        )

    def listed(
        self,
        q_latent: Tensor,
        q_rope: Tensor,
        cache: Tensor,
        slots: Tensor,
        counts: Tensor,
        scale: float,
    ) -> tuple[Tensor, Tensor]:
        launches = self._launches_for(q_latent, q_rope, cache, scale, is_listed=True)
        lse = q_latent.new_empty(q_latent.shape[:2], dtype=torch.float32)
        plan = launches.plan(counts)
        out = launches.attend(q_latent, q_rope, cache, slots, None, counts, plan, lse)
        return out, lse

    def _launches_for(
        self, q_latent: Tensor, q_rope: Tensor, cache: Tensor, scale: float, is_listed: bool
    ) -> "_Launches":
        _, heads, latent = q_latent.shape
        sizes = (heads, latent, q_rope.shape[2], cache.shape[1])
        return self._launches(
            form_of(q_latent), form_of(q_rope), form_of(cache), sizes, scale, is_listed
        )

    def _bind(
        self,
        q_latent: TensorForm,
        q_rope: TensorForm,
        cache: TensorForm,
        sizes: tuple[int, int, int, int],
        scale: float,
        is_listed: bool,
    ) -> "_Launches":
        heads, latent, rope, block_size = sizes
        is_fp8 = cache.dtype == torch.uint8
        tile, head_tiles, shares, split_rows = shares_of(self._target, heads, is_fp8)
        # A paged query comes with its position, which is one less than its number of keys.
        extra_keys = 0 if is_listed else 1
        plan = self._launch.bind(
            absorbed.plan_splits,
            programs=shares,
            EXTRA_KEYS=extra_keys,
            TILE_KEYS=tile.n,
            QUERY_TILES=ceil_div(_QUERY_KEYS, tile.n),
            LEAST_SHARE=ceil_div(_LEAST_SHARE_KEYS, tile.n),
            STEP=next_power_of_2(MOST_PROGRAMS + 1),
        )
        attend = self._launch.bind(
            absorbed.absorbed_attention,
            warps=tile.warps,
            stages=tile.stages,
            q_stride=Stride(q_latent.strides[0]),
            rope_stride=Stride(q_rope.strides[0]),
            scale=scale * LOG2_E,
            FORMAT=cache_format(self._target),
            EXTRA_KEYS=extra_keys,
            Q_HEAD_STRIDE=q_latent.strides[1],
            ROPE_HEAD_STRIDE=q_rope.strides[1],
            HEADS=heads,
            M=tile.m,
            N=tile.n,
            **entry_arguments(cache, block_size, latent, rope),
        )
        merge = self._launch.bind(
            absorbed.merge_splits,
            HEADS=heads,
            LATENT=latent,
            LATENT2=padded(latent),
            SPLITS=_SPLITS_MERGED_AT_ONCE,
        )
        parts, part_lse = self._scratch(split_rows, latent)
        return _Launches(plan, attend, merge, head_tiles, shares, rope > 0, parts, part_lse)

    def _new_scratch(self, rows: int, latent: int) -> tuple[Tensor, Tensor]:
        parts = torch.empty(rows, latent, dtype=torch.float32, device=self._device)
        return parts, parts.new_empty(rows)


@dataclass(frozen=True)
class _Launches:
    """The three kernels, bound for one form of the queries and the cache."""

    plan_site: CallSite
    attend_site: CallSite
    merge_site: CallSite
    head_tiles: int
    shares: int
    has_rope: bool
    # These hold the splits' results until they are merged.
    parts: Tensor
    part_lse: Tensor
    plans: WeakKeyDictionary[AttentionMetadata, Tensor] = field(default_factory=WeakKeyDictionary)

    def plan(self, lengths: Tensor) -> Tensor:
        plan = lengths.new_empty(self.shares + 1, absorbed.PLAN_COLUMNS.value)
        self.plan_site((1, 1, 1), lengths, lengths.shape[0], torch.empty_like(lengths), plan)
        return plan

    def attend(
        self,
        q_latent: Tensor,
        q_rope: Tensor,
        cache: Tensor,
        tables: Tensor,
        sequence_of: Tensor | None,
        lengths: Tensor,
        plan: Tensor,
        lse: Tensor | None,
    ) -> Tensor:
        tokens, heads, latent = q_latent.shape
        out = q_latent.new_empty(tokens, heads, latent)
        self.attend_site(
            (self.head_tiles, self.shares, 1),
            q_latent,
            # The kernel reads nothing of an empty `q_rope`, but still needs an address.
            q_rope if self.has_rope else q_latent,
            cache,
            tables,
            tables.stride(0),
            sequence_of,
            lengths,
            plan,
            self.parts,
            self.part_lse,
            out,
            lse,
        )
        most_split_contexts = min(tokens, self.shares - 1)
        self.merge_site((heads, most_split_contexts, 1), plan, self.parts, self.part_lse, out, lse)
        return out
