"""A worker's life: check, listen, load, join the routers, and serve until stopped."""

import asyncio
import json
import os
import secrets
import socket
from collections.abc import Callable
from dataclasses import asdict

import xxhash

from splitserve.engine.block_pool import BlockPool
from splitserve.engine.engine import Engine
from splitserve.engine.scheduler import Limits, Scheduler
from splitserve.lifecycle import Listener, run_together
from splitserve.model.checkpoint import Checkpoint
from splitserve.network import is_wildcard, join_address
from splitserve.rpc import Server
from splitserve.signature import PROTOCOL_VERSION
from splitserve.text.files import TextFiles
from splitserve.v1.registry_pb2 import ROLE_DECODE, ROLE_PREFILL, ModelText, ReplicaInfo
from splitserve.worker.rank import Rank
from splitserve.worker.replica import Replica
from splitserve.worker.reporter import Reporter
from splitserve.worker.settings import WorkerSettings
from splitserve.worker.sizing import Sizing


async def serve_worker(
    settings: WorkerSettings,
    checkpoint: Checkpoint,
    text: TextFiles,
    sizing: Sizing,
    add_service: Callable[[Replica, Server], None],
    listener: Listener,
) -> None:
    worker_id = f"{settings.role}-{secrets.token_hex(4)}"
    server = Server(settings.host, settings.grpc_port, [settings.role.title()])
    host = settings.advertise_host or (
        socket.gethostname() if is_wildcard(settings.host) else settings.host
    )
    rank = await asyncio.to_thread(
        Rank, worker_id, settings, checkpoint, sizing, host, listener.progress
    )
    info = ReplicaInfo(
        worker_id=worker_id,
        role=ROLE_PREFILL if settings.role == "prefill" else ROLE_DECODE,
        address=join_address(host, server.port),
        layout=str(settings.layout),
        pids=[os.getpid()],
        kernels=rank.kernels_name,
        signature=_signature(checkpoint, text, sizing) | {"transport": rank.transport_kind},
        model_name=settings.model,
        vocab_size=checkpoint.config.vocab_size,
        block_size=settings.block_size,
        max_model_len=sizing.max_model_len,
    )
    limits = Limits(settings.block_size, settings.max_num_seqs, settings.max_num_batched_tokens)
    engine = Engine(Scheduler(BlockPool(sizing.blocks), limits), rank.execute)
    replica = Replica(info, engine, rank, rank.transport.name)
    reporter = Reporter(replica, ModelText(**asdict(text)))
    add_service(replica, server)
    await server.set_serving(True)
    await server.grpc.start()

    async def announce() -> None:
        await reporter.joined.wait()
        listener.ready(
            info.address,
            f"{worker_id}: {info.layout}, {info.kernels} kernels, {replica.transport}, "
            f"cache of {sizing.blocks * settings.block_size:,} tokens",
        )

    await run_together(engine.run(), announce(), *map(reporter.stay_joined, settings.routers))


def _signature(checkpoint: Checkpoint, text: TextFiles, sizing: Sizing) -> dict[str, str]:
    config = checkpoint.config
    fields = config.model_dump(exclude={"max_position_embeddings"})
    rope = fields.pop("rope_parameters")
    rope["long_factor"] = rope["short_factor"] = config.longrope_factors(sizing.context_length)
    fields |= {f"rope_parameters.{name}": value for name, value in rope.items()}
    return {name: json.dumps(value) for name, value in fields.items()} | {
        "protocol": PROTOCOL_VERSION,
        "weights": checkpoint.fingerprint(),
        "tokenizer": xxhash.xxh3_64_hexdigest(text.tokenizer_json.encode()),
        "block_size": str(sizing.cache.block_size),
        "kv_cache_dtype": ",".join(group.dtype for group in sizing.cache.groups),
    }
