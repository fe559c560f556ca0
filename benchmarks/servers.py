"""Starts the servers that the benchmarks compare, on the `bench` model, and loads them."""

import argparse
import asyncio
import contextlib
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import httpx
import psutil

from splitserve.bench.load import TargetServer, run_load
from splitserve.bench.random_model import BENCH_CONFIG
from splitserve.bench.report import LatencyLimits, Run, make_run
from splitserve.bench.workloads import Workload

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
WARM_UP = Workload(requests=2, output_len=8, seed=-1)
NO_LIMITS = LatencyLimits()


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


def splitserve_command(folder: Path) -> list[Any]:
    """Makes the model in this folder if it is missing."""
    model = folder.resolve() / "bench"
    if not model.exists():
        make_checkpoint(model)
    return [sys.executable, "-m", "splitserve", "up", model, "--grpc-port=0"]


def folder_parser(description: str | None, *leading_paths: str) -> argparse.ArgumentParser:
    """The options of every benchmark that serves the model. `leading_paths` precede the folder."""
    parser = argparse.ArgumentParser(description=description)
    for name in leading_paths:
        parser.add_argument(name, type=Path)
    parser.add_argument("folder", type=Path, help="for the checkpoint and the results")
    parser.add_argument("--rounds", type=int, default=3)
    return parser


def comparison_parser(description: str | None) -> argparse.ArgumentParser:
    parser = folder_parser(description, "llama_cpp")
    parser.add_argument("--earlier", type=Path, help="another checkout, with its kernels built")
    parser.add_argument("--threads", default="2")
    return parser


def make_gguf(llama_cpp: Path, model: Path, stem: Path, kind: str) -> Path:
    """Converts a checkpoint to a type such as f16 or Q4_0, unless that has been done."""
    gguf = Path(f"{stem}-{kind}.gguf")
    if gguf.exists():
        return gguf
    if kind == "f16":
        converter = llama_cpp / "convert_hf_to_gguf.py"
        command = [sys.executable, converter, model, "--outtype=f16", "--outfile", gguf]
    else:
        wide = make_gguf(llama_cpp, model, stem, "f16")
        command = [llama_cpp / "build/bin/llama-quantize", wide, gguf, kind]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return gguf


def bench_gguf(options: argparse.Namespace, kind: str) -> Path:
    model = options.folder / "bench"
    return make_gguf(options.llama_cpp, model, model, kind)


def prepare_commands(options: argparse.Namespace) -> dict[str, list[Any]]:
    """Makes the model in each product's format if it is missing, and returns their commands."""
    splitserve = splitserve_command(options.folder)
    gguf = bench_gguf(options, "f16")
    llama_server = options.llama_cpp / "build/bin/llama-server"
    commands = {
        "splitserve": splitserve,
        "llama.cpp": [llama_server, "-m", gguf, "-t", options.threads],
    }
    if options.earlier:
        commands["earlier splitserve"] = in_checkout(options.earlier, splitserve)
    return commands


def in_checkout(checkout: Path, command: list[Any]) -> list[Any]:
    """Python looks in these two places before it finds the installed package."""
    return ["env", "-C", checkout.resolve(), f"PYTHONPATH={checkout.resolve()}", *command]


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


def run_workload(url: str, name: str, workload: Workload, limits: LatencyLimits = NO_LIMITS) -> Run:
    # psutil reports the shares of CPU time since its previous call.
    psutil.cpu_times_percent()
    results, seconds = asyncio.run(run_load(TargetServer(url), workload.lanes(), workload.seconds))
    figures = make_run(name, workload, limits, results, seconds)
    if figures["failed"]:
        print(f"{name}: {figures['failures']}", file=sys.stderr)
    # This is the time that a virtual machine's host gave to other guests.
    figures["stolen_percent"] = psutil.cpu_times_percent().steal
    return figures
