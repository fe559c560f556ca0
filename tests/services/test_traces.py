"""OpenTelemetry traces, as a real OTLP receiver gets them."""

import socket

import pytest

from splitserve.config import LogConfig
from splitserve.errors import UserError
from tests.support.client import random_prompt, wait_for
from tests.support.collector import Collector, check_connected
from tests.support.harness import Harness
from tests.support.two_routers import busiest_router

TRACE_ID = "4bf92f3577b34da6a3ce929d0e0e4736"
CALLER_ID = "00f067aa0ba902b7"
SECRET = "marmalade"
PROMPT = f"The password is {SECRET}. " * 4


@pytest.fixture
def collector():
    with Collector() as running:
        yield running


def names_in(spans):
    return {span.name for span in spans}


@pytest.mark.parametrize("victim", ["decode", "router"])
def test_a_request_that_fails_over_has_one_connected_trace_and_no_text(collector, victim):
    with Harness(
        routers=2, logs=LogConfig(otlp_traces_endpoint=collector.grpc_endpoint)
    ) as harness:
        _, *decodes = harness.add_workers("prefill", "decode", "decode")
        harness.http.headers["traceparent"] = f"00-{TRACE_ID}-{CALLER_ID}-01"

        def kill(count):
            if count == 5:
                (
                    harness.busy_decode(decodes) if victim == "decode" else busiest_router(harness)
                ).kill()

        with harness.slow_steps():
            reply = harness.stream(PROMPT, kill, max_tokens=60)
        assert reply["splitserve"]["failovers"] == 1
        expected = {"gateway", "router", "prefill", "transfer", "decode"}
        expected |= {"failover"} if victim == "decode" else set()
        wait_for(lambda: names_in(collector.spans()) >= expected)
        times = r"ttft_ms=\S+ queue_ms=\S+ prefill_ms=\S+ transfer_ms=\S+ decode_ms=\S+"
        harness.expect(f"outcome=finished .* {times} trace={TRACE_ID}")

    spans = collector.spans()
    # The harness cuts a router's network before its tasks, so it may see its worker go, and say so.
    assert names_in(spans) <= expected | {"failover"}
    assert spans == collector.spans(TRACE_ID)
    check_connected(spans, CALLER_ID)
    (gateway,) = [span for span in spans if span.name == "gateway"]
    for span in spans:
        # The services each relate their own clock to the time of day, a little differently.
        assert gateway.start_time_unix_nano - 10**7 < span.start_time_unix_nano
        assert span.start_time_unix_nano <= span.end_time_unix_nano
    assert all(SECRET.encode() not in export.SerializeToString() for export in collector.exports)


def test_over_http_a_caller_may_turn_a_trace_off_and_a_bad_header_starts_a_new_one(collector):
    with Harness(logs=LogConfig(otlp_traces_endpoint=collector.http_endpoint)) as harness:
        harness.add_worker("decode")
        for header in (f"00-{TRACE_ID}-{CALLER_ID}-00", f"00-{'0' * 32}-{CALLER_ID}-01"):
            harness.http.headers["traceparent"] = header
            harness.complete(PROMPT)
        wait_for(lambda: len(collector.spans()) >= 4)
    spans = collector.spans()
    assert sorted(span.name for span in spans) == ["decode", "gateway", "prefill", "router"]
    assert not collector.spans(TRACE_ID)
    check_connected(spans, root_id="")


def test_a_collector_that_never_answers_holds_up_no_request():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        logs = LogConfig(otlp_traces_endpoint=f"127.0.0.1:{silent.getsockname()[1]}")
        with Harness(logs=logs) as harness:
            harness.add_worker("decode")
            # An export waits for longer than this.
            harness.http.timeout = 3
            for seed in range(150):
                harness.matches(random_prompt(20, seed))


def test_an_endpoint_that_is_no_address_is_refused():
    with pytest.raises(UserError, match="--otlp-traces-endpoint 'ftp://a' is not an address"):
        LogConfig(otlp_traces_endpoint="ftp://a")
