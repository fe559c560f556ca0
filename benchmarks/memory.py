"""Prints each rank's peak resident memory, from its start through a load, beside its plan.

Usage: memory.py MODEL --prefill LAYOUT --decode LAYOUT
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx
from against_llama_cpp import run_workload, serving

from splitserve.bench.workloads import Workload

COMMAND = [sys.executable, "-m", "splitserve"]
PLANNED_PARTS = ["weight_bytes", "workspace_bytes", "communication_bytes", "kv_bytes"]
MIB = 1 << 20


def peak_bytes(status: str) -> int:
    """Reads the peak resident size, which is in KiB, from the text of /proc/PID/status."""
    return 1024 * int(status.partition("VmHWM:")[2].split()[0])


def peak_bytes_of_importing_torch() -> int:
    program = "import torch; print(open('/proc/self/status').read())"
    return peak_bytes(subprocess.check_output([sys.executable, "-c", program], text=True))


def main() -> None:
    arguments = [*sys.argv[1:], "--kv-cache-tokens=8K"]
    baseline = peak_bytes_of_importing_torch()
    plan_flags = ["--device-memory=64GiB", "--devices=cpu", "--json"]
    plan = json.loads(subprocess.check_output([*COMMAND, "plan", *arguments, *plan_flags]))
    print(f"Python with torch takes {baseline // MIB} MiB. Beyond that:")

    up = [*COMMAND, "up", *arguments, "--grpc-port=0"]
    with tempfile.NamedTemporaryFile() as log, serving(up, log) as url:
        run_workload(url, "fills the cache", Workload(requests=12, input_len=2048, output_len=16))
        workers = httpx.get(f"{url}/status", trust_env=False).json()["workers"]
        for worker_plan, worker in zip(plan["clusters"], workers, strict=True):
            for rank_plan, pid in zip(worker_plan["ranks"], worker["pids"], strict=True):
                planned = sum(rank_plan[part] for part in PLANNED_PARTS)
                used = peak_bytes(Path(f"/proc/{pid}/status").read_text()) - baseline
                figures = f"{used // MIB} MiB of {planned // MIB} planned, {used / planned:.2f} x"
                print(f"  {worker['role']} {worker['layout']}: {figures}")


if __name__ == "__main__":
    main()
