"""Measures what traces cost in `bench overhead`. See docs/performance.md.

Separate runs of that command differ by far more than the cost. This therefore keeps two sets of
its services running, one with traces, and has them take short turns.
"""

import argparse
import statistics
from concurrent.futures import ThreadPoolExecutor

import grpc
import uvloop

from splitserve.bench.overhead import THROUGHPUT_STREAMS, Benchmark, running_services, split_cores

LATENCY_TURNS = 400
REQUESTS_IN_A_TURN = 5
SERVICE = "opentelemetry.proto.collector.trace.v1.TraceService"


def start_collector(sizes: list[int]) -> tuple[grpc.Server, str]:
    """It only notes the size of each export, as a real collector would not share these cores."""

    def export(request: bytes, context: grpc.ServicerContext) -> bytes:
        sizes.append(len(request))
        return b""

    methods = {"Export": grpc.unary_unary_rpc_method_handler(export)}
    handler = grpc.method_handlers_generic_handler(SERVICE, methods)
    server = grpc.server(ThreadPoolExecutor(1), [handler])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    return server, f"grpc://127.0.0.1:{port}"


async def compare(plain: Benchmark, traced: Benchmark, rounds: int) -> None:
    def show(title: str, figures: list[float]) -> None:
        print(f"{title:34}{figures[0]:10,.2f}{figures[1]:10,.2f}{figures[1] / figures[0]:8.3f} x")

    both = [plain, traced]
    async with plain.running_worker(THROUGHPUT_STREAMS), traced.running_worker(THROUGHPUT_STREAMS):
        for benchmark in both:
            await benchmark.time_requests(50)
        latencies: list[list[float]] = [[], []]
        cpu_seconds = [benchmark.cpu_seconds() for benchmark in both]
        for turn in range(2 * LATENCY_TURNS):
            latencies[turn % 2] += await both[turn % 2].time_requests(REQUESTS_IN_A_TURN)
        show("A one-token request, ms", [1000 * statistics.median(each) for each in latencies])
        spent = [
            each.cpu_seconds() - before for each, before in zip(both, cpu_seconds, strict=True)
        ]
        show(
            "The services' CPU time for it, ms", [1000 * each / len(latencies[0]) for each in spent]
        )

        rates: list[list[float]] = [[], []]
        for number in range(rounds):
            # Each set goes first in half of the rounds.
            for index in (number % 2, 1 - number % 2):
                load = await both[index].throughput(None)
                rates[index].append(load["tokens_per_s"])
        show("Tokens a second", [statistics.fmean(each) for each in rates])
        ratios = [with_traces / without for without, with_traces in zip(*rates, strict=True)]
        error = statistics.stdev(ratios) / rounds**0.5
        print(f"The standard error of the last ratio is {error:.3f}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=60, help="of the throughput")
    options = parser.parse_args()
    sizes: list[int] = []
    cores = split_cores()
    collector, endpoint = start_collector(sizes)
    with (
        running_services(None, cores, None) as plain,
        running_services(None, cores, endpoint) as traced,
    ):
        uvloop.run(compare(plain, traced, options.rounds))
    collector.stop(None)
    print(f"The collector got {sum(sizes):,} bytes.")


if __name__ == "__main__":
    main()
