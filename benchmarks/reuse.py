"""Measures pulls and the disk tier on clusters of the `bench` model. See docs/caching.md."""

import argparse
import random
import statistics
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import IO, Any

import httpx
from servers import WARM_UP, folder_parser, in_checkout, run_workload, serving, splitserve_command

from splitserve.bench.workloads import LATER_TURN, Workload

AGENTS = Workload("agent", turns=4, input_len=128, output_len=512, turn_len=128)
CONVERSATIONS = (1, 8)
NOTHING_TO_HIT = Workload(requests=64, concurrency=16, input_len=256, output_len=256)
LONG_PROMPT_TOKENS = 4096
STREAMS = 16
STREAM_PROMPT_TOKENS = 256
STREAM_ANSWER_TOKENS = 768


def complete(url: str, prompt: list[int], answer_tokens: int = 1) -> Any:
    body = {"prompt": prompt, "max_tokens": answer_tokens, "ignore_eos": True}
    response = httpx.post(f"{url}/v1/completions", json=body, timeout=1800, trust_env=False)
    return response.raise_for_status().json()


def random_prompt(tokens: int) -> list[int]:
    return random.choices(range(20, 30_000), k=tokens)


def workers_of(url: str) -> list[Any]:
    workers: list[Any] = httpx.get(f"{url}/status", trust_env=False).json()["workers"]
    return workers


def agents(command: list[Any], options: argparse.Namespace, log: IO[Any]) -> None:
    commands = {"this checkout": command}
    if options.earlier:
        commands["earlier"] = in_checkout(options.earlier, command)
    medians: dict[tuple[int, str], list[float]] = defaultdict(list)
    for seed, name in product(range(options.rounds), commands):
        with serving(commands[name], log) as url:
            run_workload(url, name, WARM_UP)
            for count in CONVERSATIONS:
                workload = replace(AGENTS, requests=count, seed=100 * count + seed)
                run = run_workload(url, name, workload)
                medians[count, name].append(run["kinds"][LATER_TURN]["first_token_ms"]["median"])
    for (count, name), values in sorted(medians.items()):
        rounds = ", ".join(f"{value:,.0f}" for value in values)
        print(f"Later turns of {count}, {name}: {statistics.median(values):,.0f} ms ({rounds})")


def restart(command: list[Any], options: argparse.Namespace, log: IO[Any]) -> None:
    """Each cluster answers a short prompt first, so that neither time includes its warming up."""
    for _ in range(options.rounds):
        prompt = random_prompt(LONG_PROMPT_TOKENS)
        seconds = []
        with tempfile.TemporaryDirectory(dir=options.folder) as cache:
            for layouts in ([], ["--prefill=pp=2", "--decode=tp=2"]):
                with serving([*command, f"--disk-cache={cache}", *layouts], log) as url:
                    complete(url, random_prompt(40))
                    began_at = time.monotonic()
                    complete(url, prompt)
                    seconds.append(time.monotonic() - began_at)
        cold, warm = seconds
        print(f"Cold: {cold:.2f} s. After a restart: {warm:.3f} s, {cold / warm:.0f} times sooner.")


def overhead(command: list[Any], options: argparse.Namespace, log: IO[Any]) -> None:
    """Both clusters stay up and take turns, so that the machine's drift falls on both alike."""
    rates = []
    gaps = []
    with (
        tempfile.TemporaryDirectory(dir=options.folder) as cache,
        serving(command, log) as without,
        serving([*command, f"--disk-cache={cache}"], log) as with_disk,
    ):
        urls = [without, with_disk]
        for url in urls:
            run_workload(url, "warm-up", replace(NOTHING_TO_HIT, requests=16, seed=-1))
        for seed in range(options.rounds):
            urls.reverse()
            runs = {url: run_workload(url, url, replace(NOTHING_TO_HIT, seed=seed)) for url in urls}
            rate = [runs[url]["output_tokens_per_s"] for url in (with_disk, without)]
            gap = [runs[url]["token_gap_ms"]["p99"] for url in (with_disk, without)]
            rates.append(rate[0] / rate[1])
            gaps.append(gap[0] / gap[1])
            print(
                "With and without: {:.0f}, {:.0f} tokens/s; p99 {:.1f}, {:.1f} ms".format(
                    *rate, *gap
                )
            )
    print(
        f"With the disk tier, throughput is {statistics.median(rates):.3f} times that without, and "
        f"p99 inter-token latency {statistics.median(gaps):.3f} times."
    )


def drain(command: list[Any], options: argparse.Namespace, log: IO[Any]) -> None:
    """Round robin gives each of two decode workers half of the streams, and one is drained."""
    flags = ["--decode=tp=1", "--decode=tp=1", "--routing-policy=round-robin"]
    streams = 2 * STREAMS
    with serving([*command, *flags], log) as url, ThreadPoolExecutor(streams) as threads:
        answers = [
            threads.submit(complete, url, random_prompt(STREAM_PROMPT_TOKENS), STREAM_ANSWER_TOKENS)
            for _ in range(streams)
        ]
        while httpx.get(f"{url}/status", trust_env=False).json()["queued_requests"] or not any(
            worker["running"] for worker in workers_of(url)
        ):
            time.sleep(1)
        before = {worker["id"]: worker["counters"] for worker in workers_of(url)}
        leaving = next(worker["id"] for worker in workers_of(url) if worker["role"] == "decode")
        httpx.post(f"{url}/workers/{leaving}/drain", trust_env=False).raise_for_status()
        last = dict(before)
        while not all(answer.done() for answer in answers):
            last |= {worker["id"]: worker["counters"] for worker in workers_of(url)}
            time.sleep(0.5)
        last |= {worker["id"]: worker["counters"] for worker in workers_of(url)}
    moved = sum(answer.result()["splitserve"]["failovers"] for answer in answers)
    needed = streams * (STREAM_PROMPT_TOKENS + STREAM_ANSWER_TOKENS - 1)
    recomputed = sum(counters["computed_tokens"] for counters in last.values()) - needed
    held = sum(
        counters["prompt_tokens"] - before.get(worker, {}).get("prompt_tokens", 0)
        for worker, counters in last.items()
        if worker.startswith("decode")
    )
    print(f"{moved} streams moved with {held:,} tokens, of which {recomputed} were recomputed.")


def main() -> None:
    measurements = {each.__name__: each for each in (agents, restart, overhead, drain)}
    parser = folder_parser(__doc__)
    parser.add_argument("--earlier", type=Path, help="another checkout, with its kernels built")
    parser.add_argument("--only", choices=list(measurements))
    options = parser.parse_args()
    command = splitserve_command(options.folder)
    with (options.folder / "servers.log").open("w") as log:
        for name, measure in measurements.items():
            if options.only in (None, name):
                measure(command, options, log)


if __name__ == "__main__":
    main()
