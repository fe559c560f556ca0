"""A tenant's rate of tokens, on a clock that the test moves."""

import contextlib
import random

import pytest

from splitserve.router.accounts import TenantAccount
from splitserve.rpc.calls import RETRY_AFTER_KEY, TryLaterError
from splitserve.rpc.tenants import Tenant
from splitserve.v1.router_pb2 import Usage

LIMIT = 600


class Spender:
    def __init__(self):
        self.now = 0
        tenant = Tenant(name="a", keys=["k"], tokens_per_minute=LIMIT)
        self.account = TenantAccount(tenant, lambda: self.now)

    def request(self, prompt_tokens, answer_tokens=0):
        """Returns the seconds to wait, or 0 if the request was served."""
        try:
            with self.account.serving(1, Usage(prompt_tokens=prompt_tokens), is_paid=False):
                self.account.count_answer_tokens(answer_tokens)
        except TryLaterError as error:
            return int(dict(error.trailing_metadata)[RETRY_AFTER_KEY])
        return 0


@pytest.mark.parametrize("seed", range(10))
def test_a_client_that_waits_as_told_is_served_and_gets_its_rate(seed):
    source = random.Random(seed)
    spender = Spender()
    spent = 0
    for _ in range(200):
        tokens = (source.randint(1, LIMIT // 2), source.randint(0, 100))
        if seconds := spender.request(*tokens):
            spender.now += seconds
            assert spender.request(*tokens) == 0
        spent += sum(tokens)
    assert spent / spender.now * 60 == pytest.approx(LIMIT, rel=0.03)


def test_idle_time_earns_at_most_a_minutes_worth_and_a_longer_prompt_is_still_served():
    spender = Spender()
    spender.now = 3600
    assert spender.request(2 * LIMIT) == 0
    assert spender.request(10) == 61


def test_a_request_that_no_worker_took_costs_nothing():
    spender = Spender()
    usage = Usage(prompt_tokens=LIMIT)
    with contextlib.suppress(TryLaterError), spender.account.serving(1, usage, is_paid=False):
        raise TryLaterError("The queue is long.", 1)
    assert spender.request(LIMIT) == 0
