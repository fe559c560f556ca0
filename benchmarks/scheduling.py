"""Measures overtaking and steering on clusters of the `bench` model. See docs/scheduling.md."""

import contextlib
import os
import random
import signal
import statistics
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import httpx
from servers import folder_parser, serving, splitserve_command

SHORT_TOKENS = 150
LONG_TOKENS = 2048
LONG_PROMPTS = 3
ANSWER_TOKENS = 32
PHASE_SECONDS = 30
STOPPED_SHARE = 0.9


def complete(url: str, prompt_tokens: int, answer_tokens: int = 1, **fields: Any) -> Any:
    prompt = random.choices(range(20, 30_000), k=prompt_tokens)
    body = {"prompt": prompt, "max_tokens": answer_tokens, "ignore_eos": True, **fields}
    response = httpx.post(f"{url}/v1/completions", json=body, timeout=600, trust_env=False)
    return response.raise_for_status().json()


def first_token_seconds(url: str, prompt_tokens: int, priority: int) -> float:
    began_at = time.monotonic()
    complete(url, prompt_tokens, priority=priority)
    return time.monotonic() - began_at


def overtaking(url: str, rounds: int) -> None:
    cases = {"A short prompt": (SHORT_TOKENS, 0), "An urgent long prompt": (LONG_TOKENS, -1)}
    for name, case in cases.items():
        alone = []
        behind = []
        for _ in range(rounds):
            alone.append(first_token_seconds(url, *case))
            with ThreadPoolExecutor() as threads:
                others = [threads.submit(complete, url, LONG_TOKENS) for _ in range(LONG_PROMPTS)]
                time.sleep(random.uniform(0.5, 1.5))
                behind.append(first_token_seconds(url, *case))
                for other in others:
                    other.result()
        ratio = statistics.median(behind) / statistics.median(alone)
        print(
            f"{name}: {statistics.median(alone):.2f} s alone, {statistics.median(behind):.2f} s "
            f"behind {LONG_PROMPTS} long ones ({ratio:.2f} x)."
        )


@contextlib.contextmanager
def throttled(pid: int, period: float) -> Iterator[None]:
    is_over = threading.Event()

    def stop_and_continue() -> None:
        while not is_over.is_set():
            os.kill(pid, signal.SIGSTOP)
            is_over.wait(STOPPED_SHARE * period)
            os.kill(pid, signal.SIGCONT)
            is_over.wait((1 - STOPPED_SHARE) * period)

    thread = threading.Thread(target=stop_and_continue)
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()


def share_of(url: str, worker_id: str) -> float:
    """The share of a lone client's requests that a decode worker gets."""
    deadline = time.monotonic() + PHASE_SECONDS
    workers = []
    while time.monotonic() < deadline:
        workers.append(complete(url, 32, ANSWER_TOKENS)["splitserve"]["decode_worker"])
    return workers.count(worker_id) / len(workers)


def steering(url: str) -> None:
    workers = httpx.get(f"{url}/status", trust_env=False).json()["workers"]
    worker = next(worker for worker in workers if worker["role"] == "decode")
    for period in (1, 0.1, 0.01):
        with throttled(worker["pids"][0], period):
            while_slow = share_of(url, worker["id"])
        afterwards = share_of(url, worker["id"])
        print(
            f"Stopped for {STOPPED_SHARE:.0%} of every {period:g} s, a worker got {while_slow:.0%} "
            f"of the requests, and {afterwards:.0%} in the {PHASE_SECONDS} s after that."
        )


def main() -> None:
    parser = folder_parser(__doc__)
    parser.add_argument("--only", choices=["overtaking", "steering"])
    options = parser.parse_args()
    command = splitserve_command(options.folder)
    with (options.folder / "servers.log").open("w") as log:
        if options.only != "steering":
            with serving(command, log) as url:
                complete(url, SHORT_TOKENS)
                overtaking(url, options.rounds)
        if options.only != "overtaking":
            with serving([*command, "--decode=tp=1", "--decode=tp=1"], log) as url:
                steering(url)


if __name__ == "__main__":
    main()
