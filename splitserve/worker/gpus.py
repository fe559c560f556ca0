"""Finds this host's GPUs and deals them to ranks, without importing torch here."""

import json
import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from splitserve.errors import UserError
from splitserve.kernels.gpu.targets import find_target

_DRIVER_FILES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")
_DESCRIBE = """
import json, torch
cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
print(json.dumps([
    [i, c.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{c.major}{c.minor}",
     c.total_memory, c.multi_processor_count]
    for i, c in enumerate(cards)
]))
"""


@dataclass(frozen=True)
class Gpu:
    index: int  # among the visible ones
    target: str
    memory: int
    processors: int


def has_gpu_driver() -> bool:
    return any(Path(name).exists() for name in _DRIVER_FILES)


@cache
def visible_gpus() -> list[Gpu]:
    if not has_gpu_driver():
        return []
    found = subprocess.run([sys.executable, "-P", "-c", _DESCRIBE], capture_output=True, text=True)
    if found.returncode:
        cause = found.stderr.strip().rpartition("\n")[2]
        raise UserError(f"torch cannot list the GPUs ({cause}). --devices cpu does without them.")
    return [Gpu(*card) for card in json.loads(found.stdout.splitlines()[-1])]


def choose_gpus(devices: str | None, kernels: str) -> list[Gpu]:
    """Those that --devices names, or else all. An empty list means the CPU."""
    is_for_cpus = kernels in ("native", "reference")
    if devices == "cpu" or (devices is None and is_for_cpus):
        return []
    if is_for_cpus:
        raise UserError(f"--kernels {kernels} runs on CPUs, so it takes only --devices cpu.")
    chosen = visible = visible_gpus()
    if devices is not None:
        by_name = {str(gpu.index): gpu for gpu in visible}
        names = [name.strip().removeprefix("cuda:") for name in devices.split(",")]
        if not by_name.keys() >= set(names):
            known = f"the GPUs are {', '.join(by_name)}" if visible else "torch sees no GPU"
            raise UserError(f"--devices {devices!r} should be cpu or a list of GPUs, and {known}.")
        chosen = [by_name[name] for name in names]
    for gpu in chosen:
        find_target(gpu.target)
    return chosen


def deal(gpus: list[Gpu], ranks: list[int]) -> list[list[Gpu]]:
    """For workers with these numbers of ranks, which take the GPUs in turn."""
    if not gpus:
        return [[] for _ in ranks]
    dealt, taken = [], 0
    for count in ranks:
        dealt.append([gpus[rank % len(gpus)] for rank in range(taken, taken + count)])
        taken += count
        if len(set(dealt[-1])) < count:
            raise UserError(
                f"A worker has {count} ranks on this host, and NCCL needs a GPU for each, but "
                f"there are {len(set(gpus))}. Use a smaller layout, torchrun, or --devices cpu."
            )
    return dealt
