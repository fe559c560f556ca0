"""The prefill service: computes prompts for decode workers to read.

The life of a call:

1. Its tokens join the engine as a sequence that samples nothing, and wait for blocks.
2. Whatever this worker's tiers or another worker have of them is fetched.
3. The rest is computed in chunks. Each chunk's finished blocks are announced while the next runs.
4. The blocks stay pinned until the call ends, however it ends. Then they are only cached.

prefill.proto has the messages, and `kvtransfer.lender` sends them.
"""

import logging
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from functools import partial

import grpc

from splitserve.engine.engine import Engine
from splitserve.engine.messages import precedence_from_message
from splitserve.engine.sequence import Sequence
from splitserve.errors import InvalidRequestError
from splitserve.kvtransfer.filler import Filler, Fills
from splitserve.kvtransfer.lender import Lender
from splitserve.kvtransfer.transport import TransferError
from splitserve.rpc.offload import offload
from splitserve.rpc.server import CallerGoneError, send
from splitserve.rpc.validation import check_fits, check_lease, check_token_ids
from splitserve.telemetry.logs import log_request
from splitserve.telemetry.spans import TraceParent
from splitserve.telemetry.traces import Tracer
from splitserve.v1.prefill_pb2 import HandoffReply, HandoffRequest
from splitserve.v1.prefill_pb2_grpc import PrefillServicer
from splitserve.v1.registry_pb2 import ReplicaInfo

log = logging.getLogger(__name__)

Context = grpc.aio.ServicerContext[HandoffRequest, HandoffReply]


class PrefillService(PrefillServicer):
    def __init__(
        self, info: ReplicaInfo, engine: Engine, filler: Filler, lender: Lender, tracer: Tracer
    ) -> None:
        self._info = info
        self._engine = engine
        self._filler = filler
        self._lender = lender
        self._tracer = tracer

    async def Handoff(  # type: ignore[override]
        self, request_iterator: AsyncIterator[HandoffRequest], context: Context
    ) -> None:
        request = (await anext(request_iterator, HandoffRequest())).open
        await check_lease(self._info, request, context)
        try:
            sequence = await offload(request.ByteSize(), partial(self._new_sequence, request))
        except InvalidRequestError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        fills = Fills(sequence, request.request_id, request.lender)
        self._filler.make_offers(fills)
        trace_parent = TraceParent.of_call(context)
        began_at = time.monotonic()
        was_read = False
        try:
            with suppress(CallerGoneError), self._engine.running(sequence):
                await self._filler.fill(fills)
                was_read = await self._lender.hand_off(
                    fills, request.first_token, request_iterator, partial(send, context)
                )
                if was_read:
                    self._log_handoff(fills)
                    await self._lender.confirm(partial(send, context))
        except TransferError as error:
            await context.abort(grpc.StatusCode.INTERNAL, str(error))
        finally:
            facts = fills.describe(self._info)
            failure = "" if was_read else "The blocks were not read."
            self._tracer.record("prefill", trace_parent, began_at, facts, error=failure)

    def _log_handoff(self, fills: Fills) -> None:
        log_request(
            log,
            fills.request_id,
            event="handoff",
            worker=self._info.worker_id,
            tokens=len(fills.sequence.tokens),
            cached_tokens=fills.cached_tokens,
        )

    def _new_sequence(self, request: HandoffRequest.Open) -> Sequence:
        check_fits(self._info, request.tokens, max_tokens=0)
        check_token_ids([request.next_token], self._info.vocab_size, "next_token")
        tokens = list(request.tokens)
        hashes = self._engine.new_hashes(request.cache_salt)
        # With a lookahead, the last block's hash covers the next token, which is not part of the
        # sequence.
        hashes.of([*tokens, request.next_token] if self._info.hash_lookahead else tokens)
        return Sequence(
            tokens,
            hashes,
            sampling=None,
            prompt_length=len(tokens),
            next_token=request.next_token,
            precedence=precedence_from_message(request.precedence),
        )
