"""Compares multiplexed calls with a plain gRPC stream for each call.

Usage: multiplexing.py [MODEL] [--rounds N]

Two clusters run side by side, each with a real gateway, a real router and a decode worker that has
no model. In one of them this script replaces the multiplexing caller with plain streams, on both
hops. Runs alternate between the two, and each figure is the median over the rounds. Gateways and
routers share one core, and the workers and the clients have the others.

Only MODEL's tokenizer is used, and without it the demo model's. It takes about two minutes.
"""

import argparse
import asyncio
import json
import math
import multiprocessing
import os
import random
import statistics
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import aiohttp
import uvloop

from splitserve.bench.no_model import NoModel
from splitserve.checkpoint.find import find_model
from splitserve.config import EngineConfig, GatewayConfig, RouterConfig, WorkerConfig
from splitserve.engine.policy import FirstComeFirstServed
from splitserve.gateway import upstream
from splitserve.gateway.app import run_gateway
from splitserve.router.serve import run_router
from splitserve.rpc import channels
from splitserve.rpc.lifecycle import InProcessSupervisor
from splitserve.text.files import TextFiles
from splitserve.v1.decode_pb2_grpc import DecodeStub
from splitserve.v1.router_pb2 import GenerateReply
from splitserve.v1.router_pb2_grpc import RouterStub
from splitserve.worker.run import run_worker

VARIANTS = ("multiplexed", "plain")
PROMPT_TOKENS = 32
CONTEXT_LENGTH = 8192
MAX_STREAMS = 128
LATENCY_REQUESTS = 100


@dataclass(frozen=True)
class Load:
    streams: int
    answer_tokens: int
    # The worker makes tokens no faster than this. Without a limit, tokens that come faster than
    # they are read share a reply, so the paced loads are the ones to compare for CPU per token.
    offered_tokens_per_s: float = math.inf

    def __str__(self):
        is_paced = math.isfinite(self.offered_tokens_per_s)
        pace = f"{self.offered_tokens_per_s:,} tokens/s offered" if is_paced else "unpaced"
        return f"{self.streams} x {self.answer_tokens:,} tokens, {pace}"


LOADS = [
    Load(streams=1, answer_tokens=500, offered_tokens_per_s=250),
    Load(streams=1, answer_tokens=4000),
    Load(streams=MAX_STREAMS, answer_tokens=64, offered_tokens_per_s=2000),
    Load(streams=MAX_STREAMS, answer_tokens=400),
]


class PlainCaller:
    """Stands in for MultiplexCaller, and opens Router.Generate or Decode.Decode for each call."""

    def __init__(self, channel, stream_metadata, reply_type):
        self._metadata = dict(stream_metadata)
        if reply_type is GenerateReply:
            self._method = RouterStub(channel).Generate
        else:
            self._method = DecodeStub(channel).Decode

    def call(self, request, *, metadata=(), timeout=None):
        merged = self._metadata | dict(metadata)
        return self._method(request, metadata=tuple(merged.items()), timeout=timeout)

    async def close(self):
        pass


def service_main(config, variant, model, cores, pipe):
    """Runs one service as a process. It sends its address, and then answers `Service.ask`."""
    os.sched_setaffinity(0, cores)
    if variant == "plain":
        for module in (upstream, channels):
            assert hasattr(module, "MultiplexCaller"), f"{module.__name__} has nothing to replace"
            module.MultiplexCaller = PlainCaller

    def answer_parent():
        try:
            offered_tokens_per_s = pipe.recv()
        except EOFError:
            os._exit(0)
        model.tokens_per_s = offered_tokens_per_s
        pipe.send(time.process_time())

    async def serve():
        asyncio.get_running_loop().add_reader(pipe.fileno(), answer_parent)
        supervisor = InProcessSupervisor()
        supervisor.address.add_done_callback(lambda address: pipe.send(address.result()))
        if isinstance(config, RouterConfig):
            await run_router(config, supervisor)
        elif isinstance(config, GatewayConfig):
            await run_gateway(config, supervisor)
        else:
            policy = FirstComeFirstServed(config.engine.step_tokens)
            await run_worker(config, supervisor, model.load_replica, policy)

    uvloop.run(serve())


class Service:
    def __init__(self, pipe):
        self._pipe = pipe
        self.address = pipe.recv()

    def ask(self, offered_tokens_per_s):
        """Sets the pace, which only a worker heeds, and returns the process's CPU seconds."""
        self._pipe.send(offered_tokens_per_s)
        return self._pipe.recv()


@contextmanager
def running(config, variant, model, cores):
    context = multiprocessing.get_context("spawn")
    pipe, child_pipe = context.Pipe()
    process = context.Process(target=service_main, args=(config, variant, model, cores, child_pipe))
    process.start()
    child_pipe.close()
    try:
        yield Service(pipe)
    finally:
        process.kill()
        process.join()


