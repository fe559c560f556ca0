"""The variables by which torchrun, or splitserve's own launcher, gives a process its rank."""

import os
from dataclasses import dataclass
from typing import Self

from splitserve.errors import UserError
from splitserve.layout import Layout

RANK_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
# splitserve's launcher also passes rank 0 a listening socket for the ranks' store.
STORE_SOCKET_VARIABLE = "SPLITSERVE_STORE_SOCKET"


def has_rank() -> bool:
    """Whether a launcher has made this process one rank of a worker."""
    return all(os.environ.get(name, "").isdecimal() for name in RANK_VARIABLES)


@dataclass(frozen=True)
class RankEnvironment:
    rank: int
    world_size: int
    local_rank: int
    local_world_size: int

    @classmethod
    def read(cls, layout: Layout) -> Self:
        """A process that has no rank counts as the first, with all the others on its host."""
        if not has_rank():
            return cls(rank=0, world_size=layout.ranks, local_rank=0, local_world_size=layout.ranks)
        environment = cls(
            rank=int(os.environ["RANK"]),
            world_size=int(os.environ["WORLD_SIZE"]),
            local_rank=int(os.environ["LOCAL_RANK"]),
            local_world_size=int(os.environ["LOCAL_WORLD_SIZE"]),
        )
        if environment.world_size != layout.ranks:
            raise UserError(
                f"torchrun started {environment.world_size} ranks, but --layout {layout} has "
                f"{layout.ranks}. Make --nnodes x --nproc-per-node equal dp x tp x pp."
            )
        return environment

    @property
    def spans_hosts(self) -> bool:
        return self.local_world_size < self.world_size
