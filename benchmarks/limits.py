"""Sends the largest legal request of each kind, and one past each limit, while a bystander streams.

Usage: limits.py [WORD ...]

With words, it runs only the rows whose names have one. It starts a real cluster on a checkpoint of
its own, needs Linux and transformers, and exits with 1 if a figure misses its target.
docs/performance.md describes the method.
"""

import multiprocessing
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import grpc
import httpx
import psutil
from against_llama_cpp import serving
from limits_cases import CONTEXT, KINDS, Kind, Request, chat, completion, token_ids
from limits_checkpoint import write_checkpoint
from memory import COMMAND, MIB, peak_bytes

MAX_GAP_SECONDS = 0.5
MAX_REFUSAL_SECONDS = 1
ALLOWED_GROWTH_BYTES = 100 * MIB
ALLOWED_GROWTH_PER_BODY_BYTE = 10
# This is the reading of "about tenfold".
MAX_SCALING = 12

# An allocator takes memory in large pieces, so a smaller growth is counted as this.
_LEAST_GROWTH_BYTES = 2 * MIB
_HEALTH_INTERVAL_SECONDS = 0.1
_SCALING_ROUNDS = 3
_SERVICES = ("gateway", "router", "decode", "prefill")


class Scaling(NamedTuple):
    name: str
    smaller: int
    make: Callable[[int], Request]
    # CPU time is counted in hundredths of a second, so a quick request is sent many times.
    repeats: int


SCALINGS = [
    Scaling(
        "messages",
        100,
        lambda count: chat([{"role": "user", "content": "the fox ran " * 8}] * count),
        10,
    ),
    Scaling("prompt tokens", 8000, lambda count: completion(" fox" * count), 10),
    Scaling(
        "answer tokens",
        2000,
        lambda count: completion(max_tokens=count, ignore_eos=True, temperature=0),
        1,
    ),
]


def bystand(url: str, pipe: Connection) -> None:
    """Between each two messages, streams and asks for /health. It has a process to itself."""
    body = {"prompt": "fox", "max_tokens": CONTEXT - 10, "ignore_eos": True, "stream": True}
    with (
        httpx.Client(base_url=url, trust_env=False, timeout=60) as http,
        ThreadPoolExecutor(1) as thread,
    ):

        def poll_health() -> set[int]:
            statuses = {http.get("/health").status_code}
            while not pipe.poll(_HEALTH_INTERVAL_SECONDS):
                statuses.add(http.get("/health").status_code)
            return statuses

        while pipe.recv():
            with http.stream("POST", "/v1/completions", json=body) as response:
                pieces = response.iter_raw()
                next(pieces)
                arrivals = [time.monotonic()]
                health = thread.submit(poll_health)
                pipe.send("streaming")
                for _ in pieces:
                    arrivals.append(time.monotonic())
                    if health.done():
                        break
                else:
                    # The stream failed, which is a gap with no end.
                    arrivals.append(float("inf"))
            statuses = health.result()
            pipe.recv()
            pipe.send((max(later - earlier for earlier, later in pairwise(arrivals)), statuses))


