"""Peers whose names are looked up slowly, or lead to an old address."""

import asyncio
import contextlib
import time
from dataclasses import replace

import grpc
import pytest

from splitserve.client import Client, Error
from splitserve.config import Security, Timeouts
from splitserve.rpc.channels import is_serving, open_channel
from splitserve.v1.decode_pb2 import DecodeRequest, PrefillOffer, Sampling
from splitserve.v1.decode_pb2_grpc import DecodeStub
from tests.support.client import random_prompt, wait_for
from tests.support.dns import DnsServer
from tests.support.harness import SHORT_TIMEOUTS, Harness
from tests.support.harness.network import RELAY_HOST

# Nothing of the harness listens here.
OLD_HOST = "127.0.0.4"


def test_a_prefill_worker_whose_name_gets_no_answer_costs_a_recompute_in_the_stated_time():
    """A container that is cut off from its network loses its name like this."""
    timeouts = replace(SHORT_TIMEOUTS, lease_connect=0.2)
    with Harness(timeouts=timeouts) as harness, DnsServer() as dns:
        decode = harness.add_worker("decode")
        request = DecodeRequest(
            worker_id=decode.id,
            prompt=random_prompt(100, "cut off"),
            sampling=Sampling(max_tokens=1, top_p=1, repetition_penalty=1),
            prefill=PrefillOffer(worker_id="prefill-cut-off", address=dns.target(port=1)),
        )
        with grpc.insecure_channel(decode.address) as channel:
            (reply,) = DecodeStub(channel).Decode(request)
        assert len(reply.tokens) == 1
        decode.expect("prefill could not be reached in 0.2 s")


def test_a_router_that_dns_is_late_to_follow_is_found_while_streams_still_wait_for_it():
    async def find_router(dns, port):
        timeouts = Timeouts(reconnect=0.1)
        async with open_channel(dns.target(port), Security(), timeouts) as channel:
            assert await is_serving(channel) is None
            assert dns.answers
            dns.address = RELAY_HOST
            deadline = time.monotonic() + timeouts.spare_router
            while await is_serving(channel) is None:
                assert time.monotonic() < deadline
                await asyncio.sleep(0.02)

    with Harness() as harness, DnsServer(OLD_HOST) as dns:
        asyncio.run(find_router(dns, harness.routers[0].port))


def test_the_python_client_finds_a_router_that_dns_is_late_to_follow():
    def find_router():
        with contextlib.suppress(Error):
            return client.status().workers

    with Harness() as harness, DnsServer(OLD_HOST) as dns:
        harness.add_worker("decode")
        with Client(dns.target(harness.routers[0].port)) as client:
            with pytest.raises(Error):
                client.status()
            assert dns.answers
            dns.address = RELAY_HOST
            # Left to itself, gRPC would look the name up again only after 30 s.
            wait_for(find_router, Timeouts.spare_router)
