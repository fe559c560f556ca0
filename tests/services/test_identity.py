"""An answer comes from one set of weights, and says which."""

import asyncio
import contextlib
import json
from dataclasses import replace
from itertools import islice

import grpc
import pytest

from splitserve.client import Client, Error
from splitserve.errors import UserError
from splitserve.gateway.errors import ApiError
from splitserve.gateway.prompts import generate_all
from splitserve.v1.router_pb2 import GenerateReply, GenerateRequest
from tests.support.client import random_prompt, token_ids, wait_for
from tests.support.command_line import run_in_process
from tests.support.harness import SHORT_TIMEOUTS, Harness
from tests.support.harness.model import WEIGHTS, Weights

PROMPT = random_prompt(40, "identity")
OTHER = Weights(seed=1, fingerprint="fine-tuned")
UNNAMED = WEIGHTS._replace(fingerprint="")
OTHER_UNNAMED = OTHER._replace(fingerprint="")
OPTIONS = {"max_tokens": 30, "ignore_eos": True, "seed": 3}
TIMEOUTS = replace(SHORT_TIMEOUTS, spare_router=0.2, router_retry_interval=0.05)


@contextlib.contextmanager
def routers_with(*weights_by_router):
    """Each router has a decode worker of its own."""
    with Harness(routers=len(weights_by_router), timeouts=TIMEOUTS) as harness:
        for router, weights in zip(harness.routers, weights_by_router, strict=True):
            harness.start_worker("decode", routers=[router], weights=weights)
        yield harness


def stream_with_a_fault(harness, fault):
    with harness.slow_steps():
        return harness.stream(PROMPT, lambda count: count == 3 and fault(), max_tokens=100)


def stream_that_loses_its_router(harness, *other_routers_weights):
    """The other routers get their workers only once the stream has begun on the first."""
    first, *others = harness.routers
    worker = harness.add_worker("decode", routers=[first])

    def lose_the_router():
        with worker.holding_steps():
            for router, weights in zip(others, other_routers_weights, strict=True):
                harness.start_worker("decode", routers=[router], weights=weights)
            first.kill()

    return stream_with_a_fault(harness, lose_the_router)


def assert_ends_in_an_error_with_only_right_tokens(harness, reply):
    assert reply["error"]["code"] == "weights_changed"
    assert "Send the request again" in reply["error"]["message"]
    harness.check_logprobs(PROMPT, reply)


def test_status_and_every_reply_and_chunk_name_the_weights():
    with routers_with(WEIGHTS) as harness, Client(harness.router) as client:
        chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4, "n": 2}
        streamed_chat = harness.http.post("/v1/chat/completions", json=chat | {"stream": True})
        *chat_events, _ = streamed_chat.text.removeprefix("data: ").split("data: ")
        objects = [
            harness.complete(PROMPT),
            *harness.events([PROMPT, PROMPT], stream_options={"include_usage": True}),
            harness.http.post("/v1/chat/completions", json=chat).json(),
            *map(json.loads, chat_events),
        ]
        assert {entry["system_fingerprint"] for entry in objects} == {WEIGHTS.fingerprint}
        answers = client.generate(PROMPT, n=2, max_tokens=2)
        assert [answer.fingerprint for answer in answers] == [WEIGHTS.fingerprint] * 2
        assert harness.status()["model"]["fingerprint"] == WEIGHTS.fingerprint
        shown = run_in_process("status", "--url", harness.url).stdout
        assert f"Weights: {WEIGHTS.fingerprint}" in shown


def test_a_gateway_passes_over_a_router_with_other_weights_to_resume_on_the_same():
    with Harness(routers=3, timeouts=TIMEOUTS) as harness:
        reply = stream_that_loses_its_router(harness, OTHER, WEIGHTS)
        harness.check_logprobs(PROMPT, reply)
    assert len(token_ids(reply)) == 100
    assert reply["splitserve"]["failovers"] == 1


def test_a_stream_ends_in_an_error_if_only_other_weights_are_left():
    with Harness(routers=2, timeouts=TIMEOUTS) as harness:
        reply = stream_that_loses_its_router(harness, OTHER)
        assert_ends_in_an_error_with_only_right_tokens(harness, reply)
        assert harness.complete(PROMPT)["system_fingerprint"] == OTHER.fingerprint


@pytest.mark.parametrize(("before", "after"), [(WEIGHTS, OTHER), (UNNAMED, OTHER_UNNAMED)])
def test_a_stream_does_not_go_on_when_all_workers_are_replaced_by_other_weights(before, after):
    with Harness(timeouts=TIMEOUTS) as harness:
        worker = harness.add_worker("decode", weights=before)

        def replace_the_worker():
            worker.kill()
            wait_for(lambda: not harness.workers("decode"))
            worker.weights = after
            worker.start()

        reply = stream_with_a_fault(harness, replace_the_worker)
        assert_ends_in_an_error_with_only_right_tokens(harness, reply)


def test_the_prompts_of_one_request_are_not_answered_by_two_sets_of_weights():
    class RouterForEachPrompt:
        async def generate(self, request, origin):
            yield GenerateReply(fingerprint=f"weights of {request.prompt}", usage={})

    async def generate():
        requests = [GenerateRequest(prompt="a"), GenerateRequest(prompt="b")]
        return [reply async for reply in generate_all(RouterForEachPrompt(), requests, None, None)]

    with pytest.raises(ApiError, match=r"weights of a.*weights of b"):
        asyncio.run(generate())


def test_a_grpc_client_resumes_only_on_the_same_weights():
    with (
        routers_with(WEIGHTS, OTHER) as harness,
        Client(harness.router_addresses[0]) as same,
        Client(harness.router_addresses[1]) as other,
    ):
        (whole,) = same.generate(PROMPT, **OPTIONS)
        with harness.slow_steps(), contextlib.closing(same.stream(PROMPT, **OPTIONS)) as stream:
            begun = list(islice(stream, 2))
        (resumed,) = same.generate(PROMPT, resume=begun, **OPTIONS)
        assert (resumed.token_ids, resumed.text) == (whole.token_ids, whole.text)
        assert resumed.trace.failovers == 1

        with pytest.raises(Error, match=f"{WEIGHTS.fingerprint}.*{OTHER.fingerprint}") as raised:
            other.generate(PROMPT, resume=begun, **OPTIONS)
        assert raised.value.code == grpc.StatusCode.FAILED_PRECONDITION

        # A client that sends no fingerprint is accepted anywhere.
        begun[0].ClearField("fingerprint")
        assert other.generate(PROMPT, resume=begun, **OPTIONS)[0].usage.completion_tokens == 30


def test_a_stream_moves_between_workers_that_do_and_do_not_name_the_same_weights():
    with Harness() as harness:
        unnamed = harness.add_worker("decode", weights=UNNAMED)
        assert harness.complete(PROMPT)["system_fingerprint"] is None

        def upgrade():
            with unnamed.holding_steps():
                harness.add_worker("decode")
                unnamed.kill()

        reply = stream_with_a_fault(harness, upgrade)
        harness.check_logprobs(PROMPT, reply)
        assert reply["splitserve"]["failovers"] == 1
        assert harness.complete(PROMPT)["system_fingerprint"] == WEIGHTS.fingerprint


def test_a_worker_with_another_fingerprint_cannot_join_even_if_its_signature_is_the_same():
    with Harness() as harness:
        harness.add_worker("decode")
        with pytest.raises(UserError, match="fingerprint edited"):
            harness.add_worker("prefill", weights=WEIGHTS._replace(fingerprint="edited"))
