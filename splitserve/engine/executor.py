"""What the engine needs of whatever computes its steps."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from splitserve.engine.cost_model import TimedStep
from splitserve.engine.sampling_params import Samples
from splitserve.engine.step import Chunk


@dataclass(frozen=True)
class ExecutorTraits:
    """The facts about an executor that change how steps are scheduled."""

    # This many steps can be in flight, one in each stage.
    pipeline_stages: int = 1
    # Every rank knows the tokens that a step sampled, so a chunk may have a `pending_sample`.
    supports_overlap: bool = False
    # Launching a step takes long enough to need all of the step before to hide behind. Otherwise
    # a step is planned as late as is safe, so that a newcomer gets in sooner.
    plans_early: bool = True
    # It borrows the cores of the cluster's other workers while those are idle.
    shares_cores: bool = False
    # Sampled tokens come with the drafts of an MTP layer.
    uses_mtp: bool = False
    # These steps were timed while loading, and give the cost model its start.
    trial_steps: tuple[TimedStep, ...] = ()


class Executor(Protocol):
    @property
    def traits(self) -> ExecutorTraits: ...

    @property
    def peers_need_step(self) -> bool:
        """With DP attention, whether other replicas need this one to step even if it is idle."""

    def when_peers_need_step(self, callback: Callable[[], None]) -> None:
        """Has `callback` called on the event loop whenever `peers_need_step` turns true."""

    async def start(self, chunks: list[Chunk]) -> asyncio.Future[Samples] | None:
        """Returns once the step has begun, or None if no replica had anything to compute."""
