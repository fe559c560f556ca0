"""Finds this host's GPUs and assigns them to ranks, without importing torch in this process."""

import json
import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from itertools import cycle, islice
from pathlib import Path

from splitserve.config import KernelChoice
from splitserve.errors import UserError
from splitserve.kernels.gpu.targets import find_target

_DRIVER_FILES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")


@dataclass(frozen=True)
class Gpu:
    # Its number among the visible GPUs.
    index: int
    target: str
    memory: int
    processors: int


def has_gpu_driver() -> bool:
    return any(Path(name).exists() for name in _DRIVER_FILES)


def describe_gpu(index: int) -> Gpu:
    """This imports torch and starts CUDA in the calling process."""
    import torch

    card = torch.cuda.get_device_properties(index)
    target = card.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{card.major}{card.minor}"
    return Gpu(index, target, card.total_memory, card.multi_processor_count)


def print_gpus() -> None:
    """The child process of `visible_gpus` runs this."""
    import torch

    print(json.dumps([vars(describe_gpu(index)) for index in range(torch.cuda.device_count())]))


@cache
def visible_gpus() -> list[Gpu]:
    if not has_gpu_driver():
        return []
    program = f"import {__name__} as devices; devices.print_gpus()"
    found = subprocess.run([sys.executable, "-P", "-c", program], capture_output=True, text=True)
    if found.returncode:
        cause = found.stderr.strip().rpartition("\n")[2]
        raise UserError(f"torch cannot list the GPUs ({cause}). --devices cpu does without them.")
    return [Gpu(**card) for card in json.loads(found.stdout.splitlines()[-1])]


def choose_gpus(devices: str | None, kernels: KernelChoice) -> list[Gpu]:
    """The GPUs that --devices names, or else all. An empty list means the CPU."""
    is_for_cpus = kernels in ("native", "reference")
    if devices == "cpu" or (devices is None and is_for_cpus):
        return []
    if is_for_cpus:
        raise UserError(f"--kernels {kernels} runs on CPUs, so it takes only --devices cpu.")
    chosen = visible_gpus() if devices is None else _named_gpus(devices)
    for gpu in chosen:
        # This refuses a card that there are no kernels for.
        find_target(gpu.target)
    return chosen


def _named_gpus(devices: str) -> list[Gpu]:
    by_name = {str(gpu.index): gpu for gpu in visible_gpus()}
    names = [name.strip().removeprefix("cuda:") for name in devices.split(",")]
    if not all(name in by_name for name in names):
        known = f"the GPUs are {', '.join(by_name)}" if by_name else "torch sees no GPU"
        raise UserError(f"--devices {devices!r} should be cpu or a list of GPUs, and {known}.")
    return [by_name[name] for name in names]


def assign_gpus(gpus: list[Gpu], rank_counts: list[int]) -> list[list[Gpu]]:
    """Gives a GPU to each rank of workers of these sizes. The ranks take the GPUs in turn."""
    if not gpus:
        return [[] for _ in rank_counts]
    in_turn = cycle(gpus)
    assigned = []
    for ranks in rank_counts:
        own = list(islice(in_turn, ranks))
        if len(set(own)) < ranks:
            raise UserError(
                f"A worker has {ranks} ranks on this host, and NCCL needs a GPU for each, but "
                f"there are {len(set(gpus))}. Use a smaller layout, --nnodes, or --devices cpu."
            )
        assigned.append(own)
    return assigned
