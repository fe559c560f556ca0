"""Runs the made-up model for one worker, and moves cache blocks between workers."""

import asyncio
from dataclasses import dataclass, field

import numpy as np
import xxhash

from splitserve.engine.executor import ExecutorTraits
from splitserve.kvcache.blocks import blocks_for
from splitserve.kvcache.spec import FULL
from splitserve.kvtransfer.endpoint import ReadResult, Source
from splitserve.kvtransfer.transport import Peer, TransferError
from tests.support.harness import model

TRANSPORT = "memory"


class CrashError(Exception):
    """The executor met the token that is set to crash it."""


@dataclass
class SharedState:
    """What all the executors of one cluster share. A test may change it at any time."""

    # Each step takes at least this long.
    step_seconds: float = 0
    # So does each read of blocks.
    read_seconds: float = 0
    # A worker that computes this token crashes.
    crash_token: int | None = None
    # The tokens that the model says, by the request's seed.
    scripts: dict[int, list[int]] = field(default_factory=dict)
    # The executor of each living worker, by its id.
    executors: dict[str, "MadeUpExecutor"] = field(default_factory=dict)


def flip_a_bit(blocks):
    blocks[0, 0] ^= np.uint64(1)


class MadeUpExecutor:
    """A `WorkerExecutor` with one rank and one cache group."""

    traits = ExecutorTraits(supports_overlap=True)
    peers_need_step = False
    late_compiles = 0

    def __init__(self, worker_id, block_count, block_size, shared, weights):
        self.sources = [Source(Peer(worker_id, b""), layers=range(1), offsets={FULL: 0})]
        self.pool = np.zeros((block_count, block_size), np.uint64)
        self.steps_may_run = asyncio.Event()
        self.steps_may_run.set()
        self.reads_may_land = asyncio.Event()
        self.reads_may_land.set()
        self.reads_in_flight = 0
        self.saves_may_end = asyncio.Event()
        self.saves_may_end.set()
        self.host_memory = None
        self.is_awake = asyncio.Event()
        self.is_awake.set()
        # This is given the blocks of each read before they land, and may change them.
        self.on_the_way = lambda blocks: None
        # This counts the sequences of the step that is running.
        self.sequences_in_step = 0
        # These are added to each step of this worker, once and for each token.
        self.step_seconds = 0
        self.token_seconds = 0
        self._block_size = block_size
        self._shared = shared
        self._weights = weights
        # The lock is fair, so overlapped steps run in the order in which they were started.
        self._device = asyncio.Lock()
        self._latest_samples = []

    def when_peers_need_step(self, callback):
        """No other replica ever waits for this one."""

    async def expert_counts(self):
        return {}

    async def start(self, chunks):
        return asyncio.create_task(self._step(chunks))

    async def checksums(self, group, blocks):
        return [xxhash.xxh32_intdigest(self.pool[block]) for block in blocks]

    async def read(self, group, sources, theirs, ours):
        """A read that was held copies what the lender's blocks contain when it is released."""
        self.reads_in_flight += 1
        await asyncio.sleep(self._shared.read_seconds)
        await self.reads_may_land.wait()
        lender_id = sources[0].peer.name
        if lender := self._shared.executors.get(lender_id):
            await lender.is_awake.wait()
        self.reads_in_flight -= 1
        if lender_id not in self._shared.executors:
            raise TransferError("the lender is gone")
        blocks = lender.pool[theirs]
        self.on_the_way(blocks)
        self.pool[ours] = blocks
        checksums = await self.checksums(group, ours)
        return ReadResult([checksums], TRANSPORT, nbytes=self.pool[ours].nbytes)

    def allocate_host(self, size):
        self.host_memory = np.zeros(size, np.uint8)
        return self.host_memory

    async def copy_out(self, group, blocks, rows):
        await self.saves_may_end.wait()
        for block, row in zip(blocks, rows, strict=True):
            row[:] = self.pool[block].view(np.uint8)
        return await self.checksums(group, blocks)

    async def copy_in(self, group, blocks, rows):
        self.reads_in_flight += 1
        await self.reads_may_land.wait()
        self.reads_in_flight -= 1
        loaded = np.stack(rows).view(np.uint64)
        self.on_the_way(loaded)
        self.pool[blocks] = loaded
        return [await self.checksums(group, blocks)]

    async def _step(self, chunks):
        async with self._device:
            self.sequences_in_step = len(chunks)
            tokens = sum(len(chunk.tokens) for chunk in chunks)
            own_seconds = self.step_seconds + tokens * self.token_seconds
            await asyncio.sleep(self._shared.step_seconds + own_seconds)
            await self.steps_may_run.wait()
            samples = [sample for chunk in chunks for sample in self._compute(chunk)]
            self._latest_samples = samples
            self.sequences_in_step = 0
            return samples

    def _compute(self, chunk):
        tokens = chunk.tokens
        if chunk.pending_sample is not None:
            pending = self._latest_samples[chunk.pending_sample]
            # After a failed sample the placeholder stays, and the scheduler drops the result.
            if pending:
                tokens = [pending.id]
        if self._shared.crash_token in tokens:
            # A step that is queued behind this one must not run, as it would not in a process.
            self.steps_may_run.clear()
            raise CrashError
        entries = self._append_entries(chunk, tokens)

        requests_by_end = list(enumerate(chunk.inner_samples, chunk.start + 1))
        if chunk.sample:
            requests_by_end.append((chunk.end, chunk.sample))
        samples = []
        for end, request in requests_by_end:
            script = self._shared.scripts.get(request.params.seed, ())
            logprobs = model.logprobs_after(entries[:end], self._weights)
            samples.append(model.sample(logprobs, request.resolved(self._latest_samples), script))
        return samples

    def _append_entries(self, chunk, tokens):
        """Writes a chunk's entries to its blocks, and returns all of its sequence's entries."""
        blocks = chunk.blocks[: blocks_for(chunk.end, self._block_size)]
        by_block = self.pool[blocks]
        entries = by_block.reshape(-1)
        previous_entry = int(entries[chunk.start - 1]) if chunk.start else 0
        entries[chunk.start : chunk.end] = model.entries_after(previous_entry, tokens)
        first_written = chunk.start // self._block_size
        self.pool[blocks[first_written:]] = by_block[first_written:]
        return entries
