"""Runs the same loads on splitserve and on llama-server in turn. See docs/performance.md.

It needs the dev extra, and a llama.cpp folder in which build/bin/llama-server was built natively.
"""

import argparse
import asyncio
import contextlib
import dataclasses
import json
import signal
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import httpx
import psutil

from splitserve.bench.load import TargetServer, run_load
from splitserve.bench.plot import draw
from splitserve.bench.random_model import BENCH_CONFIG
from splitserve.bench.report import LatencyLimits, Run, summarize
from splitserve.bench.workloads import Workload

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
LOADS = {
    "short prompt": Workload(requests=5, concurrency=1, input_len=512, output_len=1),
    "short context": Workload(requests=3, concurrency=1, input_len=32, output_len=128),
    "long": Workload(requests=1, concurrency=1, input_len=4096, output_len=64),
    "streams": Workload(requests=32, concurrency=16, input_len=32, output_len=128),
    "mixed": Workload("mixed"),
}
SINGLE_REQUEST_LOADS = ["short prompt", "short context", "long"]
WARM_UP = Workload(requests=2, output_len=8, seed=-1)


class Setup(NamedTuple):
    """One way to run a server, and the loads that it may be the best for."""

    product: str
    name: str
    flags: str
    loads: list[str]

    @property
    def label(self) -> str:
        return f"{self.product}, {self.name}"


SETUPS = [
    Setup("splitserve", "--prefill none", "--prefill none", list(LOADS)),
    Setup("splitserve", "prefill and decode", "", ["mixed"]),
    Setup("llama.cpp", "-np 1 -fa on", "-np 1 -c 8192 -fa on", SINGLE_REQUEST_LOADS),
    Setup("llama.cpp", "-np 1 -fa off", "-np 1 -c 8192 -fa off", SINGLE_REQUEST_LOADS),
    Setup("llama.cpp", "-fa on", "-np 16 -c 40960 -fa on", ["streams", "mixed"]),
    Setup("llama.cpp", "-fa off", "-np 16 -c 40960 -fa off", ["streams", "mixed"]),
    Setup("llama.cpp", "-fa on -b 128", "-np 16 -c 40960 -fa on -b 128 -ub 128", ["mixed"]),
]


def prefill_tokens_per_s(run: Run) -> float:
    return run["workload"]["input_len"] * 1000 / run["first_token_ms"]["median"]


def decode_tokens_per_s(run: Run) -> float:
    return 1000 / run["per_token_ms"]["median"]


def output_tokens_per_s(run: Run) -> float:
    return run["output_tokens_per_s"]


def first_token_ms(kind: str) -> Callable[[Run], float]:
    return lambda run: run["kinds"][kind]["first_token_ms"]["median"]


class Row(NamedTuple):
    title: str
    load: str
    figure: Callable[[Run], float]
    # This picks the best of several figures.
    best: Callable[[list[float]], float]


ROWS = [
    Row("Prefill, 512 tokens", "short prompt", prefill_tokens_per_s, max),
    Row("Prefill, 4,096 tokens", "long", prefill_tokens_per_s, max),
    Row("One stream, short", "short context", decode_tokens_per_s, max),
    Row("One stream, 4,096", "long", decode_tokens_per_s, max),
    Row("16 streams", "streams", output_tokens_per_s, max),
    Row("Mixed: tokens a second", "mixed", output_tokens_per_s, max),
    Row("Mixed: p99 gap, ms", "mixed", lambda run: run["token_gap_ms"]["p99"], min),
    Row("Mixed: longest gap, ms", "mixed", lambda run: run["token_gap_ms"]["max"], min),
    Row("Mixed: long prompt, ms", "mixed", first_token_ms("long prompt"), min),
    Row("Mixed: chat, ms", "mixed", first_token_ms("chat"), min),
]


