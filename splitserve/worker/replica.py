"""An attention replica: what its gRPC service and its reports to routers work with."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field

from splitserve.engine.engine import Engine
from splitserve.errors import InvalidRequestError
from splitserve.limits import check_token_ids
from splitserve.v1.common_pb2 import BlockCounts, ExpertCounts, WorkerCounters
from splitserve.v1.registry_pb2 import ReplicaInfo, ReplicaLoad
from splitserve.v1.worker_pb2 import CountExpertsRequest
from splitserve.v1.worker_pb2_grpc import WorkerServicer
from splitserve.worker.team import Team


@dataclass
class Replica:
    info: ReplicaInfo
    engine: Engine
    team: Team
    transport: str  # what carried the latest hand-off
    counters: WorkerCounters = field(default_factory=WorkerCounters)

    def load(self) -> ReplicaLoad:
        scheduler = self.engine.scheduler
        self.counters.computed_tokens = scheduler.computed_tokens
        self.counters.preemptions = scheduler.preemptions
        return ReplicaLoad(
            running=len(scheduler.active),
            waiting=len(scheduler.waiting),
            kv_blocks=BlockCounts(**asdict(scheduler.pool.counts())),
            transport=self.transport,
            counters=self.counters,
        )

    def check_fits(self, tokens: Sequence[int], room: int) -> None:
        """A sequence that can never get its blocks would hold up all behind it."""
        if not tokens or len(tokens) + room > self.info.max_model_len:
            raise InvalidRequestError(
                f"{len(tokens)} tokens and {room} more do not fit this worker, which takes "
                f"1 to {self.info.max_model_len}."
            )
        check_token_ids(tokens, self.info.vocab_size, "prompt")


class WorkerService(WorkerServicer):
    def __init__(self, replica: Replica) -> None:
        self._team = replica.team

    async def CountExperts(self, request: CountExpertsRequest, context: object) -> ExpertCounts:
        counts = await self._team.expert_counts()
        return ExpertCounts(layers={i: ExpertCounts.Layer(tokens=n) for i, n in counts.items()})
