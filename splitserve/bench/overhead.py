"""Measures what a gateway and a router cost, in front of a worker that has no model.

The gateway and the router are real processes that share one core. The worker and the clients run
in this process, on the other cores. Three things are measured in turn: the latency that the two
services add, the throughput that they can pass, and their memory after waves of streams.
"""

import asyncio
import logging
import math
import os
import random
import statistics
import subprocess
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from dataclasses import dataclass
from typing import Any

import psutil
import uvloop

from splitserve.bench.load import RequestResult, TargetServer, run_load
from splitserve.bench.no_model import WORKER_ID, NoModel
from splitserve.bench.workloads import FIRST_TOKEN, Workload
from splitserve.checkpoint.find import find_model
from splitserve.config import (
    EngineConfig,
    GatewayConfig,
    HubConfig,
    LogConfig,
    RouterConfig,
    Security,
    Timeouts,
    WorkerConfig,
)
from splitserve.engine.policy import FirstComeFirstServed
from splitserve.errors import UserError
from splitserve.launch.command_line import gateway_command, router_command
from splitserve.launch.launcher import Launcher
from splitserve.rpc.channels import ChannelPool
from splitserve.rpc.lifecycle import InProcessSupervisor
from splitserve.rpc.network import allow_many_connections
from splitserve.text.files import TextFiles
from splitserve.v1.decode_pb2 import DecodeReply, DecodeRequest, Sampling
from splitserve.worker.run import run_worker

_BLOCK_SIZE = 16
_CONTEXT_LENGTH = 512
_PROMPT_TOKENS = 32

_LATENCY_ROUNDS = 10
_LATENCY_REQUESTS = 30

THROUGHPUT_STREAMS = 128
_THROUGHPUT_ANSWER_TOKENS = 400
# The first throughput run is held to this rate. The second is not, and tokens that come faster
# than they are read then arrive several to an event.
_OFFERED_TOKENS_PER_S = 12_000

_WAVES = 5
_WAVE_ANSWER_TOKENS = 64


def measure(model: str | None, streams: int, traces_endpoint: str | None) -> dict[str, Any]:
    """Only the model's tokenizer is used. This process stays pinned to its cores afterwards."""
    with running_services(model, split_cores(), traces_endpoint) as benchmark:
        return uvloop.run(benchmark.run(streams))


@contextmanager
def running_services(
    model: str | None, cores: tuple[set[int], set[int]], traces_endpoint: str | None
) -> Iterator["Benchmark"]:
    """Starts a gateway and a router on the first set of cores, and moves here to the second."""
    logs = LogConfig(otlp_traces_endpoint=traces_endpoint)
    service_cores, client_cores = cores
    _, checkpoint = find_model(model, HubConfig(), lambda config: None)
    allow_many_connections()
    logging.disable(logging.INFO)

    # The children inherit the cores that this process has when it starts them.
    os.sched_setaffinity(0, service_cores)
    with Launcher() as launcher:
        router_line = router_command(RouterConfig(grpc_port=0, logs=logs))
        router = launcher.start(router_line, stderr=subprocess.DEVNULL)
        launcher.wait_until_ready()
        gateway_line = gateway_command(GatewayConfig((router.address,), port=0, logs=logs))
        gateway = launcher.start(gateway_line)
        launcher.wait_until_ready()
        os.sched_setaffinity(0, client_cores)

        vocab_size = checkpoint.config.vocab_size
        yield Benchmark(
            gateway_url=gateway.address,
            router_address=router.address,
            services=[psutil.Process(child.process.pid) for child in launcher.children],
            model=NoModel(TextFiles.read(checkpoint.folder), vocab_size),
            vocab_size=vocab_size,
            logs=logs,
        )


def split_cores() -> tuple[set[int], set[int]]:
    """Gives one core to the gateway and the router, and the rest to the worker and the clients."""
    cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set()
    if len(cores) < 2:
        raise UserError("This benchmark needs Linux and two cores.")
    service_cores = {min(cores)}
    return service_cores, cores - service_cores


