"""A gateway or a router whose requests outlast its drain."""

import json
import socket
from dataclasses import replace

from tests.support.client import random_prompt, wait_for
from tests.support.harness import SHORT_TIMEOUTS, Harness
from tests.support.two_routers import busiest_router

TIMEOUTS = replace(SHORT_TIMEOUTS, drain_timeout=0.2)


def test_a_gateway_leaves_though_a_second_request_is_pipelined_behind_a_running_one():
    body = json.dumps({"prompt": random_prompt(5, "pipelined"), "max_tokens": 5})
    request = (
        f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n{body}"
    )
    with Harness(timeouts=TIMEOUTS) as harness:
        (decode,) = harness.add_workers("decode")
        address = ("127.0.0.1", harness.http.base_url.port)
        with decode.holding_steps(), socket.create_connection(address) as connection:
            connection.sendall(2 * request.encode())
            harness.busy_decode([decode])
            harness.gateway.terminate()
            wait_for(lambda: not harness.gateway.is_running, seconds=10)


def test_a_stream_that_moves_to_another_router_is_not_logged_as_cancelled():
    prompt = random_prompt(5, "moved")
    with Harness(routers=2, timeouts=TIMEOUTS) as harness, harness.slow_steps():
        (decode,) = harness.add_workers("decode")
        drained = []

        def drain_the_router(event_count):
            if event_count == 1:
                with decode.holding_steps():
                    drained.append(busiest_router(harness))
                    drained[0].terminate()
                    wait_for(lambda: not drained[0].is_running)

        reply = harness.stream(prompt, drain_the_router, max_tokens=200)
        harness.check_logprobs(prompt, reply)
        (other,) = [router for router in harness.routers if router not in drained]
        other.expect("outcome=finished")
        assert "outcome=" not in drained[0].output
