"""How a cluster divides the model over its ranks."""

import re
from dataclasses import dataclass
from typing import Self

from splitserve.errors import UserError

MAX_RANKS = 4096

_TERM = re.compile(r"\s*(dp|tp|pp|ep)\s*=\s*([1-9][0-9]{0,5})\s*")


def split(total: int, parts: int, index: int) -> range:
    """One of `parts` consecutive runs, of which the first ones may be one longer."""
    size, longer = divmod(total, parts)
    start = index * size + min(index, longer)
    return range(start, start + size + (index < longer))


@dataclass(frozen=True)
class Layout:
    dp: int = 1  # attention replicas, each with its own requests and cache
    tp: int = 1  # ranks that split a replica's heads, dense layers and vocabulary
    pp: int = 1  # pipeline stages
    ep: int = 1  # groups of a stage's ranks that own different experts

    @classmethod
    def parse(cls, text: str) -> Self:
        sizes: dict[str, int] = {}
        for term in text.lower().split(","):
            if not (match := _TERM.fullmatch(term)) or match[1] in sizes:
                raise UserError(
                    f"{text!r} is not a layout. Give each of dp, tp, pp and ep at most once, "
                    "with a positive size, as in tp=8,pp=2."
                )
            sizes[match[1]] = int(match[2])
        layout = cls(**{"ep": sizes.get("dp", 1) * sizes.get("tp", 1)} | sizes)
        if layout.ranks > MAX_RANKS:
            raise UserError(f"{layout} has {layout.ranks:,} ranks; the most is {MAX_RANKS:,}.")
        return layout

    def __str__(self) -> str:
        defaults = {"dp": 1, "tp": 1, "pp": 1, "ep": self.stage_ranks}
        given = [f"{name}={size}" for name, size in vars(self).items() if size != defaults[name]]
        return ",".join(given) or "tp=1"

    @property
    def stage_ranks(self) -> int:
        return self.dp * self.tp

    @property
    def ranks(self) -> int:
        return self.stage_ranks * self.pp

    @property
    def expert_slices(self) -> int:
        """The ranks in an expert group, each of which has a slice of all its experts."""
        return self.stage_ranks // self.ep

    def rank(self, stage: int, replica: int, tp_index: int) -> int:
        return (stage * self.dp + replica) * self.tp + tp_index


@dataclass(frozen=True)
class RankCoords:
    """A rank's coordinates. Neighbours share the most: a replica's ranks, then a stage's."""

    layout: Layout = Layout()
    rank: int = 0

    @property
    def stage(self) -> int:
        return self.rank // self.layout.stage_ranks

    @property
    def replica(self) -> int:
        return self.rank // self.layout.tp % self.layout.dp

    @property
    def tp_index(self) -> int:
        return self.rank % self.layout.tp

    @property
    def expert_group(self) -> int:
        return self.rank % self.layout.stage_ranks // self.layout.expert_slices

    @property
    def is_first_stage(self) -> bool:
        return self.stage == 0

    @property
    def is_last_stage(self) -> bool:
        return self.stage == self.layout.pp - 1

    @property
    def leads(self) -> bool:
        """A replica's first rank schedules its steps."""
        return self.is_first_stage and self.tp_index == 0

    @property
    def replica_ranks(self) -> list[int]:
        layout = self.layout
        return [layout.rank(s, self.replica, t) for s in range(layout.pp) for t in range(layout.tp)]

    def tensor_share(self, total: int) -> range:
        return split(total, self.layout.tp, self.tp_index)

    def expert_share(self, total: int) -> range:
        return split(total, self.layout.expert_slices, self.rank % self.layout.expert_slices)
