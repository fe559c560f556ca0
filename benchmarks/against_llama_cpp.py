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
from pathlib import Path

import httpx
import psutil

from splitserve.bench.load import Server, run_load
from splitserve.bench.plot import draw
from splitserve.bench.random_model import BENCH_CONFIG
from splitserve.bench.report import Goals, summarize
from splitserve.bench.workloads import Workload

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
LOADS = {
    "short prompt": Workload(requests=5, concurrency=1, input_len=512, output_len=1),
    "short context": Workload(requests=3, concurrency=1, input_len=32, output_len=128),
    "long": Workload(requests=1, concurrency=1, input_len=4096, output_len=64),
    "streams": Workload(requests=32, concurrency=16, input_len=32, output_len=128),
    "mixed": Workload("mixed"),
}
ALONE = ["short prompt", "short context", "long"]
# A server's settings, and the loads that they may suit.
OURS = {
    "--prefill none": ("--prefill none", list(LOADS)),
    "prefill and decode": ("", ["mixed"]),
}
THEIRS = {
    "-np 1 -fa on": ("-np 1 -c 8192 -fa on", ALONE),
    "-np 1 -fa off": ("-np 1 -c 8192 -fa off", ALONE),
    "-fa on": ("-np 16 -c 40960 -fa on", ["streams", "mixed"]),
    "-fa off": ("-np 16 -c 40960 -fa off", ["streams", "mixed"]),
    "-fa on -b 128": ("-np 16 -c 40960 -fa on -b 128 -ub 128", ["mixed"]),
}


def wait_of(kind):
    return lambda run: run["kinds"][kind]["first_token_ms"]["median"]


# The load, its figure, and which end is better.
ROWS = {
    "Prefill, 512 tokens": ("short prompt", lambda r: 512e3 / r["first_token_ms"]["median"], max),
    "Prefill, 4,096 tokens": ("long", lambda r: 4096e3 / r["first_token_ms"]["median"], max),
    "One stream, short": ("short context", lambda r: 1e3 / r["per_token_ms"]["median"], max),
    "One stream, 4,096": ("long", lambda r: 1e3 / r["per_token_ms"]["median"], max),
    "16 streams": ("streams", lambda r: r["output_tokens_per_s"], max),
    "Mixed: tokens a second": ("mixed", lambda r: r["output_tokens_per_s"], max),
    "Mixed: p99 gap, ms": ("mixed", lambda r: r["token_gap_ms"]["p99"], min),
    "Mixed: longest gap, ms": ("mixed", lambda r: r["token_gap_ms"]["max"], min),
    "Mixed: long prompt, ms": ("mixed", wait_of("long prompt"), min),
    "Mixed: chat, ms": ("mixed", wait_of("chat"), min),
}


def make_checkpoint(folder):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    sizes = {name: n for name, n in vars(BENCH_CONFIG).items() if type(n) is int}
    sizes |= {"num_key_value_heads": sizes["num_attention_heads"], "eos_token_id": 2}
    torch.manual_seed(0)
    config = AutoConfig.for_model("deepseek_v3", bos_token_id=1, **sizes)
    AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(folder)
    AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(folder)


@contextlib.contextmanager
def serving(command, log):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    process = subprocess.Popen([*command, "--port", str(port)], stdout=log, stderr=log)
    try:
        while True:
            if process.poll() is not None:
                sys.exit(f"{command[0]} ended. See {log.name}.")
            with contextlib.suppress(httpx.HTTPError):
                if httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success:
                    break
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}"
    finally:
        process.send_signal(signal.SIGINT)
        process.wait()


def run(url, name, load):
    psutil.cpu_times_percent()
    result = summarize(*asyncio.run(run_load(Server(url), load.lanes(), load.seconds)), Goals())
    if result["failed"]:
        print(f"{name}: {result['failures']}", file=sys.stderr)
    result["stolen_percent"] = psutil.cpu_times_percent().steal  # by a virtual machine's host
    return {"name": name, "workload": dataclasses.asdict(load)} | result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_cpp", type=Path)
    parser.add_argument("folder", type=Path, help="for the checkpoint and the results")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", default="2")
    parser.add_argument("--loads", nargs="+", choices=LOADS, default=list(LOADS))
    given = parser.parse_args()
    model, gguf = given.folder / "bench", given.folder / "bench-f16.gguf"
    if not model.exists():
        make_checkpoint(model)
    if not gguf.exists():
        converter = given.llama_cpp / "convert_hf_to_gguf.py"
        subprocess.run(
            [sys.executable, converter, model, "--outtype=f16", "--outfile", gguf], check=True
        )
    ours = [sys.executable, "-m", "splitserve", "up", model, "--grpc-port=0"]
    theirs = [given.llama_cpp / "build/bin/llama-server", "-m", gguf, "-t", given.threads]
    servers = {
        f"{product}, {name}": ([*command, *flags.split()], [n for n in loads if n in given.loads])
        for product, command, table in [("splitserve", ours, OURS), ("llama.cpp", theirs, THEIRS)]
        for name, (flags, loads) in table.items()
        if set(loads) & set(given.loads)
    }
    runs = {load: [] for load in LOADS}
    with (given.folder / "servers.log").open("w") as log:
        for seed in range(given.rounds):
            for name, (command, loads) in servers.items():
                with serving(command, log) as url:
                    run(url, name, Workload(requests=2, output_len=8, seed=-1))  # warms up
                    for number, load in enumerate(loads):
                        seeded = dataclasses.replace(LOADS[load], seed=100 * seed + number + 2)
                        runs[load].append(run(url, name, seeded))
                (given.folder / "runs.json").write_text(json.dumps(runs))
    report(runs)
    if runs["mixed"]:
        draw(runs["mixed"], given.folder / "mixed.png")


def report(runs):
    for title, (load, figure, better) in ROWS.items():
        each = {}
        for one in runs[load]:
            each.setdefault(one["name"], []).append(figure(one))
        medians = {name: statistics.median(values) for name, values in each.items()}
        theirs = [value for name, value in medians.items() if name.startswith("llama.cpp")]
        for name, value in medians.items():
            print(f"{title:24}{name:32}{value:10,.1f}{value / better(theirs):8.2f} x")


if __name__ == "__main__":
    main()
