"""Runs `bench overhead` with and without traces, in turn. See docs/performance.md."""

import argparse
import json
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc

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


def overhead(*flags: str) -> dict[str, float]:
    command = [sys.executable, "-m", "splitserve", "bench", "overhead", "--json", "--streams=128"]
    report = json.loads(subprocess.check_output([*command, *flags]))
    _, unpaced = report["loads"]
    return {
        "A one-token request, ms": report["request_ms"],
        "Added to it, ms": report["request_ms"] - report["direct_ms"],
        "Tokens a second": unpaced["tokens_per_s"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=8)
    options = parser.parse_args()
    sizes: list[int] = []
    collector, endpoint = start_collector(sizes)
    flag = f"--otlp-traces-endpoint={endpoint}"
    rounds = [(overhead(), overhead(flag)) for _ in range(options.rounds)]
    collector.stop(None)

    print(f"The collector got {sum(sizes):,} bytes.")
    for name in rounds[0][0]:
        plain, traced = ([each[index][name] for each in rounds] for index in (0, 1))
        ratios = [after / before for before, after in zip(plain, traced, strict=True)]
        print(
            f"{name:26}{statistics.median(plain):10,.2f}{statistics.median(traced):10,.2f} traced: "
            f"{statistics.median(ratios):.3f} x, from {min(ratios):.2f} to {max(ratios):.2f}"
        )


if __name__ == "__main__":
    main()
