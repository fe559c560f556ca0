"""Real splitserve processes, started and stopped as a user would, and judged by transformers."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
from tokenizers import Tokenizer

from tests.support.checkpoints import TOLERANCE, reference_logprobs
from tests.support.client import FIRST_SCRIPT_SEED, Client, random_prompt, wait_for

__all__ = [
    "COMMAND",
    "Cluster",
    "Faults",
    "RealModelClient",
    "Service",
    "is_alive",
    "random_prompt",
    "run",
    "wait_for",
]

COMMAND = [sys.executable, "-m", "splitserve"]

_SITECUSTOMIZE_FOLDER = Path(__file__).with_name("faults")
_START_SECONDS = 180
# Under `auto`, whether a prompt is handed off depends on timing. A flag overrides this.
_FIXED_PLACEMENT = {"SPLITSERVE_LOCAL_PREFILL_TOKENS": "16"}
_STOP_SECONDS = 15


def run(*arguments, **options):
    """Runs one splitserve command to its end."""
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Service:
    """One running command. Its output goes to a file, because a full pipe would block it."""

    def __init__(self, folder, *arguments, env=None, command=COMMAND):
        folder.mkdir(parents=True, exist_ok=True)
        self.log = folder / f"{arguments[0]}-{time.monotonic_ns()}.log"
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [*command, *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | _FIXED_PLACEMENT | (env or {}),
                cwd=folder,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        family = self.family() if self.is_running else []
        self.process.send_signal(signal.SIGINT)
        self.process.send_signal(signal.SIGCONT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(_STOP_SECONDS)
        for process in filter(is_alive, family):
            process.kill()

    @property
    def is_running(self):
        return self.process.poll() is None

    @property
    def output(self):
        return self.log.read_text()

    @property
    def address(self):
        return self.expect(r"Ready at (\S+)")[1]

    def kill(self):
        self.process.kill()

    def family(self):
        """The command's process and all its descendants."""
        root = psutil.Process(self.process.pid)
        return [root, *root.children(recursive=True)]

    def expect(self, pattern):
        """Waits for the output to match, and returns the match. Fails if the command ends first."""

        def search():
            was_running = self.is_running
            match = re.search(pattern, self.output)
            assert match or was_running, self.output
            return match

        return wait_for(search, _START_SECONDS)


class RealModelClient(Client):
    """Judges answers by what transformers computes from the checkpoint in the folder `model`."""

    tolerance = TOLERANCE

    def __init__(self, url, model):
        super().__init__(url)
        self.model = model

    @property
    def tokenizer(self):
        return Tokenizer.from_file(str(self.model / "tokenizer.json"))

    def reference_logprobs(self, tokens, nudge=0):
        """Row i is the distribution of the token after `tokens[i]`."""
        return reference_logprobs(self.model, tokens, nudge).numpy()

    def answer_logprobs(self, prompt, answer, nudge=0):
        return self.reference_logprobs(prompt + answer, nudge)[len(prompt) - 1 : -1]

    def check_plan(self, arguments):
        """Checks that every rank holds what `splitserve plan` predicts for these arguments."""
        flags = ["--device-memory=1GiB", "--devices=cpu", "--json"]
        plan = json.loads(run("plan", *arguments, *flags).stdout)
        for planned, worker in zip(plan["clusters"], self.status()["workers"], strict=True):
            assert worker["layout"] == planned["layout"]
            assert len(set(worker["pids"])) == len(planned["ranks"])
            for planned_rank, rank in zip(planned["ranks"], worker["ranks"], strict=True):
                for field in ("layers", "weight_bytes", "communication_bytes", "kv_bytes"):
                    assert rank[field] == planned_rank[field]


class Faults:
    """Switches the faults of faults/sitecustomize.py, in processes started with `fault_env`."""

    def __init__(self, folder):
        self.faults = folder / "faults"
        self.faults.mkdir(parents=True)
        self.fault_env = {"PYTHONPATH": str(_SITECUSTOMIZE_FOLDER), "TEST_FAULTS": str(self.faults)}

    @contextlib.contextmanager
    def fault(self, name):
        (self.faults / name).touch()
        try:
            yield
        finally:
            self.end_fault(name)

    def slow_steps(self):
        return self.fault("slow-steps")

    def end_fault(self, name):
        (self.faults / name).unlink(missing_ok=True)

    def script(self, tokens):
        """Returns a seed with which the model says these tokens, wherever they are allowed."""
        seed = FIRST_SCRIPT_SEED + len(list(self.faults.glob("script-*")))
        (self.faults / f"script-{seed}").write_text(" ".join(map(str, tokens)))
        return seed


class Cluster(Service, RealModelClient, Faults):
    """A running `splitserve up`."""

    def __init__(self, folder, model, *flags, env=None, faults=True):
        Faults.__init__(self, folder)
        env = env or {}
        if faults:
            env = env | self.fault_env
        arguments = ["up", model] if model else ["up"]
        Service.__init__(self, folder, *arguments, "--port=0", "--grpc-port=0", *flags, env=env)
        try:
            self.router = self.expect(r"gRPC +(\S+)")[1]
        except BaseException:
            self.__exit__()
            raise
        RealModelClient.__init__(self, self.expect(r"HTTP +(\S+)")[1], model)
