"""Gets a sequence's cache entries from wherever they are, so that the engine computes the least.

The sources are tried in this order, each only if it has more than the sequence has by then:

1. the replica's tiers, the fastest first;
2. on decode, a hand-off from the prefill worker that the router offered;
3. a pull from the lender that the router offered.

A source that fails costs only its own part: the next is tried, and the engine computes the rest.
"""

import logging
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from urllib.parse import quote

from splitserve.engine.engine import Engine
from splitserve.engine.messages import precedence_to_message
from splitserve.engine.sequence import HANDOFF, PEER, FillOffer, Sequence, State
from splitserve.kvcache.places import MEMORY
from splitserve.kvtransfer.loader import Loader
from splitserve.kvtransfer.reader import Reader, Receipt
from splitserve.kvtransfer.transport import TransferError
from splitserve.rpc.lifecycle import run_until_first
from splitserve.telemetry.spans import Attributes, TraceParent, metadata_of
from splitserve.v1.common_pb2 import HitSources, LenderOffer
from splitserve.v1.decode_pb2 import PrefillOffer
from splitserve.v1.prefill_pb2 import HandoffRequest
from splitserve.v1.registry_pb2 import ReplicaInfo

log = logging.getLogger(__name__)


@dataclass
class Fills:
    """One sequence's fills: what the router offered for it, and what came of that."""

    sequence: Sequence
    request_id: str
    # An offer with no worker's id is none.
    lender: LenderOffer
    prefill: PrefillOffer = field(default_factory=PrefillOffer)
    cache_salt: str = ""
    trace_parent: TraceParent | None = None

    # The sequence first had blocks at this time, by `time.monotonic`.
    admitted_at: float = 0
    # These are the tokens that each source other than a hand-off added.
    fetched: Counter[str] = field(default_factory=Counter)
    handoff: Receipt | None = None

    @property
    def cached_tokens(self) -> int:
        """What prefill computed is no hit, even if this worker had it."""
        if self.handoff:
            return self.handoff.cached_tokens
        return (self.sequence.cached_tokens or 0) + self.fetched.total()

    @property
    def hits(self) -> HitSources:
        if self.handoff:
            return self.handoff.hits
        return HitSources(**{MEMORY: self.sequence.cached_tokens or 0}, **self.fetched)

    def describe(self, worker: ReplicaInfo) -> Attributes:
        """What a trace says of the prompt's computing."""
        return {
            "worker": worker.worker_id,
            "tokens": self.sequence.prompt_length,
            "cached_tokens": self.cached_tokens,
        }


class Filler:
    def __init__(
        self,
        engine: Engine,
        reader: Reader,
        loaders: list[Loader],
        signature: Mapping[str, str],
        block_size: int,
    ) -> None:
        self._engine = engine
        self._reader = reader
        self._loaders = {loader.name: loader for loader in loaders}
        self._signature = signature
        self._block_size = block_size

    def make_offers(self, fills: Fills, least_handoff_tokens: int = 0) -> None:
        """Call this before the sequence joins the engine."""
        sequence = fills.sequence
        offers = sequence.fill_offers
        for name, loader in self._loaders.items():
            tokens = len(loader.held_prefix(sequence.reusable_hashes())) * self._block_size
            if tokens and self._is_quicker_than_computing(loader, tokens):
                offers.append(FillOffer(tokens, source=name))
        if fills.prefill.worker_id:
            offers.append(FillOffer(sequence.input_tokens, least_handoff_tokens, HANDOFF))
        if fills.lender.worker_id:
            offers.append(FillOffer(fills.lender.tokens, source=PEER))

    async def fill(self, fills: Fills) -> None:
        """Returns once the sequence has had blocks, and has taken every offer that is worth it."""
        sequence = fills.sequence
        await self._engine.until(
            sequence, lambda: sequence.cached_tokens is not None or sequence.finish_reason
        )
        fills.admitted_at = time.monotonic()
        while True:
            await self._engine.until(
                sequence, lambda: sequence.state is not State.WAITING or not sequence.fill_offers
            )
            if sequence.state is not State.RECEIVING:
                return
            await self._take_next_offer(fills)

    def _is_quicker_than_computing(self, loader: Loader, tokens: int) -> bool:
        return self._engine.costs.is_reading_quicker(0, tokens, loader.speed.seconds_per_token)

    async def _take_next_offer(self, fills: Fills) -> None:
        sequence = fills.sequence
        start = sequence.computed
        offer = sequence.next_fill(start)
        assert offer
        valid_tokens = 0

        async def fetch() -> None:
            nonlocal valid_tokens
            valid_tokens = await self._fetch(fills, offer.source)

        must_yield = self._engine.until(sequence, lambda: sequence.must_yield)
        try:
            await run_until_first(fetch(), must_yield)
        except TransferError as error:
            _log_failure(fills, offer.source, error)
        self._engine.end_fill(sequence, valid_tokens)
        if offer.source != HANDOFF and sequence.allocation:
            fills.fetched[offer.source] += max(0, valid_tokens - max(start, fills.cached_tokens))

    async def _fetch(self, fills: Fills, source: str) -> int:
        """Returns the number of leading tokens that have entries now."""
        if source == HANDOFF:
            return await self._hand_off(fills)
        if source == PEER:
            return await self._pull(fills)
        return await self._load(fills.sequence, self._loaders[source])

    async def _load(self, sequence: Sequence, loader: Loader) -> int:
        # The tier may have changed while the sequence waited.
        hashes = loader.held_prefix(sequence.reusable_hashes())
        tokens = len(hashes) * self._block_size
        if tokens <= sequence.computed:
            return 0
        return await loader.load(hashes, self._engine.begin_fill(sequence, tokens))

    async def _hand_off(self, fills: Fills) -> int:
        """Has the prefill worker supply all tokens but the last."""
        sequence = fills.sequence
        opening = self._opening(fills, fills.prefill.worker_id)
        opening.tokens.extend(sequence.tokens[:-1])
        opening.next_token = sequence.tokens[-1]
        opening.cache_salt = fills.cache_salt
        opening.precedence.CopyFrom(precedence_to_message(sequence.precedence))
        opening.lender.CopyFrom(fills.prefill.lender)
        fills.handoff = await self._reader.hand_off(
            sequence, fills.prefill.address, opening, metadata_of(fills.trace_parent)
        )
        return len(opening.tokens)

    async def _pull(self, fills: Fills) -> int:
        opening = self._opening(fills, fills.lender.worker_id)
        opening.block_hashes.extend(fills.sequence.reusable_hashes())
        return await self._reader.pull(fills.sequence, fills.lender.address, opening)

    def _opening(self, fills: Fills, worker_id: str) -> HandoffRequest.Open:
        return HandoffRequest.Open(
            request_id=fills.request_id,
            worker_id=worker_id,
            signature=self._signature,
            # This is a position: the lender need not send the entries before it.
            first_token=fills.sequence.computed,
        )


def _log_failure(fills: Fills, source: str, error: TransferError) -> None:
    attempts = {
        HANDOFF: f"hand-off from {fills.prefill.worker_id}",
        PEER: f"pull from {fills.lender.worker_id}",
    }
    attempt = attempts.get(source, f"load from the {source} cache")
    request_id = quote(fills.request_id)
    log.warning("Request %s is computed here, as its %s failed: %s", request_id, attempt, error)
