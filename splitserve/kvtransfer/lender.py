"""The lender's end of a lease: announces a pinned sequence's blocks to its reader."""

from collections.abc import AsyncIterator, Awaitable, Callable

from splitserve.engine.engine import Engine
from splitserve.engine.sequence import Sequence, State
from splitserve.kvcache.blocks import BlockTable, blocks_for
from splitserve.kvcache.spec import FULL
from splitserve.kvtransfer.endpoint import BlockMemory, TransferStats
from splitserve.kvtransfer.protocol import ANNOUNCEMENT_FIELDS, source_to_message
from splitserve.v1.prefill_pb2 import HandoffReply, HandoffRequest

Send = Callable[[HandoffReply], Awaitable[None]]


class Lender:
    def __init__(
        self, engine: Engine, memory: BlockMemory, block_size: int, stats: TransferStats
    ) -> None:
        self._engine = engine
        self._memory = memory
        self._block_size = block_size
        self._stats = stats
        self._sources = [source_to_message(source) for source in memory.sources]

    async def lend(
        self,
        sequence: Sequence,
        start: int,
        requests: AsyncIterator[HandoffRequest],
        send: Send,
    ) -> bool:
        """Lends a running sequence's blocks from position `start` on, as they become ready.

        Returns whether the reader got to the end. The caller keeps the sequence in the engine,
        and so its blocks pinned, until this returns.
        """
        await self._engine.until(sequence, lambda: sequence.allocation)
        accepted = HandoffReply.Accepted(
            cached_tokens=sequence.cached_tokens or 0, sources=self._sources
        )
        await send(HandoffReply(accepted=accepted))
        await self._announce(sequence, start // self._block_size, send)
        request = await anext(requests, None)
        if request is None:
            return False
        self._stats.transport = request.done.transport
        self._stats.handoffs += 1
        await send(HandoffReply(released=HandoffReply.Released()))
        return True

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
