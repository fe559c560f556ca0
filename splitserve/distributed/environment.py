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
            return cls(0, layout.ranks, 0, layout.ranks)
        environment = cls(*(int(os.environ[name]) for name in RANK_VARIABLES))
        if environment.world_size != layout.ranks:
            raise UserError(
                f"torchrun started {environment.world_size} ranks, but --layout {layout} has "
                f"{layout.ranks}. Make --nnodes x --nproc-per-node equal dp x tp x pp."
            )
        return environment

    @property
    def spans_hosts(self) -> bool:
        return self.local_world_size < self.world_size