def make_checkpoint(folder: Path) -> None:
    """Saves the `bench` model, with random weights, in the form that both servers can read."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    sizes = {name: value for name, value in vars(BENCH_CONFIG).items() if type(value) is int}
    sizes |= {"num_key_value_heads": sizes["num_attention_heads"], "eos_token_id": 2}
    torch.manual_seed(0)
    config = AutoConfig.for_model("deepseek_v3", bos_token_id=1, **sizes)
    AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(folder)
    AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(folder)


def prepare_commands(options: argparse.Namespace) -> dict[str, list[Any]]:
    """Makes the model in each product's format if it is missing, and returns their commands."""
    model = options.folder / "bench"
    if not model.exists():
        make_checkpoint(model)
    gguf = options.folder / "bench-f16.gguf"
    if not gguf.exists():
        converter = options.llama_cpp / "convert_hf_to_gguf.py"
        subprocess.run(
            [sys.executable, converter, model, "--outtype=f16", "--outfile", gguf], check=True
        )
    llama_server = options.llama_cpp / "build/bin/llama-server"
    return {
        "splitserve": [sys.executable, "-m", "splitserve", "up", model, "--grpc-port=0"],
        "llama.cpp": [llama_server, "-m", gguf, "-t", options.threads],
    }


@contextlib.contextmanager
def serving(command: list[Any], log: IO[Any]) -> Iterator[str]:
    """Runs a server on a free port, and gives its URL once it is healthy."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    process = subprocess.Popen([*command, "--port", str(port)], stdout=log, stderr=log)
    try:
        while not is_healthy(url):
            if process.poll() is not None:
                sys.exit(f"{command[0]} ended. See {log.name}.")
            time.sleep(0.2)
        yield url
    finally:
        process.send_signal(signal.SIGINT)
        process.wait()


def is_healthy(url: str) -> bool:
    try:
        return httpx.get(f"{url}/health", trust_env=False).is_success
    except httpx.HTTPError:
        return False


def run_workload(url: str, name: str, workload: Workload) -> Run:
    # psutil reports the shares of CPU time since its previous call.
    psutil.cpu_times_percent()
    results, seconds = asyncio.run(run_load(TargetServer(url), workload.lanes(), workload.seconds))
    figures = summarize(results, seconds, LatencyLimits())
    if figures["failed"]:
        print(f"{name}: {figures['failures']}", file=sys.stderr)
    # This is the time that a virtual machine's host gave to other guests.
    figures["stolen_percent"] = psutil.cpu_times_percent().steal
    return {"name": name, "workload": dataclasses.asdict(workload)} | figures


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_cpp", type=Path)
    parser.add_argument("folder", type=Path, help="for the checkpoint and the results")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", default="2")
    parser.add_argument("--loads", nargs="+", choices=LOADS, default=list(LOADS))
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    commands = prepare_commands(options)
    runs: dict[str, list[Run]] = {load: [] for load in LOADS}
    with (options.folder / "servers.log").open("w") as log:
        for round_number in range(options.rounds):
            for setup in SETUPS:
                loads = [load for load in setup.loads if load in options.loads]
                if not loads:
                    continue
                with serving([*commands[setup.product], *setup.flags.split()], log) as url:
                    run_workload(url, setup.label, WARM_UP)
                    # Each run of a server has a new seed, so that none finds its prompts cached.
                    for seed, load in enumerate(loads, start=100 * round_number + 2):
                        workload = dataclasses.replace(LOADS[load], seed=seed)
                        runs[load].append(run_workload(url, setup.label, workload))
                (options.folder / "runs.json").write_text(json.dumps(runs))
    print_report(runs)
    if runs["mixed"]:
        draw(runs["mixed"], options.folder / "mixed.png")


def print_report(runs: dict[str, list[Run]]) -> None:
    """Prints each setup's median over the rounds, and its ratio to llama.cpp's best."""
    for row in ROWS:
        figures: dict[str, list[float]] = {}
        for run in runs[row.load]:
            figures.setdefault(run["name"], []).append(row.figure(run))
        medians = {name: statistics.median(values) for name, values in figures.items()}
        llama_cpp = [median for name, median in medians.items() if name.startswith("llama.cpp")]
        for name, median in medians.items():
            print(f"{row.title:24}{name:32}{median:10,.1f}{median / row.best(llama_cpp):8.2f} x")


if __name__ == "__main__":
    main()
