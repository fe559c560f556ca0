"""The Registry service, which takes workers' reports.

A replica opens one Join call, and is a member for as long as that lasts. Its first report describes
it and lists its cached blocks, and each later one has its load and what has changed in its cache.
"""

import logging
from collections.abc import AsyncIterator
from copy import deepcopy

import grpc

from splitserve.errors import UserError
from splitserve.kvcache.places import parts_of
from splitserve.router.membership import Membership
from splitserve.router.store import Member, Store
from splitserve.rpc.server import CallerGoneError, send
from splitserve.v1.registry_pb2 import JoinReply, JoinRequest
from splitserve.v1.registry_pb2_grpc import RegistryServicer

log = logging.getLogger(__name__)


class Registry(RegistryServicer):
    def __init__(self, store: Store, membership: Membership) -> None:
        self._store = store
        self._membership = membership

    async def Join(  # type: ignore[override]
        self,
        request_iterator: AsyncIterator[JoinRequest],
        context: grpc.aio.ServicerContext[JoinRequest, JoinReply],
    ) -> None:
        first = await anext(request_iterator, JoinRequest())
        # The first report has a tokenizer and a snapshot. Its small parts are copied, so that the
        # rest can be freed.
        member = Member(deepcopy(first.info), deepcopy(first.load))
        self._note_blocks(member, first)
        try:
            await self._membership.admit(member, first.text)
            del first
            await send(context, JoinReply())
            async for report in request_iterator:
                await self._membership.check_for_changes(member, report.load)
                self._note_blocks(member, report)
        except UserError as error:
            log.warning("%s", error)
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
        except CallerGoneError:
            pass
        finally:
            await self._membership.remove(member)

    def _note_blocks(self, member: Member, report: JoinRequest) -> None:
        # A report may be large. Its load is copied, so that the rest can be freed.
        load = deepcopy(report.load)
        for place, stored, evicted in parts_of(report):
            self._store.report(member, load, stored, evicted, place)
