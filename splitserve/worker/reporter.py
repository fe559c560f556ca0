"""Keeps a replica known to its routers, with its load and the blocks that it has cached."""

import asyncio
import logging
from collections.abc import AsyncIterator

import grpc

from splitserve.errors import UserError
from splitserve.rpc.server import open_channel
from splitserve.v1.registry_pb2 import JoinRequest, ModelText
from splitserve.v1.registry_pb2_grpc import RegistryStub
from splitserve.worker.replica import Replica

log = logging.getLogger(__name__)

_REPORT_GAP_SECONDS = 0.02
_RETRY_SECONDS = 0.25
_REFUSALS = (grpc.StatusCode.FAILED_PRECONDITION, grpc.StatusCode.UNAUTHENTICATED)


class _Link:
    """What one router has yet to be told."""

    def __init__(self) -> None:
        self.changes: dict[bytes, bool] = {}
        self.stale = asyncio.Event()
        self.is_open = True


class Reporter:
    def __init__(self, replica: Replica, text: ModelText) -> None:
        self.joined = asyncio.Event()
        self._replica = replica
        self._text = text
        self._pool = replica.engine.scheduler.pool
        self._links: dict[str, _Link] = {}
        replica.engine.on_change = self._note_change

    async def stay_joined(self, router: str) -> None:
        """Rejoins for ever. A refusal ends only a newcomer, or one stray worker that reached a
        restarted router first would stop all the others."""
        warned = False
        security = self._replica.security
        async with open_channel(router, security) as channel:
            while True:
                link = self._links[router] = _Link()
                try:
                    reports = self._reports(link)
                    async for _ in RegistryStub(channel).Join(reports, metadata=security.metadata):
                        self.joined.set()
                        warned = False
                except grpc.aio.AioRpcError as error:
                    is_refused = error.code() in _REFUSALS
                    if is_refused and not self.joined.is_set():
                        raise UserError(error.details()) from None
                    if not warned:
                        trouble = f"says: {error.details()}" if is_refused else "does not answer."
                        log.warning("The router at %s %s Trying on.", router, trouble)
                    warned = True
                link.is_open = False
                link.stale.set()
                await asyncio.sleep(_RETRY_SECONDS)

    def _note_change(self) -> None:
        changes = self._pool.take_changes()
        for link in self._links.values():
            link.changes |= changes
            link.stale.set()

    async def _reports(self, link: _Link) -> AsyncIterator[JoinRequest]:
        replica = self._replica
        yield JoinRequest(
            info=replica.info, text=self._text, load=replica.load(), stored=self._pool.names()
        )
        while await link.stale.wait() and link.is_open:
            link.stale.clear()
            changes, link.changes = link.changes, {}
            yield JoinRequest(
                load=replica.load(),
                stored=[name for name, stored in changes.items() if stored],
                evicted=[name for name, stored in changes.items() if not stored],
            )
            await asyncio.sleep(_REPORT_GAP_SECONDS)