class Bench:
    def __init__(self, http: httpx.Client, router: grpc.Channel, bystander: Connection) -> None:
        self.misses = 0
        self._http = http
        self._router = router
        self._bystander = bystander
        self._processes = {}
        for process in psutil.Process().children(recursive=True):
            for service in set(_SERVICES) & set(process.cmdline()):
                self._processes[service] = process
        for worker in http.get("/status").json()["workers"]:
            self._processes[worker["role"]] = psutil.Process(worker["pids"][0])

    def check_scaling(self, scaling: Scaling) -> None:
        smaller_request = scaling.make(scaling.smaller)
        larger_request = scaling.make(10 * scaling.smaller)
        smaller_rounds = []
        larger_rounds = []
        # The sizes take turns, and for as long, so that a change in the machine's speed falls on
        # both.
        for _ in range(_SCALING_ROUNDS):
            smaller_rounds.append(self._costs(smaller_request, 10 * scaling.repeats))
            larger_rounds.append(self._costs(larger_request, scaling.repeats))
        print(f"{scaling.smaller:,} to {10 * scaling.smaller:,} {scaling.name}")
        for name in smaller_rounds[0]:
            before = statistics.median(costs[name] for costs in smaller_rounds)
            after = statistics.median(costs[name] for costs in larger_rounds)
            ratio = after / before
            figure = self._judged(f"{ratio:.1f} x", ratio <= MAX_SCALING)
            amounts = f"{before:8.1f} to {after:8.1f}"
            print(f"  {name:<18}{amounts}  {figure} (at most {MAX_SCALING} x)")

    def check_kind(self, kind: Kind) -> None:
        largest = kind.limit.most if kind.largest is None else kind.largest
        if largest:
            self._check_request(kind, kind.make(largest), is_legal=True)
        self._check_request(kind, kind.make(kind.limit.most + 1), is_legal=False)

    def _check_request(self, kind: Kind, request: Request, is_legal: bool) -> None:
        self._bystander.send("begin")
        self._bystander.recv()
        with self._measuring_growth() as growth:
            began_at = time.monotonic()
            status, error = request.send(self._http, self._router)
            seconds = time.monotonic() - began_at
        self._bystander.send("end")
        gap, health = self._bystander.recv()

        is_right = status == 200
        is_in_time = True
        if not is_legal:
            is_right = status < 500 and kind.limit.what in error
            is_in_time = seconds <= MAX_REFUSAL_SECONDS
        allowed = max(ALLOWED_GROWTH_BYTES, ALLOWED_GROWTH_PER_BODY_BYTE * len(request.body))
        cells = [
            f"{len(request.body) / MIB:.1f}",
            self._judged(str(status), is_right),
            self._judged(f"{seconds:.2f}", is_in_time),
            self._judged(f"{gap:.2f}", gap < MAX_GAP_SECONDS),
            self._judged(str(max(health)), health == {200}),
            *(
                self._judged(str(growth[name] // MIB), growth[name] <= allowed)
                for name in _SERVICES
            ),
            str(allowed // MIB),
        ]
        print_row(f"{kind.name}: {'largest' if is_legal else 'past'}", cells)
        if not is_right:
            print(f"  {error[:300]}")

    def _costs(self, request: Request, repeats: int) -> dict[str, float]:
        """What a request costs the gateway and the router."""
        with self._measuring_growth() as growth:
            before = self._cpu_seconds()
            for _ in range(repeats):
                status, error = request.send(self._http, self._router)
                if status != 200:
                    sys.exit(f"A request failed with {status}: {error}")
            after = self._cpu_seconds()
        costs = {}
        for name in ("gateway", "router"):
            costs[f"{name} CPU ms"] = 1000 * (after[name] - before[name]) / repeats
            costs[f"{name} MiB"] = max(growth[name], _LEAST_GROWTH_BYTES) / MIB
        return costs

    def _cpu_seconds(self) -> dict[str, float]:
        return {name: sum(process.cpu_times()[:2]) for name, process in self._processes.items()}

    @contextmanager
    def _measuring_growth(self) -> Iterator[dict[str, int]]:
        """After the block, the result has each service's peak memory less what it had before."""
        folders = {name: Path(f"/proc/{process.pid}") for name, process in self._processes.items()}
        before = {}
        for name, folder in folders.items():
            # This lowers the peak to the present size.
            (folder / "clear_refs").write_text("5")
            before[name] = peak_bytes((folder / "status").read_text())
        growth: dict[str, int] = {}
        yield growth
        for name, folder in folders.items():
            growth[name] = max(0, peak_bytes((folder / "status").read_text()) - before[name])

    def _judged(self, figure: str, meets_target: bool) -> str:
        if meets_target:
            return figure
        self.misses += 1
        return f"{figure} MISS"


def print_row(name: str, cells: list[str]) -> None:
    print(f"{name:<34}" + "".join(f"{cell:>10}" for cell in cells), flush=True)


@contextmanager
def running_bench() -> Iterator[Bench]:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        write_checkpoint(folder)
        log = stack.enter_context(tempfile.NamedTemporaryFile("w", delete=False, suffix=".log"))
        print(f"The cluster's output is in {log.name}.")
        up = [*COMMAND, "up", folder, "--grpc-port=0", f"--kv-cache-tokens={4 * CONTEXT}"]
        url = stack.enter_context(serving(up, log))
        http = stack.enter_context(httpx.Client(base_url=url, trust_env=False, timeout=600))
        while not (found := re.search(r"gRPC +(\S+)", Path(log.name).read_text())):
            time.sleep(0.1)
        options = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]
        router = stack.enter_context(grpc.insecure_channel(found[1], options))
        processes = multiprocessing.get_context("spawn")
        pipe, far_end = processes.Pipe()
        bystander = processes.Process(target=bystand, args=(url, far_end))
        bystander.start()
        stack.callback(bystander.kill)
        # The first requests load code and make buffers, which is no growth.
        for request in (chat(), completion(token_ids(2000), n=8, logprobs=5)):
            request.send(http, router)
        yield Bench(http, router, pipe)


def main() -> None:
    def is_chosen(name: str) -> bool:
        return any(word in name for word in sys.argv[1:] or [""])

    with running_bench() as bench:
        for scaling in SCALINGS:
            if is_chosen(f"scaling: {scaling.name}"):
                bench.check_scaling(scaling)
        growths = [f"+{name}" for name in _SERVICES]
        print_row(
            "\nRequest (sizes in MiB, times in s) ",
            ["body", "status", "time", "gap", "/health", *growths, "allowed"],
        )
        print_row(
            "Target", ["", "< 500", f"past: {MAX_REFUSAL_SECONDS}", f"< {MAX_GAP_SECONDS}", "200"]
        )
        for kind in KINDS:
            if is_chosen(kind.name):
                bench.check_kind(kind)
    print(f"{bench.misses} figures missed their targets.")
    sys.exit(1 if bench.misses else 0)


if __name__ == "__main__":
    main()
