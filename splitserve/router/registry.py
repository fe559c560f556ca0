"""Admits workers, and learns the served model from the first of them."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass

import grpc

from splitserve.errors import UserError
from splitserve.router.request import Model
from splitserve.router.status import describe_workers
from splitserve.router.store import Member, Store
from splitserve.rpc import CallerGoneError, send
from splitserve.signature import first_difference
from splitserve.text.files import TextFiles
from splitserve.text.template import ChatTemplate
from splitserve.text.tokenizer import Tokenizer
from splitserve.v1.registry_pb2 import ROLE_DECODE, JoinReply, JoinRequest
from splitserve.v1.registry_pb2_grpc import RegistryServicer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelOverrides:
    name: str | None = None
    chat_template: str | None = None


class Registry(RegistryServicer):
    def __init__(
        self,
        store: Store,
        overrides: ModelOverrides,
        awaited_workers: int,
        set_serving: Callable[[bool], Awaitable[None]],
    ) -> None:
        self.model: Model | None = None
        self._store = store
        self._overrides = overrides
        self._awaited_workers = awaited_workers
        self._set_serving = set_serving
        self._admitting = asyncio.Lock()

    @property
    def max_model_len(self) -> int:
        """0 while no decode worker is ready."""
        infos = (member.info for member in self._store.members.values())
        return max((info.max_model_len for info in infos if info.role == ROLE_DECODE), default=0)

    async def Join(  # type: ignore[override]
        self,
        request_iterator: AsyncIterator[JoinRequest],
        context: grpc.aio.ServicerContext[JoinRequest, JoinReply],
    ) -> None:
        first = await anext(request_iterator, JoinRequest())
        try:
            member = await self._admit(first)
        except UserError as error:
            log.warning("%s", error)
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
        try:
            await self._update_health()
            await send(context, JoinReply())
            async for report in request_iterator:
                self._store.report(member, report.load, report.stored, report.evicted)
        except CallerGoneError:
            pass
        finally:
            self._store.leave(member)
            await self._update_health()

    async def _admit(self, first: JoinRequest) -> Member:
        info = first.info
        if not (info.worker_id and info.block_size):
            raise UserError("A worker's first report must describe it.")
        async with self._admitting:
            if other := next(iter(self._store.members.values()), None):
                if difference := first_difference(other.info.signature, info.signature):
                    raise UserError(
                        f"{info.worker_id} cannot join: it differs from {other.info.worker_id} in "
                        f"{difference}. Start all workers with the same checkpoint and flags."
                    )
            else:
                self.model = await asyncio.to_thread(self._load_model, first)
            member = Member(info, first.load)
            self._store.join(member)
            self._store.report(member, first.load, first.stored, ())
            return member

    def _load_model(self, first: JoinRequest) -> Model:
        info, text = first.info, first.text
        template = self._overrides.chat_template or text.chat_template
        files = TextFiles(
            text.tokenizer_json, template, dict(text.special_tokens), list(text.eos_token_ids)
        )
        return Model(
            self._overrides.name or info.model_name,
            Tokenizer(files),
            ChatTemplate(template, files.special_tokens),
            info.vocab_size,
            info.block_size,
        )

    async def _update_health(self) -> None:
        workers = describe_workers(self._store.members.values())
        if sum(worker.state == "ready" for worker in workers) >= self._awaited_workers:
            self._awaited_workers = 0  # from now on, one decode worker is enough
        await self._set_serving(not self._awaited_workers and self.max_model_len > 0)
