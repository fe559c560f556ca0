"""Keeps a replica known to its routers, with its load and the blocks that it has cached."""

import asyncio
import logging
from collections.abc import AsyncIterator

import grpc

from splitserve.config import WorkerConfig
from splitserve.engine.engine import Engine
from splitserve.errors import UserError
from splitserve.kvcache.places import MEMORY, UnsentChanges, snapshot_report
from splitserve.kvtransfer.tiers import Tiers
from splitserve.rpc.channels import open_channel
from splitserve.v1.registry_pb2 import JoinRequest
from splitserve.v1.registry_pb2_grpc import RegistryStub
from splitserve.worker.service import WorkerService

log = logging.getLogger(__name__)

_REPORT_GAP_SECONDS = 0.02
# A long step brings no news, so the time that is left of it is reported this often.
_LONG_STEP_SECONDS = 0.1
# Steps that only decode bring little news, and each report takes CPU time from a lone stream.
_QUIET_SECONDS = 0.2
_RETRY_SECONDS = 0.25
_REFUSALS = (grpc.StatusCode.FAILED_PRECONDITION, grpc.StatusCode.UNAUTHENTICATED)


class _Backlog:
    """What one router has yet to be told."""

    def __init__(self) -> None:
        self.changes = UnsentChanges()
        self.has_news = asyncio.Event()
        self.is_open = True

    def close(self) -> None:
        self.is_open = False
        self.has_news.set()


class Reporter:
    def __init__(
        self, config: WorkerConfig, worker: WorkerService, engine: Engine, tiers: Tiers
    ) -> None:
        self.joined = asyncio.Event()
        self._config = config
        self._worker = worker
        self._engine = engine
        self._tiers = tiers
        self._backlogs: dict[str, _Backlog] = {}
        self._last_activity: object = None
        self._quiet_report: asyncio.TimerHandle | None = None
        engine.observe(self._note_step)
        tiers.observe(self._note_changes)

    def report_soon(self) -> None:
        if self._quiet_report:
            self._quiet_report.cancel()
            self._quiet_report = None
        for backlog in self._backlogs.values():
            backlog.has_news.set()

    async def stay_joined(self, router: str) -> None:
        """Joins a router, and joins it again whenever the call ends.

        A refusal stops only a worker that has never joined. Otherwise one stray worker that
        reached a restarted router first would stop all the others.
        """
        security = self._config.security
        has_warned = False
        async with open_channel(router, security, self._config.timeouts) as channel:
            while True:
                backlog = _Backlog()
                self._backlogs[router] = backlog
                try:
                    reports = self._reports(backlog)
                    async for _ in RegistryStub(channel).Join(reports, metadata=security.metadata):
                        self.joined.set()
                        has_warned = False
                except grpc.aio.AioRpcError as error:
                    is_refused = error.code() in _REFUSALS
                    if is_refused and not self.joined.is_set():
                        raise UserError(error.details()) from None
                    # A worker that is leaving may well outlive its router.
                    if not (has_warned or self._worker.load().draining):
                        trouble = f"says: {error.details()}" if is_refused else "does not answer."
                        log.warning("The router at %s %s Trying on.", router, trouble)
                    has_warned = True
                finally:
                    backlog.close()
                await asyncio.sleep(_RETRY_SECONDS)

    def _note_step(self, changes: dict[bytes, bool]) -> None:
        activity = self._engine.activity()
        if changes or activity != self._last_activity:
            self._last_activity = activity
            self._note_changes(MEMORY, changes)
        elif not self._quiet_report:
            loop = asyncio.get_running_loop()
            self._quiet_report = loop.call_later(_QUIET_SECONDS, self.report_soon)

    def _note_changes(self, place: str, changes: dict[bytes, bool]) -> None:
        for backlog in self._backlogs.values():
            backlog.changes.add(place, changes)
        self.report_soon()

    async def _reports(self, backlog: _Backlog) -> AsyncIterator[JoinRequest]:
        """The first report is a snapshot, and the others have the changes since the last."""
        first = snapshot_report(
            {MEMORY: self._engine.cached_hashes()} | self._tiers.reported_hashes()
        )
        first.info.CopyFrom(self._worker.info)
        first.text.CopyFrom(self._worker.text)
        first.load.CopyFrom(self._worker.load())
        yield first
        del first
        while await backlog.has_news.wait() and backlog.is_open:
            backlog.has_news.clear()
            report = backlog.changes.take_report()
            load = self._worker.load()
            report.load.CopyFrom(load)
            yield report
            if load.step_seconds_left > _LONG_STEP_SECONDS:
                asyncio.get_running_loop().call_later(_LONG_STEP_SECONDS, backlog.has_news.set)
            await asyncio.sleep(_REPORT_GAP_SECONDS)
