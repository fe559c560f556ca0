"""A replica's ranks. The first decides, and all of them run the same calls in the same order."""

import asyncio
import contextlib
import pickle
import threading
from concurrent.futures import Future
from functools import partial
from itertools import count
from multiprocessing.connection import Connection, wait
from typing import Any

from splitserve.engine.engine import Answers
from splitserve.engine.sampling_params import Token
from splitserve.engine.sequence import Chunk
from splitserve.executor.batches import shape_of
from splitserve.executor.lockstep import Lockstep
from splitserve.executor.rank import Delivery, Rank, Source, StepResult
from splitserve.kvtransfer.transport import TransferError, uncancellable_future


class ReplicaExecutor:
    """The first rank's view. Results are listed stage by stage, then by tensor-parallel index.

    A link that breaks leaves its calls unanswered, as the watchdog is about to stop the worker.
    """

    def __init__(
        self,
        own: Rank,
        links: list[Connection],
        tp: int,
        sources: list[Source],
        lockstep: Lockstep | None,
    ) -> None:
        self.sources = sources
        self.late_compiles = 0
        self._own = own
        self._links = links
        self._tp = tp
        self._lockstep = lockstep
        self._numbers = count()
        self._unanswered: dict[tuple[int, Connection], Future[Any]] = {}
        if links:
            threading.Thread(target=self._collect, name="team", daemon=True).start()

    @property
    def is_awaited(self) -> bool:
        return self._lockstep is not None and self._lockstep.is_awaited

    async def start(self, chunks: list[Chunk]) -> Answers | None:
        step_shape = shape_of(chunks)
        if self._lockstep:
            step_shape = await self._lockstep.agree(step_shape)
        if not step_shape.tokens:
            return None
        return asyncio.ensure_future(self._answers(self._call("step", chunks, step_shape)))

    async def checksums(self, blocks: list[int], is_window: bool) -> list[int]:
        return self._whole_checksums(await self._call("checksums", blocks, is_window))[0]

    async def read(
        self, sources: list[Source], theirs: list[int], ours: list[int], is_window: bool
    ) -> tuple[list[list[int]], str]:
        """The checksums of each tensor-parallel copy, and the transport's name."""
        deliveries: list[Delivery] = await self._call("read", sources, theirs, ours, is_window)
        if failure := next((d.failure for d in deliveries if d.failure), None):
            raise TransferError(failure)
        return self._whole_checksums([d.checksums for d in deliveries]), deliveries[0].transport

    async def expert_counts(self) -> dict[int, list[int]]:
        stages = (await self._call("expert_counts"))[:: self._tp]
        return {layer: counts for stage in stages for layer, counts in stage.items()}

    async def _answers(self, results: asyncio.Future[list[StepResult]]) -> list[Token | None]:
        steps = await results
        self.late_compiles = sum(step.late_compiles for step in steps)
        return steps[-self._tp].tokens  # the last stage's first rank

    def _whole_checksums(self, terms: list[list[int]]) -> list[list[int]]:
        return [
            [
                (sum(block) + 2**63) % 2**64 - 2**63
                for block in zip(*terms[i :: self._tp], strict=True)
            ]
            for i in range(self._tp)
        ]

    def _call(self, method: str, *arguments: Any) -> asyncio.Future[list[Any]]:
        number, theirs = next(self._numbers), []
        message = pickle.dumps((number, method, arguments)) if self._links else b""
        for link in self._links:
            theirs.append(self._unanswered.setdefault((number, link), uncancellable_future()))
            with contextlib.suppress(OSError):
                link.send_bytes(message)
        ours = getattr(self._own, method)(*arguments)
        return asyncio.gather(*map(asyncio.wrap_future, [ours, *theirs]))

    def _collect(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                for link in wait(self._links):
                    assert isinstance(link, Connection)
                    number, result = link.recv()
                    self._unanswered.pop((number, link)).set_result(result)


def follow(own: Rank, link: Connection) -> None:
    """What every other rank does, until its link breaks."""
    sending = threading.Lock()

    def answer(number: int, result: Future[Any]) -> None:
        with sending, contextlib.suppress(OSError):
            link.send((number, result.result()))

    with contextlib.suppress(EOFError, OSError):
        while True:
            number, method, arguments = link.recv()
            getattr(own, method)(*arguments).add_done_callback(partial(answer, number))
