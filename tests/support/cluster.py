"""Real splitserve processes, started and stopped as a user would."""

import contextlib
import json
import os
import random
import re
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
import torch

from tests.support.checkpoints import TOLERANCE, VOCABULARY, reference_logprobs

COMMAND = [sys.executable, "-m", "splitserve"]
FAULTS = Path(__file__).with_name("faults")


def wait_for(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition did not come true in time"
        time.sleep(0.02)
    return result


def in_parallel(action, items):
    with ThreadPoolExecutor(len(items)) as threads:
        return list(threads.map(action, items))


def random_prompt(length, seed):
    source = random.Random(f"{length} {seed}")
    return [source.randrange(2, VOCABULARY) for _ in range(length)]


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Service:
    """One command. Its output goes to a file, where a full pipe cannot block it."""

    def __init__(self, folder, *arguments, env=None, command=COMMAND):
        folder.mkdir(parents=True, exist_ok=True)
        self.log = folder / f"{arguments[0]}-{time.monotonic_ns()}.log"
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [*command, *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | (env or {}),
                cwd=folder,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        family = self.family() if self.process.poll() is None else []
        self.process.send_signal(signal.SIGINT)
        self.process.send_signal(signal.SIGCONT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(15)
        for process in filter(is_alive, family):
            process.kill()

    @property
    def output(self):
        return self.log.read_text()

    def family(self):
        root = psutil.Process(self.process.pid)
        return [root, *root.children(recursive=True)]

    def expect(self, pattern):
        def found():
            has_ended = self.process.poll() is not None
            match = re.search(pattern, self.output)
            assert match or not has_ended, self.output
            return match

        return wait_for(found, 180)

    @property
    def address(self):
        return self.expect(r"Ready at (\S+)")[1]


class Client:
    def __init__(self, url, model):
        self.url, self.model = url, model
        self.http = httpx.Client(base_url=url, timeout=120, trust_env=False)

    def status(self):
        return self.http.get("/status").json()

    def workers(self, role):
        return [worker for worker in self.status()["workers"] if worker["role"] == role]

    def counter(self, role, name):
        return sum(worker["counters"][name] for worker in self.workers(role))

    def wait_until_clean(self):
        """No request, block or pin is left."""

        def is_clean():
            status = self.status()
            return status["requests"]["running"] == 0 and all(
                w["running"] == w["waiting"] == w["booked_requests"] == w["booked_tokens"] == 0
                and w["kv_blocks"]["free"] + w["kv_blocks"]["cached"] == w["kv_blocks"]["total"]
                for w in status["workers"]
            )

        wait_for(is_clean)
        time.sleep(0.05)  # the last report may still be on its way
        wait_for(is_clean)

    def _body(self, prompt, **fields):
        defaults = {"max_tokens": 6, "temperature": 0, "ignore_eos": True, "logprobs": 5}
        return defaults | {"prompt": prompt, "return_token_ids": True} | fields

    def post(self, prompt, **fields):
        return self.http.post("/v1/completions", json=self._body(prompt, **fields))

    def complete(self, prompt, **fields):
        response = self.post(prompt, **fields)
        assert response.status_code == 200, response.text
        return response.json()

    def stream(self, prompt, on_event=lambda count: None, **fields):
        """Joins a stream's events into the reply that they add up to."""
        body = self._body(prompt, **fields, stream=True, stream_options={"include_usage": True})
        reply, choices = {}, {}
        with self.http.stream("POST", "/v1/completions", json=body) as response:
            assert response.status_code == 200, response.read()
            *events, done = (
                (line.removeprefix("data: "), on_event(count))[0]
                for count, line in enumerate(filter(None, response.iter_lines()), 1)
            )
        assert done == "[DONE]"
        for event in map(json.loads, events):
            reply |= event
            for part in event.get("choices", []):
                whole = choices.setdefault(part["index"], part)
                if whole is not part:
                    whole["finish_reason"] = part["finish_reason"]
                    for name in ("text", "token_ids"):
                        whole[name] += part[name]
                    for name, values in part["logprobs"].items():
                        whole["logprobs"][name] += values
        return reply | {"choices": [choices[index] for index in sorted(choices)]}

    def logprob_error(self, prompt, reply, nudge=0):
        """The largest gap between served logprobs and those of transformers fed the same tokens."""
        gaps = []
        for choice in reply["choices"]:
            tokens, served = choice["token_ids"], choice["logprobs"]
            rows = reference_logprobs(self.model, prompt + tokens, nudge)[len(prompt) - 1 : -1]
            for row, token, logprob, top in zip(
                rows, tokens, served["token_logprobs"], served["top_logprobs"], strict=True
            ):
                gaps += [row[token] - logprob, row.max() - max(top.values())]
        return float(torch.stack(gaps).abs().max())

    def matches(self, prompt, **fields):
        reply = self.complete(prompt, **fields)
        assert self.logprob_error(prompt, reply) <= TOLERANCE
        return reply

    def check_plan(self, arguments):
        flags = ["--device-memory=1GiB", "--devices=cpu", "--json"]
        plan = json.loads(run("plan", *arguments, *flags).stdout)
        fields = "layers", "weight_bytes", "communication_bytes", "kv_bytes"
        for cluster, worker in zip(plan["clusters"], self.status()["workers"], strict=True):
            assert worker["layout"] == cluster["layout"]
            assert len(set(worker["pids"])) == len(cluster["ranks"])
            for planned, rank in zip(cluster["ranks"], worker["ranks"], strict=True):
                assert [rank[name] for name in fields] == [planned[name] for name in fields]


class Faults:
    """Switches for the faults of faults/sitecustomize.py."""

    def __init__(self, folder):
        self.faults = folder / "faults"
        self.faults.mkdir(parents=True)
        self.fault_env = {"PYTHONPATH": str(FAULTS), "TEST_FAULTS": str(self.faults)}

    @contextlib.contextmanager
    def fault(self, name):
        (self.faults / name).touch()
        try:
            yield
        finally:
            (self.faults / name).unlink(missing_ok=True)


class Cluster(Service, Client, Faults):
    """`splitserve up`."""

    def __init__(self, folder, model, *flags, env=None, faults=True):
        Faults.__init__(self, folder)
        env = (env or {}) | (self.fault_env if faults else {})
        arguments = ["up", *([model] if model else []), "--port=0", "--grpc-port=0", *flags]
        Service.__init__(self, folder, *arguments, env=env)
        try:
            self.router = self.expect(r"gRPC +(\S+)")[1]
        except BaseException:
            self.__exit__()
            raise
        Client.__init__(self, self.expect(r"HTTP +(\S+)")[1], model)


def abandon_requests(cluster):
    """Fifty clients leave at random moments. Nothing may leak, and nothing may fail."""
    before = cluster.status()["requests"]

    def leave_early(seed):
        source = random.Random(seed)
        prompt = random_prompt(source.randint(1, 300), seed)
        body = json.dumps(
            {"prompt": prompt, "max_tokens": 400, "ignore_eos": True, "stream": seed % 2 == 0}
        )
        with socket.create_connection(("127.0.0.1", cluster.http.base_url.port)) as connection:
            head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}"
            connection.sendall(f"{head}\r\n\r\n{body}".encode())
            time.sleep(source.random() ** 2 * 0.15)

    for first in range(0, 50, 2):
        in_parallel(leave_early, [first, first + 1])
    cluster.wait_until_clean()
    after = cluster.status()["requests"]
    assert after["cancelled"] - before["cancelled"] >= 25
    assert after["failed"] == before["failed"]
    assert after.pop("received") == sum(after.values())
    cluster.matches(random_prompt(200, "afterwards"))


def cached_tokens(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def run(*arguments, **options):
    return subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=120, **options
    )
