"""Each rank's peak resident memory, from its start through a load, beside its plan.

Usage: memory.py MODEL --prefill LAYOUT --decode LAYOUT
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx
from against_llama_cpp import run, serving

from splitserve.bench.workloads import Workload

COMMAND = [sys.executable, "-m", "splitserve"]
PARTS = "weight", "workspace", "communication", "kv"


def peak_bytes(status):
    return 1024 * int(status.partition("VmHWM:")[2].split()[0])


def main():
    arguments = [*sys.argv[1:], "--kv-cache-tokens=8K"]
    own = "import torch; print(open('/proc/self/status').read())"
    bare = peak_bytes(subprocess.check_output([sys.executable, "-c", own], text=True))
    flags = ["--device-memory=64GiB", "--devices=cpu", "--json"]
    plan = json.loads(subprocess.check_output([*COMMAND, "plan", *arguments, *flags]))
    print(f"Python with torch takes {bare >> 20} MiB. Beyond that:")
    up = [*COMMAND, "up", *arguments, "--grpc-port=0"]
    with tempfile.NamedTemporaryFile() as log, serving(up, log) as url:
        run(url, "fills the cache", Workload(requests=12, input_len=2048, output_len=16))
        workers = httpx.get(f"{url}/status", trust_env=False).json()["workers"]
        for cluster, worker in zip(plan["clusters"], workers, strict=True):
            for rank, pid in zip(cluster["ranks"], worker["pids"], strict=True):
                planned = sum(rank[f"{part}_bytes"] for part in PARTS)
                used = peak_bytes(Path(f"/proc/{pid}/status").read_text()) - bare
                figures = f"{used >> 20} MiB of {planned >> 20} planned, {used / planned:.2f} x"
                print(f"  {worker['role']} {worker['layout']}: {figures}")


if __name__ == "__main__":
    main()
