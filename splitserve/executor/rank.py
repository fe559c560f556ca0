"""One rank: its shard of the model, its cache and its transport, each with its own thread."""

import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import NamedTuple, TypeVar

from torch import Tensor

from splitserve.distributed.collectives import Collectives, PeerLostError
from splitserve.distributed.step_shape import StepShape
from splitserve.engine.sampling_params import Samples
from splitserve.engine.step import Chunk
from splitserve.executor.runner import ModelRunner
from splitserve.executor.watchdog import Activity, Watchdog
from splitserve.kvcache.spec import ALL_HEADS
from splitserve.kvtransfer.endpoint import Source
from splitserve.kvtransfer.mapping import plan_reads
from splitserve.kvtransfer.shares import exchange_shares, own_share, spread_from_first
from splitserve.kvtransfer.transport import Spans, TransferError, Transport, read_all

Result = TypeVar("Result")


class StepResult(NamedTuple):
    samples: Samples
    # The kernels that this rank has compiled while serving, since its start.
    late_compiles: int


class RankRead(NamedTuple):
    """What one rank has read from a lender."""

    transport: str
    nbytes: int


class Rank:
    """`ReplicaExecutor` calls the methods that return futures on every rank of a replica."""

    def __init__(self, runner: ModelRunner, transport: Transport, watchdog: Watchdog) -> None:
        self._runner = runner
        self._runtime = runner.model.kernels.runtime
        self._transport = transport
        self._watchdog = watchdog
        self._step_thread = ThreadPoolExecutor(1, "step", self._runtime.enter_thread)
        self._wait_thread = ThreadPoolExecutor(1, "wait", self._runtime.enter_thread)
        self._checksum_thread = ThreadPoolExecutor(1, "checksum", self._runtime.enter_thread)
        self._threads_in_step: set[int] = set()
        watchdog.watch_steps(self._activity)

    def step(self, chunks: list[Chunk], shape: StepShape) -> Future[StepResult]:
        """The future is done only once the step's cache entries are written."""
        if not self._runtime.is_asynchronous:
            return self._step_thread.submit(self._finish, partial(self._runner.run, chunks, shape))
        # One thread queues the next step on the device while another waits for this one.
        start = partial(self._runner.start, chunks, shape)
        started = self._step_thread.submit(self._guarded, start)
        return self._wait_thread.submit(lambda: self._finish(started.result()))

    def checksums(self, group: str, blocks: list[int]) -> Future[list[int]]:
        return self._checksum_thread.submit(self._runner.checksums, group, blocks)

    def expert_counts(self) -> Future[dict[int, list[int]]]:
        counts = self._runner.model.expert_counts()
        return self._checksum_thread.submit(
            lambda: {layer: tokens.tolist() for layer, tokens in counts.items()}
        )

    def read_share(
        self, group: str, sources: list[Source], theirs: list[int], ours: list[int]
    ) -> Future[RankRead]:
        """Fetches this rank's share of the blocks. It is done only once no byte can land."""
        coords = self._runner.model.coords
        cache = self._runner.cache
        block_bytes = cache.pools[group].shape[1]
        # A rank that has only some of the heads reads them from every block.
        share = list(range(len(ours)))
        if cache.heads == ALL_HEADS:
            share = own_share(len(ours), block_bytes, coords.layout.tp, coords.tp_index)
        planned = {}
        if share:
            their_share = [theirs[position] for position in share]
            our_share = [ours[position] for position in share]
            planned = self._plan_reads(group, sources, their_share, our_share)
        reads = [(sources[index].peer, spans) for index, spans in planned.items()]
        return read_all(
            self._transport, reads, lambda: RankRead(self._transport.name, len(share) * block_bytes)
        )

    def exchange_shares(self, group: str, blocks: list[int]) -> Future[None]:
        """Trades this rank's share of the blocks for those of the other tensor-parallel ranks."""
        return self._between_steps(exchange_shares, group, blocks)

    def spread_from_first(self, group: str, blocks: list[int]) -> Future[None]:
        return self._between_steps(spread_from_first, group, blocks)

    def _between_steps(
        self,
        exchange: Callable[[Tensor, list[int], Collectives], None],
        group: str,
        blocks: list[int],
    ) -> Future[None]:
        """Runs an exchange of blocks on the steps' thread and stream.

        Every rank is called in the same order, so all put it between the same two steps, and it
        cannot cross their collectives or graphs.
        """

        def start() -> Callable[[], None]:
            exchange(self._runner.cache.pools[group], blocks, self._runner.model.collectives)
            return self._runtime.fence()

        started = self._step_thread.submit(self._guarded, start)
        return self._wait_thread.submit(lambda: self._guarded(started.result()))

    def _plan_reads(
        self, group: str, sources: list[Source], theirs: list[int], ours: list[int]
    ) -> dict[int, Spans]:
        """The spans to read from each source, as offsets in whole cache regions."""
        cache = self._runner.cache
        try:
            held = [cache.spec.groups[group].runs(each.layers, each.heads) for each in sources]
        except (IndexError, ValueError, ZeroDivisionError):
            raise TransferError("the lender's ranks hold other layers than these") from None
        # Starting at different copies spreads the ranks' reads, and successive reads, evenly.
        first_copy = self._runner.model.coords.rank + theirs[0]
        planned = plan_reads(held, cache.runs(group), theirs, ours, first_copy)
        for index, spans in planned.items():
            spans[:, 0] += sources[index].offsets[group]
            spans[:, 1] += cache.offsets[group]
        return planned

    def _finish(self, collect: Callable[[], Samples]) -> StepResult:
        return StepResult(self._guarded(collect), self._runtime.late_compiles)

    def _guarded(self, work: Callable[[], Result]) -> Result:
        """Any failure stops the worker, as the other ranks would wait for this one for ever."""
        self._threads_in_step.add(threading.get_ident())
        try:
            return work()
        except PeerLostError as error:
            self._watchdog.lost_peer(error)
        except Exception as error:
            traceback.print_exc()
            self._watchdog.fail(f"failed in a step: {error!r}")
        finally:
            self._threads_in_step.remove(threading.get_ident())

    def _activity(self) -> Activity | None:
        if not self._threads_in_step:
            return None
        collectives = self._runner.model.collectives
        # A queued collective returns at once, so a rank that waits for its GPU may be waiting for
        # a peer.
        if self._runtime.queues_collectives and collectives.coords.layout.ranks > 1:
            return Activity(collectives.pulse, "its GPU or a collective")
        return Activity(collectives.pulse, collectives.waiting_in)
