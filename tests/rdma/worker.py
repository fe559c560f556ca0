"""A real worker in a process of its own, with the made-up model and a real transport."""

import asyncio
import logging
import os
import secrets
from dataclasses import replace

import numpy as np
import torch
import xxhash

from splitserve.errors import UserError
from splitserve.kvcache.spec import FULL
from splitserve.kvtransfer import nixl_transport
from splitserve.kvtransfer.choose import choose_transport, tcp_warning
from splitserve.kvtransfer.endpoint import ReadResult, Source
from splitserve.kvtransfer.mapping import plan_reads
from splitserve.kvtransfer.transport import read_all
from splitserve.rpc.lifecycle import InProcessSupervisor
from splitserve.worker.run import run_worker
from tests.support.harness import model
from tests.support.harness.executor import MadeUpExecutor, SharedState
from tests.support.harness.services import made_up_replica
from tests.support.harness.text import text_files

LAYERS = 6
LAYER_BYTES = 8192
BLOCK_BYTES = LAYERS * LAYER_BYTES

# Under emulation, connecting can take longer than a real peer is given.
nixl_transport._FIRST_BYTE_SECONDS = 30


def bytes_of(layers):
    return range(layers.start * LAYER_BYTES, layers.stop * LAYER_BYTES)


class StagedExecutor(MadeUpExecutor):
    """A block crosses as its entries, padded with bytes that follow from them.

    Like a pipeline's stages, each of its transports has some of the layers of every block.
    """

    def __init__(self, worker_id, config, stages, during_read):
        engine = config.engine
        blocks = engine.kv_cache_tokens // engine.block_size
        super().__init__(worker_id, blocks, engine.block_size, SharedState(), model.WEIGHTS)
        choice = choose_transport(config.runtime.transport, config.host, config.ucx_devices)
        self._during_read = during_read
        self._pieces = []
        self._transports = []
        self.sources = []
        for stage in range(stages):
            layers = range(stage * LAYERS // stages, (stage + 1) * LAYERS // stages)
            pool = torch.zeros(blocks, len(bytes_of(layers)), dtype=torch.uint8)
            transport = choice.open(f"{worker_id}/{stage}", pool, config.host, config.host)
            self._pieces.append(pool.numpy())
            self._transports.append(transport)
            self.sources.append(Source(transport.peer, layers, {FULL: 0}))

    async def checksums(self, group, blocks):
        """A lender asks for these just before it announces the blocks, so they are laid out now."""
        for block in blocks:
            entries = self.pool[block]
            padding = np.random.default_rng(entries).bytes(BLOCK_BYTES - entries.nbytes)
            whole = np.frombuffer(entries.tobytes() + padding, np.uint8)
            for piece, part in zip(self._pieces, np.split(whole, len(self._pieces)), strict=True):
                piece[block] = part
        return [xxhash.xxh32_intdigest(self._whole(block)) for block in blocks]

    async def read(self, group, sources, theirs, ours):
        held = [(bytes_of(source.layers),) for source in sources]
        self._pieces[0][ours[0]] = 0
        reads = []
        for transport, own in zip(self._transports, self.sources, strict=True):
            plan = plan_reads(held, (bytes_of(own.layers),), theirs, ours, first_copy=0)
            parts = [(sources[index].peer, spans) for index, spans in plan.items()]
            reads.append(asyncio.wrap_future(read_all(transport, parts, lambda: None)))
        landed = asyncio.gather(*reads, return_exceptions=True)
        if self._during_read:
            await self._disturb(landed, self._pieces[0][ours[0]])
        for failure in filter(None, await landed):
            raise failure
        wholes = [self._whole(block) for block in ours]
        self.pool[ours] = [whole[: self.pool[0].nbytes].view(np.uint64) for whole in wholes]
        checksums = [xxhash.xxh32_intdigest(whole) for whole in wholes]
        return ReadResult([checksums], self._transports[0].name, len(ours) * BLOCK_BYTES)

    async def _disturb(self, landed, first_block):
        """Acts once, as soon as a read's first bytes are there."""
        while not (first_block.any() or landed.done()):
            await asyncio.sleep(0)
        action = self._during_read
        self._during_read = None
        action()

    def _whole(self, block):
        return np.concatenate([piece[block] for piece in self._pieces])


def serve(config, stages, during_read, variables, pipe):
    """Sends the worker's id once it is ready, or the error with which it refuses to start."""
    os.environ.update(variables)
    logging.basicConfig(format=f"    {config.role}: %(message)s")
    worker_id = f"{config.role}-{secrets.token_hex(4)}"

    async def load_replica(config, supervisor):
        executor = StagedExecutor(worker_id, config, stages, during_read)
        replica = made_up_replica(worker_id, config.engine, executor, model.WEIGHTS, text_files())
        warning = tcp_warning(config.runtime.transport, has_gpu=False)
        return replace(replica, advertised_host=config.host, tcp_warning=warning)

    async def main():
        supervisor = InProcessSupervisor()
        supervisor.address.add_done_callback(lambda _: pipe.send(worker_id))
        await run_worker(config, supervisor, load_replica)

    try:
        asyncio.run(main())
    except UserError as error:
        pipe.send(error)
