"""What a gateway and a router cost: real ones on one core, before a worker with no model."""

import asyncio
import math
import os
import random
import statistics
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import psutil

from splitserve.bench.load import Outcome, Server, run_load
from splitserve.bench.no_model import WORKER_ID, NoModel
from splitserve.bench.workloads import FIRST_TOKEN, Workload
from splitserve.config import EngineConfig, Security, Timeouts, WorkerConfig
from splitserve.engine.policy import FirstComeFirstServed
from splitserve.errors import UserError
from splitserve.rpc.channels import ChannelPool
from splitserve.rpc.lifecycle import InProcessSupervisor
from splitserve.text.files import TextFiles
from splitserve.v1.decode_pb2 import DecodeReply, DecodeRequest, Sampling
from splitserve.worker.run import run_worker

_BLOCK_SIZE, _CONTEXT, _PROMPT, _WAVES = 16, 512, 32, 5
_OFFERED = 12_000  # tokens a second; faster than they are read, several come in one event


@asynccontextmanager
async def _worker(router: str, model: NoModel, streams: int) -> AsyncIterator[str]:
    """Runs a decode worker in this process, and gives its address."""
    # No limit of the scheduler may be what is measured.
    step_tokens = streams * _CONTEXT
    engine = EngineConfig(
        block_size=_BLOCK_SIZE,
        max_model_len=_CONTEXT,
        max_num_seqs=streams,
        max_num_batched_tokens=step_tokens,
    )
    config = WorkerConfig(role="decode", routers=(router,), engine=engine)
    supervisor = InProcessSupervisor()
    policy = FirstComeFirstServed(prompt_tokens_beside_decodes=step_tokens)
    worker = asyncio.create_task(run_worker(config, supervisor, model.load_replica, policy))
    try:
        started: list[asyncio.Future[Any]] = [worker, supervisor.address]
        await asyncio.wait(started, return_when=asyncio.FIRST_COMPLETED)
        if worker.done():
            worker.result()
        yield supervisor.address.result()
    finally:
        worker.cancel()
        await asyncio.wait([worker])


async def _ask_directly(channels: ChannelPool, address: str, vocab_size: int) -> float:
    """The seconds to one token for a client that calls the worker as a router does."""
    request = DecodeRequest(
        prompt=random.choices(range(FIRST_TOKEN, vocab_size), k=_PROMPT),
        sampling=Sampling(max_tokens=1, top_p=1, repetition_penalty=1),
        worker_id=WORKER_ID,
    )
    began = time.perf_counter()
    with channels.call(address, request, DecodeReply) as call:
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
    channels = ChannelPool(Security(), Timeouts())
    model = NoModel(text, vocab_size)
    async with _worker(router, model, streams) as address:
        for _ in range(10):  # in turns, as a machine's speed drifts
            through += [one.event_times[0] - one.sent_at for one in (await run(30, 1, 1))[0]]
            direct += [await _ask_directly(channels, address, vocab_size) for _ in range(30)]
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