@dataclass(frozen=True)
class Benchmark:
    gateway_url: str
    router_address: str
    services: list[psutil.Process]
    model: NoModel
    vocab_size: int
    logs: LogConfig

    async def run(self, streams: int) -> dict[str, Any]:
        channels = ChannelPool(Security(), Timeouts())
        async with self.running_worker(streams) as worker_address:
            http_seconds, direct_seconds = await self._latencies(channels, worker_address)
            paced = await self.throughput(_OFFERED_TOKENS_PER_S)
            unpaced = await self.throughput(None)
            resident_mib = [await self._resident_mib_after_wave(streams) for _ in range(_WAVES)]
        return {
            "request_ms": 1000 * statistics.median(http_seconds),
            "direct_ms": 1000 * statistics.median(direct_seconds),
            "loads": [paced, unpaced],
            "streams": streams,
            "resident_mib": resident_mib,
        }

    def running_worker(self, streams: int) -> AbstractAsyncContextManager[str]:
        return _running_worker(self.router_address, self.model, streams, self.logs)

    async def time_requests(self, count: int) -> list[float]:
        """Sends one-token requests over HTTP, one after another."""
        results, _ = await self._send(count, concurrency=1, answer_tokens=1)
        return [result.event_times[0] - result.sent_at for result in results]

    async def _latencies(
        self, channels: ChannelPool, worker_address: str
    ) -> tuple[list[float], list[float]]:
        """Times one-token requests over HTTP, and straight to the worker."""
        http_seconds = []
        direct_seconds = []
        # The two kinds take turns, because a machine's speed drifts.
        for _ in range(_LATENCY_ROUNDS):
            http_seconds += await self.time_requests(_LATENCY_REQUESTS)
            for _ in range(_LATENCY_REQUESTS):
                direct_seconds.append(await self._time_direct_call(channels, worker_address))
        return http_seconds, direct_seconds

    async def _time_direct_call(self, channels: ChannelPool, worker_address: str) -> float:
        """Returns the seconds to one token for a client that calls the worker as a router does."""
        request = DecodeRequest(
            prompt=random.choices(range(FIRST_TOKEN, self.vocab_size), k=_PROMPT_TOKENS),
            sampling=Sampling(max_tokens=1, top_p=1, repetition_penalty=1),
            worker_id=WORKER_ID,
        )
        began = time.perf_counter()
        with channels.call(worker_address, request, DecodeReply) as call:
            (seconds,) = [time.perf_counter() - began async for _ in call]
        return seconds

    async def throughput(self, offered_tokens_per_s: int | None) -> dict[str, float | None]:
        self.model.tokens_per_s = offered_tokens_per_s or math.inf
        cpu_seconds_before = self.cpu_seconds()
        results, seconds = await self._send(
            THROUGHPUT_STREAMS, THROUGHPUT_STREAMS, _THROUGHPUT_ANSWER_TOKENS
        )
        return {
            "offered": offered_tokens_per_s,
            "tokens_per_s": sum(result.output_tokens for result in results) / seconds,
            "events_per_s": sum(len(result.event_times) for result in results) / seconds,
            "core_share": (self.cpu_seconds() - cpu_seconds_before) / seconds,
        }

    async def _resident_mib_after_wave(self, streams: int) -> float:
        await self._send(streams, concurrency=streams, answer_tokens=_WAVE_ANSWER_TOKENS)
        return sum(service.memory_info().rss for service in self.services) / 2**20

    async def _send(
        self, requests: int, concurrency: int, answer_tokens: int
    ) -> tuple[list[RequestResult], float]:
        workload = Workload(
            requests=requests,
            concurrency=concurrency,
            input_len=_PROMPT_TOKENS,
            output_len=answer_tokens,
            vocab_size=self.vocab_size,
            seed=random.getrandbits(32),
        )
        results, seconds = await run_load(TargetServer(self.gateway_url), workload.lanes(), None)
        for result in results:
            if result.failure:
                raise UserError(f"A request failed: {result.failure}")
        return results, seconds

    def cpu_seconds(self) -> float:
        cpu_times = [service.cpu_times() for service in self.services]
        return sum(times.user + times.system for times in cpu_times)


@asynccontextmanager
async def _running_worker(
    router: str, model: NoModel, streams: int, logs: LogConfig
) -> AsyncIterator[str]:
    """Runs a decode worker in this process, and gives its address."""
    # No limit of the scheduler may be what is measured.
    step_tokens = streams * _CONTEXT_LENGTH
    engine = EngineConfig(
        block_size=_BLOCK_SIZE,
        max_model_len=_CONTEXT_LENGTH,
        max_num_seqs=streams,
        max_num_batched_tokens=step_tokens,
    )
    config = WorkerConfig(role="decode", routers=(router,), engine=engine, logs=logs)
    supervisor = InProcessSupervisor()
    policy = FirstComeFirstServed(prompt_tokens_beside_decodes=step_tokens)
    worker = asyncio.create_task(run_worker(config, supervisor, model.load_replica, policy))
    try:
        failed_or_ready: list[asyncio.Future[Any]] = [worker, supervisor.address]
        await asyncio.wait(failed_or_ready, return_when=asyncio.FIRST_COMPLETED)
        if worker.done():
            # This raises the error that kept the worker from starting.
            worker.result()
        yield supervisor.address.result()
    finally:
        worker.cancel()
        await asyncio.wait([worker])
