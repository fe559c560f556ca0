"""What a gateway and a router cost: real ones on one core, before a worker with no model."""

import asyncio
import math
import os
import random
import statistics
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import asdict
from typing import Any, cast

import psutil

from splitserve.bench.load import Outcome, Server, run_load
from splitserve.bench.workloads import FIRST_TOKEN, Workload
from splitserve.decode.service import add_decode_service
from splitserve.engine.engine import Answers, Engine
from splitserve.engine.sampling_params import Token
from splitserve.engine.scheduler import Limits, Scheduler
from splitserve.engine.sequence import Chunk
from splitserve.errors import UserError
from splitserve.executor.replica_executor import ReplicaExecutor
from splitserve.kvcache.block_pool import BlockPool
from splitserve.kvcache.blocks import blocks_for
from splitserve.rpc.security import Security
from splitserve.rpc.server import ChannelPool
from splitserve.rpc.server import Server as GrpcServer
from splitserve.text.files import TextFiles
from splitserve.v1.decode_pb2 import DecodeReply, DecodeRequest, Sampling
from splitserve.v1.registry_pb2 import ROLE_DECODE, ModelText, ReplicaInfo
from splitserve.v1.worker_pb2_grpc import add_WorkerServicer_to_server
from splitserve.worker.replica import Replica, WorkerService
from splitserve.worker.reporter import Reporter

_BLOCK_SIZE, _CONTEXT, _PROMPT, _WAVES = 16, 512, 32, 5
_OFFERED = 12_000  # tokens a second; faster than they are read, several come in one event


class _NoModel:
    is_awaited = False
    late_compiles = 0

    def __init__(self, vocab_size: int) -> None:
        self.tokens_per_s = math.inf
        self._due = 0.0
        self._tokens = [Token(token) for token in range(FIRST_TOKEN, vocab_size)]

    async def start(self, chunks: list[Chunk]) -> Answers:
        loop = asyncio.get_running_loop()
        tokens: Any = random.choices(self._tokens, k=sum(bool(chunk.draw) for chunk in chunks))
        answers: Answers = loop.create_future()
        self._due = max(loop.time(), self._due + len(tokens) / self.tokens_per_s)
        loop.call_at(self._due, answers.set_result, tokens)
        return answers


@asynccontextmanager
async def _worker(
    router: str, text: TextFiles, vocab_size: int, streams: int
) -> AsyncIterator[tuple[_NoModel, ReplicaInfo]]:
    server, security = GrpcServer("127.0.0.1", 0, ["Decode", "Worker"], Security()), Security()
    info = ReplicaInfo(
        worker_id="decode-no-model",
        replicas=1,
        role=ROLE_DECODE,
        model_name="none",
        address=f"127.0.0.1:{server.port}",
        vocab_size=vocab_size,
        block_size=_BLOCK_SIZE,
        max_model_len=_CONTEXT,
    )
    pool, model = BlockPool(streams * blocks_for(_CONTEXT, _BLOCK_SIZE)), _NoModel(vocab_size)
    most = streams * _CONTEXT
    engine = Engine(Scheduler(pool, Limits(_BLOCK_SIZE, streams, most, 1, most)), model)
    replica, sent = (
        Replica(info, engine, cast(ReplicaExecutor, model), text, security, (), "none"),
        asdict(text),
    )
    add_decode_service(replica, server, 0)
    add_WorkerServicer_to_server(
        WorkerService(replica, ModelText(**sent), lambda: None), server.grpc
    )
    await server.grpc.start()
    reporter = Reporter(replica, ModelText(**sent))
    tasks = [asyncio.create_task(work) for work in (engine.run(), reporter.stay_joined(router))]
    await reporter.joined.wait()
    yield model, info
    for task in tasks:
        task.cancel()
    await server.grpc.stop(None)


async def _ask_directly(channels: ChannelPool, worker: ReplicaInfo) -> float:
    """The seconds to one token for a client that calls the worker as a router does."""
    request = DecodeRequest(
        prompt=random.choices(range(FIRST_TOKEN, worker.vocab_size), k=_PROMPT),
        sampling=Sampling(max_tokens=1, top_p=1, repetition_penalty=1),
        worker_id=worker.worker_id,
    )
    began = time.perf_counter()
    with channels.call(worker.address, request, DecodeReply) as call:
        (seconds,) = [time.perf_counter() - began async for _ in call]
    return seconds


async def measure(
    url: str, router: str, pids: list[int], text: TextFiles, vocab_size: int, streams: int
) -> dict[str, Any]:
    services = list(map(psutil.Process, pids))

    async def run(requests: int, concurrency: int, tokens: int) -> tuple[list[Outcome], float]:
        workload = Workload(
            requests=requests,
            concurrency=concurrency,
            input_len=_PROMPT,
            output_len=tokens,
            vocab_size=vocab_size,
            seed=random.getrandbits(32),
        )
        outcomes, seconds = await run_load(Server(url), workload.lanes(), None)
        if failure := next((outcome.failure for outcome in outcomes if outcome.failure), None):
            raise UserError(f"A request failed: {failure}")
        return outcomes, seconds

    def busy_seconds() -> float:
        return sum(sum(service.cpu_times()[:2]) for service in services)

    through, direct, loads, resident = [], [], [], []
    channels = ChannelPool(Security())
    async with _worker(router, text, vocab_size, streams) as (model, worker):
        for _ in range(10):  # in turns, as a machine's speed drifts
            through += [one.event_times[0] - one.sent_at for one in (await run(30, 1, 1))[0]]
            direct += [await _ask_directly(channels, worker) for _ in range(30)]
        for offered in (_OFFERED, None):
            model.tokens_per_s, before = offered or math.inf, busy_seconds()
            outcomes, seconds = await run(128, 128, 400)
            loads.append(
                {
                    "offered": offered,
                    "tokens_per_s": sum(outcome.output_tokens for outcome in outcomes) / seconds,
                    "events_per_s": sum(len(outcome.event_times) for outcome in outcomes) / seconds,
                    "core_share": (busy_seconds() - before) / seconds,
                }
            )
        for _ in range(_WAVES):
            await run(streams, streams, 64)
            resident.append(sum(service.memory_info().rss for service in services) / 2**20)
    return {
        "request_ms": 1000 * statistics.median(through),
        "direct_ms": 1000 * statistics.median(direct),
        "loads": loads,
        "streams": streams,
        "resident_mib": resident,
    }


def split_cores() -> tuple[set[int], set[int]]:
    """One for the gateway and the router, and the others for the worker and the clients."""
    if not hasattr(os, "sched_getaffinity") or len(cores := os.sched_getaffinity(0)) < 2:
        raise UserError("This benchmark needs Linux and two cores.")
    return {min(cores)}, cores - {min(cores)}
