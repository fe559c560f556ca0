"""A synchronous client for a cluster under test, which also judges the answers that it gets."""

import contextlib
import itertools
import json
import random
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
import numpy as np
from prometheus_client.parser import text_string_to_metric_families

from splitserve.rpc.messages import to_json
from splitserve.v1.router_pb2 import StatusRequest
from splitserve.v1.router_pb2_grpc import RouterStub
from tests.support.checkpoints import EOS, VOCABULARY

# Scripted answers take their seeds from here on, clear of those that tests choose themselves.
FIRST_SCRIPT_SEED = 1_000_000

_SMALL_SEGMENT_BYTES = 1024
_COMPLETION_DEFAULTS = {
    "max_tokens": 6,
    "temperature": 0,
    "ignore_eos": True,
    "logprobs": 5,
    "return_token_ids": True,
}


def wait_for(condition, seconds=30):
    """Polls until `condition` returns something true, and returns that."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition did not come true in time"
        time.sleep(0.02)
    return result


def in_parallel(action, items):
    with ThreadPoolExecutor(len(items)) as threads:
        return list(threads.map(action, items))


def together(*actions):
    return in_parallel(lambda action: action(), actions)


def random_prompt(length, seed):
    """Token ids, none of which is BOS or EOS."""
    source = random.Random(f"{length} {seed}")
    return [source.randrange(EOS + 1, VOCABULARY) for _ in range(length)]


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def cached_tokens(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def transferred_tokens(reply):
    return reply["splitserve"]["transferred_tokens"]


def hits(reply):
    """A reply's cached tokens by their source, without the sources that gave none."""
    return {source: count for source, count in reply["splitserve"]["hits"].items() if count}


def token_ids(reply):
    return reply["choices"][0]["token_ids"]


def of_each_choice(reply, field):
    return [choice[field] for choice in reply["choices"]]


def series_in(text, name, **labels):
    return [
        sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if sample.name == name and labels.items() <= sample.labels.items()
    ]


@contextlib.contextmanager
def steady_load(send, clients=4):
    """Clients call `send` with ever new numbers during a `with` block, which gets the results."""
    results = []
    numbers = itertools.count()
    is_over = threading.Event()

    def keep_sending():
        while not is_over.is_set():
            results.append(send(next(numbers)))

    with ThreadPoolExecutor(clients) as threads:
        running = [threads.submit(keep_sending) for _ in range(clients)]
        try:
            yield results
        finally:
            is_over.set()
            for client in running:
                client.result()


def wait_for_more(results, count):
    wanted = len(results) + count
    wait_for(lambda: len(results) >= wanted)


def router_status(address):
    """One router's own status. The gateway gives the totals of them all."""
    with grpc.insecure_channel(address) as channel:
        return to_json(RouterStub(channel).Status(StatusRequest(), timeout=10))


