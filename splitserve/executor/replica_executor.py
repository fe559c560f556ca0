"""A replica's ranks. The first decides, and all of them run the same calls in the same order."""

import asyncio
import contextlib
import logging
import pickle
import threading
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from functools import partial
from itertools import count
from multiprocessing.connection import Connection, wait
from typing import Any, Concatenate, ParamSpec, TypeVar

from splitserve.engine.executor import ExecutorTraits
from splitserve.engine.sampling_params import Samples
from splitserve.engine.step import Chunk
from splitserve.executor.batches import shape_of
from splitserve.executor.block_copies import BlockCopier
from splitserve.executor.lockstep import Lockstep
from splitserve.executor.rank import Rank, StepResult
from splitserve.executor.step_codec import StepDecoder, StepEncoder
from splitserve.kvcache.tiers.tier import Bytes, Rows
from splitserve.kvtransfer.endpoint import ReadResult, Source
from splitserve.kvtransfer.transport import TransferError, is_over_tcp, uncancellable_future

log = logging.getLogger(__name__)

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class RankError(Exception):
    """A rank failed outside a step. This holds only text, as not every error can be pickled."""


class ReplicaExecutor:
    """Runs on a replica's first rank, and calls each method of `Rank` on all of them.

    Results are listed stage by stage, then by tensor-parallel index. A link that breaks leaves its
    calls unanswered, because the watchdog is about to stop the worker.
    """

    def __init__(
        self,
        own_rank: Rank,
        links: list[Connection],
        tp: int,
        sources: list[Source],
        traits: ExecutorTraits,
        lockstep: Lockstep | None,
        max_num_seqs: int,
        copier: BlockCopier,
    ) -> None:
        self.sources = sources
        self.traits = traits
        self.late_compiles = 0
        self._own_rank = own_rank
        self._links = links
        self._tp = tp
        # So many neighbouring ranks hold the same bytes. If all of a stage's do, they share reads.
        self._copies = tp // sources[0].heads.shares
        self._shares_reads = tp > 1 and self._copies == tp
        self._copier = copier
        self._lockstep = lockstep
        self._encoder = StepEncoder(max_num_seqs)
        self._call_ids = count()
        self._unanswered: dict[tuple[int, Connection], Future[Any]] = {}
        if links:
            threading.Thread(target=self._collect_replies, name="replies", daemon=True).start()

    @property
    def peers_need_step(self) -> bool:
        return self._lockstep is not None and self._lockstep.peers_need_step

    def when_peers_need_step(self, callback: Callable[[], None]) -> None:
        if self._lockstep:
            self._lockstep.on_peers_need_step = callback

    async def start(self, chunks: list[Chunk]) -> asyncio.Future[Samples] | None:
        shape = shape_of(chunks)
        if self._lockstep:
            shape = await self._lockstep.agree(shape)
        if not shape.tokens:
            return None
        replies = []
        if self._links:
            replies = self._call_others(Rank.step, self._encoder.encode(chunks), shape)
        results = _gathered([_call(partial(self._own_rank.step, chunks, shape), "step"), *replies])
        return asyncio.ensure_future(self._samples(results))

    async def checksums(self, group: str, blocks: list[int]) -> list[int]:
        return (await self._checksums_of_each_copy(group, blocks))[0]

    async def read(
        self, group: str, sources: list[Source], theirs: list[int], ours: list[int]
    ) -> ReadResult:
        with _failing_the_transfer():
            reads = await self._call_all(Rank.read_share, group, sources, theirs, ours)
            # Only now is it known that every rank has its share, so none can wait for a lender
            # inside the collective.
            if self._shares_reads:
                await self._call_all(Rank.exchange_shares, group, ours)
        return ReadResult(
            checksums=await self._checksums_of_each_copy(group, ours),
            # The slowest lane is reported, as the whole read waits for it.
            transport=max((read.transport for read in reads), key=is_over_tcp),
            nbytes=sum(read.nbytes for read in reads),
        )

    def allocate_host(self, size: int) -> Bytes:
        return self._copier.allocate_host(size)

    async def copy_out(self, group: str, blocks: list[int], rows: Rows) -> list[int]:
        await asyncio.wrap_future(self._copier.copy_out(group, blocks, rows))
        return await self.checksums(group, blocks)

    async def copy_in(self, group: str, blocks: list[int], rows: Rows) -> list[list[int]]:
        await asyncio.wrap_future(self._copier.copy_in(group, blocks, rows))
        if self._shares_reads:
            with _failing_the_transfer():
                await self._call_all(Rank.spread_from_first, group, blocks)
        return await self._checksums_of_each_copy(group, blocks)

    async def expert_counts(self) -> dict[int, list[int]]:
        stages = (await self._call_all(Rank.expert_counts))[:: self._tp]
        return {layer: counts for stage in stages for layer, counts in stage.items()}

    async def _checksums_of_each_copy(self, group: str, blocks: list[int]) -> list[list[int]]:
        with _failing_the_transfer():
            terms = await self._call_all(Rank.checksums, group, blocks)
        return [_add_pieces(terms[copy :: self._copies]) for copy in range(self._copies)]

    async def _samples(self, pending: asyncio.Future[list[StepResult]]) -> Samples:
        results = await pending
        self.late_compiles = sum(result.late_compiles for result in results)
        # The first rank of the last stage always has the sampled tokens.
        return results[-self._tp].samples

    def _call_all(
        self,
        method: Callable[Concatenate[Rank, Arguments], Future[Result]],
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> asyncio.Future[list[Result]]:
        """If any rank fails, this raises RankError, but only once every rank has answered."""
        replies = self._call_others(method, *arguments, **keywords) if self._links else []
        own_reply = _call(partial(method, self._own_rank, *arguments, **keywords), method.__name__)
        return _gathered([own_reply, *replies])

    def _call_others(
        self, method: Callable[..., object], *arguments: object, **keywords: object
    ) -> list[Future[Any]]:
        call_id = next(self._call_ids)
        message = pickle.dumps((call_id, method, arguments, keywords))
        replies = []
        for link in self._links:
            reply = uncancellable_future()
            self._unanswered[call_id, link] = reply
            replies.append(reply)
            with contextlib.suppress(OSError):
                link.send_bytes(message)
        return replies

    def _collect_replies(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                for link in wait(self._links):
                    assert isinstance(link, Connection)
                    call_id, result = link.recv()
                    self._unanswered.pop((call_id, link)).set_result(result)


def follow(rank: Rank, link: Connection) -> None:
    """Runs the first rank's calls on one of the others, until their link breaks."""
    sending = threading.Lock()
    decoder = StepDecoder()

    def reply(call_id: int, result: Future[Any]) -> None:
        with sending, contextlib.suppress(OSError):
            link.send((call_id, result.result()))

    with contextlib.suppress(EOFError, OSError):
        while True:
            call_id, method, arguments, keywords = link.recv()
            if method is Rank.step:
                encoded, shape = arguments
                arguments = (decoder.decode(encoded), shape)
            outcome = _call(partial(method, rank, *arguments, **keywords), method.__name__)
            outcome.add_done_callback(partial(reply, call_id))


def _call(method: Callable[[], Future[Result]], name: str) -> Future[Result | RankError]:
    """Calls a method of `Rank`. Any failure becomes its result, so that the caller hears of it."""
    outcome: Future[Result | RankError] = uncancellable_future()

    def fail(error: BaseException) -> None:
        if isinstance(error, TransferError):
            outcome.set_result(RankError(str(error)))
        else:
            log.error("A rank failed in %s.", name, exc_info=error)
            outcome.set_result(RankError(f"a rank failed in {name}: {error!r}"))

    def conclude(call: Future[Result]) -> None:
        if error := call.exception():
            fail(error)
        else:
            outcome.set_result(call.result())

    try:
        method().add_done_callback(conclude)
    except Exception as error:
        fail(error)
    return outcome


def _gathered(replies: list[Future[Any]]) -> asyncio.Future[list[Any]]:
    outcomes = asyncio.gather(*map(asyncio.wrap_future, replies))
    return asyncio.ensure_future(_results(outcomes))


async def _results(pending: Awaitable[list[Any]]) -> list[Any]:
    outcomes = await pending
    for outcome in outcomes:
        if isinstance(outcome, RankError):
            raise outcome
    return outcomes


@contextlib.contextmanager
def _failing_the_transfer() -> Iterator[None]:
    try:
        yield
    except RankError as error:
        raise TransferError(str(error)) from None


def _add_pieces(terms: list[list[int]]) -> list[int]:
    """Adds each piece's terms of some blocks' checksums, wrapping as an int64 does."""
    return [(sum(block) + 2**63) % 2**64 - 2**63 for block in zip(*terms, strict=True)]
