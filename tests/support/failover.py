"""Disturbs a stream's decode worker, on the harness or on a real cluster."""

import time
from dataclasses import dataclass
from itertools import pairwise

from tests.support.client import of_each_choice

# The seed and the penalty make each token depend on state that a new worker has to rebuild.
_SAMPLING = {"max_tokens": 150, "temperature": 1, "seed": 7, "frequency_penalty": 0.5}
_DISTURBED_EVENT = 10


@dataclass(frozen=True)
class Disturbance:
    worker: object
    failovers: int
    # The longest time between two of the stream's events, in seconds.
    longest_pause: float


def disturb_a_stream(cluster, decode_workers, prompt, disturb, **fields):
    """Calls `disturb` with a stream's worker after ten events. The answer must not change."""
    fields = _SAMPLING | fields
    expected = cluster.stream(prompt, **fields, cache_salt="undisturbed")
    cluster.wait_until_clean()
    event_times = []
    worker = None

    def on_event(count):
        nonlocal worker
        event_times.append(time.monotonic())
        if count == _DISTURBED_EVENT:
            worker = cluster.busy_decode(decode_workers)
            disturb(worker)

    with cluster.slow_steps():
        reply = cluster.stream(prompt, on_event, **fields)
    for field in ("text", "token_ids", "finish_reason"):
        assert of_each_choice(reply, field) == of_each_choice(expected, field)
    assert reply["usage"] == expected["usage"]
    cluster.check_logprobs(prompt, reply)
    longest_pause = max(later - earlier for earlier, later in pairwise(event_times))
    return Disturbance(worker, reply["splitserve"]["failovers"], longest_pause)