class Client:
    """Talks to a gateway. A subclass says what the model's logprobs should be."""

    # A served logprob may be this far from the reference.
    tolerance: float

    def __init__(self, url):
        self.url = url
        self.http = httpx.Client(base_url=url, timeout=120, trust_env=False)

    def answer_logprobs(self, prompt, answer):
        """Row i is the reference's distribution at the position of `answer[i]`."""
        raise NotImplementedError

    def status(self):
        return self.http.get("/status").json()

    def metrics(self, name, **labels):
        """The values of the gateway's series that have this name and these labels."""
        return series_in(self.http.get("/metrics").text, name, **labels)

    def set_role(self, worker_id, role):
        return self.http.post(f"/workers/{worker_id}/role/{role}")

    def workers(self, role):
        return [worker for worker in self.status()["workers"] if worker["role"] == role]

    def state(self, worker_id):
        """A worker's state, or None if the router does not know it."""
        workers = self.status().get("workers", [])
        return {worker["id"]: worker["state"] for worker in workers}.get(worker_id)

    def counter(self, role, name):
        return sum(worker["counters"][name] for worker in self.workers(role))

    def busy_decode(self, workers):
        """The one of `workers` on which the router has placed a request."""

        def busy_ids():
            return [worker["id"] for worker in self.workers("decode") if worker["booked_requests"]]

        busy_id = wait_for(busy_ids)[0]
        return next(worker for worker in workers if worker.id == busy_id)

    def wait_until_clean(self):
        """Waits until no request, block or pin is left."""

        def is_clean():
            status = self.status()
            return status["requests"]["running"] == 0 and all(map(_is_idle, status["workers"]))

        wait_for(is_clean)
        # A worker's last report may still be on its way.
        time.sleep(0.05)
        wait_for(is_clean)

    def post(self, prompt, key=None, **fields):
        body = _completion_body(prompt, **fields)
        return self.http.post("/v1/completions", json=body, headers=key and bearer(key))

    def complete(self, prompt, **fields):
        response = self.post(prompt, **fields)
        assert response.status_code == 200, response.text
        return response.json()

    def events(self, prompt, on_event=None, **fields):
        """A stream's events. As each arrives, `on_event` is called with their count so far."""
        body = _completion_body(prompt, stream=True, **fields)
        payloads = []
        with self.http.stream("POST", "/v1/completions", json=body) as response:
            assert response.status_code == 200, response.read()
            assert response.headers["content-type"].startswith("text/event-stream")
            for line in filter(None, response.iter_lines()):
                payloads.append(line.removeprefix("data: "))
                if on_event:
                    on_event(len(payloads))
        assert payloads.pop() == "[DONE]"
        return [json.loads(payload) for payload in payloads]

    def stream(self, prompt, on_event=None, **fields):
        """The reply that a stream's events add up to."""
        reply = {}
        choices = {}
        for event in self.events(
            prompt, on_event, stream_options={"include_usage": True}, **fields
        ):
            reply |= event
            for part in event.get("choices", []):
                if part["index"] in choices:
                    _extend_choice(choices[part["index"]], part)
                else:
                    choices[part["index"]] = part
        return reply | {"choices": [choices[index] for index in sorted(choices)]}

    def open_request(self, **body):
        """Sends a completion request and reads nothing. Closing the socket abandons it."""
        data = json.dumps(body)
        head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(data)}"
        connection = socket.socket()
        # The kernel sizes its buffers by the segment. With loopback's own, an unread stream would
        # take megabytes to fill them.
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, _SMALL_SEGMENT_BYTES)
        connection.connect((self.http.base_url.host, self.http.base_url.port))
        connection.sendall(f"{head}\r\n\r\n{data}".encode())
        return connection

    def logprob_error(self, prompt, reply, **reference_options):
        """The largest gap between the served logprobs and the reference's for the same tokens."""
        gaps = []
        for choice in reply["choices"]:
            tokens = choice["token_ids"]
            served = choice["logprobs"]
            rows = self.answer_logprobs(prompt, tokens, **reference_options)
            for row, token, logprob, top in zip(
                rows, tokens, served["token_logprobs"], served["top_logprobs"], strict=True
            ):
                gaps += [row[token] - logprob, row.max() - max(top.values())]
        # Unlike Python's max, NumPy's does not skip a NaN.
        return float(np.abs(gaps).max())

    def check_logprobs(self, prompt, reply):
        assert self.logprob_error(prompt, reply) <= self.tolerance

    def matches(self, prompt, **fields):
        """Completes a prompt, checks the logprobs against the reference, and returns the reply."""
        reply = self.complete(prompt, **fields)
        self.check_logprobs(prompt, reply)
        return reply


def abandon_requests(cluster):
    """Has fifty clients leave at random moments, and checks that nothing leaks or fails."""
    before = cluster.status()["requests"]

    def leave_early(seed):
        source = random.Random(seed)
        prompt = random_prompt(source.randint(1, 300), seed)
        is_streamed = seed % 2 == 0
        with cluster.open_request(
            prompt=prompt, max_tokens=400, ignore_eos=True, stream=is_streamed
        ):
            time.sleep(source.random() ** 2 * 0.15)

    for first in range(0, 50, 2):
        in_parallel(leave_early, [first, first + 1])
    cluster.wait_until_clean()
    after = cluster.status()["requests"]
    assert after["cancelled"] - before["cancelled"] >= 25
    assert after["failed"] == before["failed"]
    assert after.pop("received") == sum(after.values())
    cluster.matches(random_prompt(200, "afterwards"))


def _completion_body(prompt, **fields):
    return _COMPLETION_DEFAULTS | {"prompt": prompt} | fields


def _extend_choice(choice, part):
    choice["finish_reason"] = part["finish_reason"]
    choice["text"] += part["text"]
    choice["token_ids"] += part["token_ids"]
    for name, values in part["logprobs"].items():
        choice["logprobs"][name] += values


def _is_idle(worker):
    blocks = worker["kv_blocks"]
    loads = [worker[name] for name in ("running", "waiting", "booked_requests", "booked_tokens")]
    return not any(loads) and blocks["free"] + blocks["cached"] == blocks["total"]
