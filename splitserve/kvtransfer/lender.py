"""The lender's end of a lease: announces pinned blocks to their reader."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from functools import partial

from splitserve.config import Timeouts
from splitserve.engine.engine import Engine
from splitserve.engine.sequence import Sequence, State
from splitserve.kvcache.blocks import BlockTable, blocks_for
from splitserve.kvcache.spec import FULL
from splitserve.kvtransfer.endpoint import BlockMemory, TransferStats
from splitserve.kvtransfer.filler import Fills
from splitserve.kvtransfer.loader import Loader
from splitserve.kvtransfer.protocol import ANNOUNCEMENT_FIELDS, source_to_message
from splitserve.kvtransfer.transport import TransferError
from splitserve.v1.prefill_pb2 import HandoffReply, HandoffRequest

Send = Callable[[HandoffReply], Awaitable[None]]
Requests = AsyncIterator[HandoffRequest]

# A loan is announced in parts of this many blocks, each of which has its own time to be read in.
_BLOCKS_IN_AN_ANNOUNCEMENT = 512


class Lender:
    def __init__(
        self,
        engine: Engine,
        memory: BlockMemory,
        loaders: list[Loader],
        block_size: int,
        stats: TransferStats,
        timeouts: Timeouts,
    ) -> None:
        self._engine = engine
        self._memory = memory
        self._loaders = loaders
        self._block_size = block_size
        self._stats = stats
        self._timeouts = timeouts
        self._sources = [source_to_message(source) for source in memory.sources]

    async def hand_off(self, fills: Fills, start: int, requests: Requests, send: Send) -> bool:
        """Lends a filled sequence's blocks from position `start` on, as they are computed.

        Returns whether the reader got to the end, in which case it waits for `confirm`. The
        caller keeps the sequence in the engine, and so its blocks pinned, until this returns.
        """
        sequence = fills.sequence
        await self._engine.until(sequence, lambda: sequence.allocation or sequence.finish_reason)
        if sequence.finish_reason:
            raise TransferError("a transfer from a frozen worker holds the blocks that it needs")
        accepted = HandoffReply.Accepted(
            cached_tokens=fills.cached_tokens, hits=fills.hits, sources=self._sources
        )
        await send(HandoffReply(accepted=accepted))
        await self._announce(sequence, start // self._block_size, send)
        if not await self._read_to_its_end(requests):
            return False
        self._stats.handoffs += 1
        return True

    async def confirm(self, send: Send) -> None:
        """The reader cancels the call once it has this, so nothing after it is sure to run."""
        await send(HandoffReply(released=HandoffReply.Released()))

    async def lend(self, hashes: list[bytes], start: int, requests: Requests, send: Send) -> None:
        """Lends the longest prefix that any tier has, from position `start` on."""
        first = start // self._block_size
        await self._bring_in_from_tiers(hashes, first)
        with self._engine.loans.lending(hashes) as allocation:
            end = allocation.published if allocation else 0
            tokens = end * self._block_size
            accepted = HandoffReply.Accepted(cached_tokens=tokens, sources=self._sources)
            await send(HandoffReply(accepted=accepted))
            if allocation is None or end <= first:
                return
            for group, table in allocation.tables_between(first, end).items():
                for part_start in range(table.first, table.end, _BLOCKS_IN_AN_ANNOUNCEMENT):
                    part = table.since(part_start).before(part_start + _BLOCKS_IN_AN_ANNOUNCEMENT)
                    await send(await self._announcement(group, part))
            # A reader whose Python hangs still answers pings, and would pin the blocks for ever.
            with suppress(TimeoutError):
                async with asyncio.timeout(self._timeouts.lease_silence):
                    if await self._read_to_its_end(requests):
                        await self.confirm(send)

    async def _bring_in_from_tiers(self, hashes: list[bytes], readers_blocks: int) -> None:
        loans = self._engine.loans
        for loader in self._loaders:
            held = loader.held_prefix(hashes)
            if len(held) > max(readers_blocks, loans.cached_blocks(hashes)):
                await loans.bring_in(held, partial(loader.load, held))

    async def _read_to_its_end(self, requests: Requests) -> bool:
        request = await anext(requests, None)
        if request is not None:
            self._stats.transport = request.done.transport
        return request is not None

    async def _announce(self, sequence: Sequence, first_block: int, send: Send) -> None:
        """Announces each chunk's blocks while the next chunk is computed, then any windows."""
        allocation = sequence.allocation
        assert allocation
        announced = first_block
        while announced < blocks_for(len(sequence.tokens), self._block_size):
            ready = await self._wait_for_blocks_after(sequence, announced)
            table = BlockTable(announced, allocation.blocks[announced:ready])
            await send(await self._announcement(FULL, table))
            announced = ready
        # A sliding window stops moving only when the whole prompt is computed.
        for group, table in allocation.windows.items():
            await send(await self._announcement(group, table.since(first_block)))

    async def _wait_for_blocks_after(self, sequence: Sequence, announced: int) -> int:
        """Returns the number of blocks that will not change any more."""

        def ready_blocks() -> int:
            assert sequence.allocation
            if sequence.state is State.PINNED:
                return len(sequence.allocation.blocks)
            return sequence.computed // self._block_size

        await self._engine.until(sequence, lambda: ready_blocks() > announced)
        return ready_blocks()

    async def _announcement(self, group: str, table: BlockTable) -> HandoffReply:
        blocks = HandoffReply.Blocks(
            first_token=table.first * self._block_size,
            block_ids=table.blocks,
            checksums=await self._memory.checksums(group, table.blocks),
        )
        reply = HandoffReply()
        getattr(reply, ANNOUNCEMENT_FIELDS[group]).CopyFrom(blocks)
        return reply
