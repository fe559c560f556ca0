"""One rank: its share of the model, its cache and its transport, each with its own thread."""

import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeVar

from splitserve.distributed.collectives import PeerLostError
from splitserve.engine.sampling_params import Token
from splitserve.engine.sequence import Chunk
from splitserve.executor.runner import ModelRunner
from splitserve.executor.watchdog import Activity, Watchdog
from splitserve.kernels.cpu.core_lending import CoreLending
from splitserve.kvtransfer.mapping import plan_reads
from splitserve.kvtransfer.transport import Peer, TransferError, Transport, uncancellable_future
from splitserve.models.batch import StepShape

Result = TypeVar("Result")


@dataclass(frozen=True)
class Source:
    peer: Peer
    layers: range
    window_offset: int  # of the window's blocks, in its memory


@dataclass(frozen=True)
class Delivery:
    checksums: list[int]  # this rank's terms
    transport: str
    failure: str | None = None


class StepResult(NamedTuple):
    tokens: list[Token | None]
    late_compiles: int  # so far


class Rank:
    """The methods that return futures are those that a replica's first rank calls on all."""

    def __init__(
        self,
        runner: ModelRunner,
        transport: Transport,
        watchdog: Watchdog,
        neighbours: CoreLending | None = None,
    ) -> None:
        self._neighbours = neighbours
        self._runner = runner
        self._transport = transport
        self._watchdog = watchdog
        self._steps = ThreadPoolExecutor(1, "step", runner.enter_thread)
        self._waits = ThreadPoolExecutor(1, "wait", runner.enter_thread)
        self._chores = ThreadPoolExecutor(1, "checksum", runner.enter_thread)
        self._at_work: set[int] = set()
        watchdog.activity = self._activity

    def step(self, chunks: list[Chunk], step_shape: StepShape) -> Future[StepResult]:
        """It ends only once the step's cache entries are written."""
        runner = self._runner

        def finish(collect: Callable[[], list[Token | None]]) -> StepResult:
            return StepResult(self._guarded(collect), runner.late_compiles)

        def run() -> list[Token | None]:
            others = self._neighbours
            with others.stepping(not step_shape.has_prompts) if others else nullcontext():
                return runner.run(chunks, step_shape)

        if not runner.is_asynchronous:
            return self._steps.submit(finish, run)
        # One thread queues the next step while another waits for this one.
        started = self._steps.submit(self._guarded, partial(runner.start, chunks, step_shape))
        return self._waits.submit(lambda: finish(started.result()))

    def checksums(self, blocks: list[int], is_window: bool) -> Future[list[int]]:
        return self._chores.submit(self._runner.checksums, blocks, is_window)

    def expert_counts(self) -> Future[dict[int, list[int]]]:
        counts = self._runner.model.expert_counts()
        return self._chores.submit(lambda: {layer: n.tolist() for layer, n in counts.items()})

    def read(
        self, sources: list[Source], theirs: list[int], ours: list[int], is_window: bool
    ) -> Future[Delivery]:
        """Fetches this rank's piece of the blocks. Ends only once no byte can land."""
        cache, coords = self._runner.cache, self._runner.model.coords
        delivery: Future[Delivery] = uncancellable_future()
        try:
            wanted, *held = (
                cache.piece(is_window, layers)
                for layers in (cache.layers, *(s.layers for s in sources))
            )
            plans = plan_reads(held, wanted, theirs, ours, coords.rank + theirs[0])
        except (TransferError, IndexError):
            delivery.set_result(Delivery([], "", "the prefill ranks hold other layers than these"))
            return delivery
        for i in plans if is_window else ():
            plans[i][:, :2] += sources[i].window_offset, cache.memory.nbytes
        reads = [self._transport.read(sources[i].peer, spans) for i, spans in plans.items()]

        def conclude() -> None:  # on the one chore thread, so only one call gets past the check
            if delivery.done() or not all(read.done() for read in reads):
                return
            failure = next((str(error) for read in reads if (error := read.exception())), None)
            sums = [] if failure else self._runner.checksums(ours, is_window)
            delivery.set_result(Delivery(sums, self._transport.name, failure))

        for read in reads:
            read.add_done_callback(lambda _: self._chores.submit(conclude))
        return delivery

    def _guarded(self, work: Callable[[], Result]) -> Result:
        self._at_work.add(threading.get_ident())
        try:
            return work()
        except PeerLostError as error:
            self._watchdog.lost_peer(error)
        except Exception as error:  # the other ranks would wait for this one for ever
            traceback.print_exc()
            self._watchdog.fail(f"failed in a step: {error!r}")
        finally:
            self._at_work.remove(threading.get_ident())

    def _activity(self) -> Activity:
        collectives = self._runner.model.collectives
        # NCCL's calls return at once, so a rank that waits for its GPU may be waiting for a peer.
        may_be_a_peer = self._runner.device.type == "cuda" and collectives.coords.layout.ranks > 1
        waiting_in = "its GPU or a collective" if may_be_a_peer else collectives.waiting_in
        return (collectives.pulse, waiting_in) if self._at_work else None