@dataclass(frozen=True)
class Cluster:
    gateway: Service
    router: Service
    worker: Service
    vocab_size: int

    async def measure_latency(self, session):
        samples = []
        for _ in range(LATENCY_REQUESTS):
            began = time.perf_counter()
            await self._complete(session, answer_tokens=1)
            samples.append(time.perf_counter() - began)
        return 1000 * statistics.median(samples)

    async def measure_load(self, session, load):
        services = {"gateway": self.gateway, "router": self.router, "worker": self.worker}
        pace = load.offered_tokens_per_s
        cpu_before = {name: service.ask(pace) for name, service in services.items()}
        began = time.perf_counter()
        events = await asyncio.gather(
            *(self._complete(session, load.answer_tokens) for _ in range(load.streams))
        )
        seconds = time.perf_counter() - began
        tokens = load.streams * load.answer_tokens
        cpu_per_token = {
            name: 1e6 * (service.ask(math.inf) - cpu_before[name]) / tokens
            for name, service in services.items()
        }
        return {
            "tokens/s": tokens / seconds,
            "events/s": sum(events) / seconds,
            "CPU us/token": sum(cpu_per_token.values()),
            **cpu_per_token,
        }

    async def _complete(self, session, answer_tokens):
        """Streams one answer to its end, and returns the number of events that had its tokens."""
        body = {
            "prompt": random.choices(range(self.vocab_size), k=PROMPT_TOKENS),
            "max_tokens": answer_tokens,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        async with session.post(f"{self.gateway.address}/v1/completions", json=body) as response:
            response.raise_for_status()
            *token_events, usage_event, _done = (await response.read()).rstrip().split(b"\n\n")
        ending = json.loads(usage_event.removeprefix(b"data: "))
        if ending.get("usage", {}).get("completion_tokens") != answer_tokens:
            raise RuntimeError(f"An answer was cut short: {ending}")
        return len(token_events)


def start_cluster(stack, variant, text, vocab_size, service_cores, client_cores):
    def start(config, cores):
        return stack.enter_context(running(config, variant, NoModel(text, vocab_size), cores))

    router = start(RouterConfig(grpc_port=0), service_cores)
    gateway = start(GatewayConfig(routers=(router.address,), port=0), service_cores)
    # No limit of the scheduler may be what is measured.
    engine = EngineConfig(
        max_model_len=CONTEXT_LENGTH,
        max_num_seqs=MAX_STREAMS,
        max_num_batched_tokens=MAX_STREAMS * PROMPT_TOKENS,
    )
    worker = start(WorkerConfig(routers=(router.address,), engine=engine), client_cores)
    return Cluster(gateway, router, worker, vocab_size)


async def compare(clusters, rounds):
    """Returns each round's latency for each variant, and its figures for each load and variant."""
    latencies = {variant: [] for variant in VARIANTS}
    figures = {(load, variant): [] for load in LOADS for variant in VARIANTS}
    order = list(VARIANTS)
    # A gateway closes a connection that idles during the other's run, so none is used again.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    async with aiohttp.ClientSession(connector=connector) as session:
        for cluster in clusters.values():
            warm_up = Load(streams=MAX_STREAMS, answer_tokens=8)
            await cluster.measure_load(session, warm_up)
        for _ in range(rounds):
            for variant in order:
                latencies[variant].append(await clusters[variant].measure_latency(session))
            for load in LOADS:
                for variant in order:
                    result = await clusters[variant].measure_load(session, load)
                    figures[load, variant].append(result)
            order.reverse()
    return latencies, figures


def print_report(latencies, figures):
    for variant, samples in latencies.items():
        print(f"One-token request, {variant}: {statistics.median(samples):.2f} ms")
    print("\nCPU us/token is the sum of the three columns after it.")
    for load in LOADS:
        columns = list(figures[load, VARIANTS[0]][0])
        print(f"\n{load}")
        print(" " * 12 + "".join(f"{column:>14}" for column in columns))
        for variant in VARIANTS:
            rounds = figures[load, variant]
            medians = [statistics.median(result[column] for result in rounds) for column in columns]
            print(f"{variant:<12}" + "".join(f"{median:>14,.0f}" for median in medians))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", nargs="?", help="For its tokenizer. Without it, the demo.")
    parser.add_argument("--rounds", type=int, default=4)
    arguments = parser.parse_args()

    cores = os.sched_getaffinity(0)
    if len(cores) < 2:
        parser.error("This benchmark needs two cores.")
    service_cores = {min(cores)}
    client_cores = cores - service_cores
    _, checkpoint = find_model(arguments.model, lambda config: None)
    text = TextFiles.read(checkpoint.folder)
    vocab_size = checkpoint.config.vocab_size

    os.sched_setaffinity(0, client_cores)
    with ExitStack() as stack:
        clusters = {
            variant: start_cluster(stack, variant, text, vocab_size, service_cores, client_cores)
            for variant in VARIANTS
        }
        latencies, figures = uvloop.run(compare(clusters, arguments.rounds))
    print_report(latencies, figures)


if __name__ == "__main__":
    main()
