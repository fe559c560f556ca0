"""The harness itself: what other tests rely on it for."""

import asyncio
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

from tests.support.client import random_prompt, transferred_tokens, wait_for
from tests.support.harness import Harness
from tests.support.harness.network import RELAY_HOST

SERVE_AND_LIST_IMPORTS = """
import sys

import tests.conftest
from tests.support.harness import Harness

with Harness() as harness:
    harness.add_workers("prefill", "decode")
    reply = harness.matches(list(range(40)))
print(reply["splitserve"]["transferred_tokens"], {"torch", "transformers"} & set(sys.modules))
"""


def test_a_handoff_is_served_without_importing_torch():
    command = [sys.executable, "-c", SERVE_AND_LIST_IMPORTS]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True, timeout=120)
    assert output == "39 set()\n"


def lose_a_block(pool, blocks):
    pool[blocks[0]] = 0


def swap_two_blocks(pool, blocks):
    pool[blocks[:2]] = pool[[blocks[1], blocks[0]]]


@pytest.mark.parametrize("damage", [lose_a_block, swap_two_blocks])
def test_the_comparison_fails_when_a_cached_block_is_wrong(damage):
    prompt = random_prompt(100, "damaged")
    with Harness() as harness:
        _, decode = harness.add_workers("prefill", "decode")
        assert transferred_tokens(harness.matches(prompt)) == 99
        harness.wait_until_clean()
        used_blocks = np.flatnonzero(decode.executor.pool.all(axis=1))
        damage(decode.executor.pool, used_blocks)
        assert harness.logprob_error(prompt, harness.complete(prompt)) > 0.1


def test_restarted_services_serve_at_their_old_addresses_and_leave_no_socket_behind():
    def listening_sockets():
        connections = psutil.Process().net_connections()
        return {socket.laddr for socket in connections if socket.status == psutil.CONN_LISTEN}

    def sockets_of_services():
        return {address for address in listening_sockets() if address.ip != RELAY_HOST}

    before = listening_sockets()
    with Harness() as harness:
        workers = harness.add_workers("prefill", "decode")
        running = sockets_of_services()
        for service in [harness.gateway, *harness.routers, *workers]:
            service.kill()
            service.start()
        for worker in workers:
            harness.wait_until_ready(worker)
        assert sockets_of_services() == running
        wait_for(lambda: harness.post([5]).status_code == 200)
    assert listening_sockets() == before


def test_an_exception_that_nobody_catches_in_a_service_fails_the_test():
    async def fail():
        raise RuntimeError("nobody awaits this")

    async def count_experts_and_leave_a_task():
        asyncio.create_task(fail())  # noqa: RUF006
        return {}

    with pytest.raises(AssertionError, match="nobody awaits this"), Harness() as harness:
        decode = harness.add_worker("decode")
        decode.executor.expert_counts = count_experts_and_leave_a_task
        harness.http.get("/expert-load")
