"""How a worker divides the model over its ranks."""

import re
from dataclasses import dataclass
from typing import Self

from splitserve.errors import UserError

MAX_RANKS = 4096

_TERM = re.compile(r"\s*(?P<name>dp|tp|pp|ep)\s*=\s*(?P<size>[1-9][0-9]{0,5})\s*")


def split(total: int, parts: int, index: int) -> range:
    """One of `parts` consecutive ranges that cover `total`. The first ones may be one longer."""
    size, longer_parts = divmod(total, parts)
    start = index * size + min(index, longer_parts)
    if index < longer_parts:
        size += 1
    return range(start, start + size)


@dataclass(frozen=True)
class Layout:
    # Data parallelism (DP attention): this many replicas each have their own requests and cache.
    dp: int = 1
    # Tensor parallelism: this many ranks split a replica's heads, dense layers and vocabulary.
    tp: int = 1
    # Pipeline parallelism: this many stages split the layers.
    pp: int = 1
    # Expert parallelism: a stage's ranks form this many groups, which hold different experts.
    ep: int = 1

    @classmethod
    def parse(cls, text: str) -> Self:
        """Reads a layout such as tp=8,pp=2. By default, ep is the number of ranks in a stage."""
        sizes: dict[str, int] = {}
        for term in text.lower().split(","):
            match = _TERM.fullmatch(term)
            if not match or match["name"] in sizes:
                raise UserError(
                    f"{text!r} is not a layout. Give each of dp, tp, pp and ep at most once, "
                    "with a positive size, as in tp=8,pp=2."
                )
            sizes[match["name"]] = int(match["size"])
        sizes.setdefault("ep", sizes.get("dp", 1) * sizes.get("tp", 1))
        layout = cls(**sizes)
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
    """A rank's place in a layout.

    Ranks that exchange the most are numbered closest together: a replica's tensor-parallel ranks
    are consecutive, and so are all of a stage's ranks.
    """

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
        return [
            self.layout.rank(stage, self.replica, tp_index)
            for stage in range(self.layout.pp)
            for tp_index in range(self.layout.tp)
        ]

    def tensor_share(self, total: int) -> range:
        """This rank's part of something that the tensor-parallel ranks divide, such as heads."""
        return split(total, self.layout.tp, self.tp_index)

    def expert_share(self, total: int) -> range:
        """This rank's slice of each expert in its expert group."""
        return split(total, self.layout.expert_slices, self.rank % self.layout.expert_slices)
