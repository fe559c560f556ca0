"""Real workers with two sets of weights behind one gateway, as during a roll-out.

tests/services/test_identity.py has the other cases.
"""

import contextlib
from itertools import islice

import grpc
import pytest

from splitserve.checkpoint.folder import open_checkpoint
from splitserve.client import Client, Error
from splitserve.router.membership import LAST_DECODE_WARNING
from tests.support.checkpoints import make_checkpoint
from tests.support.client import random_prompt, router_status, token_ids, wait_for
from tests.support.cluster import run
from tests.support.site import Site

pytestmark = pytest.mark.full

PROMPT = random_prompt(40, "identity")
OPTIONS = {"max_tokens": 30, "ignore_eos": True, "seed": 3}


def test_an_answer_names_its_weights_and_resumes_only_on_them(checkpoints, tmp_path):
    other_model = make_checkpoint(tmp_path / "other", "v3", seed=1)
    fingerprint = open_checkpoint(checkpoints["v3"]).fingerprint
    other_fingerprint = open_checkpoint(other_model).fingerprint
    with Site(tmp_path / "site", checkpoints["v3"], routers=3) as site:
        first, other, same = site.router_addresses
        worker = site.start_worker("decode", routers=[first, same])
        other_worker = site.start_worker("decode", routers=[other], model=other_model)
        for started in (worker, other_worker):
            started.expect("Ready at")
        wait_for(lambda: all(router_status(each)["workers"] for each in site.router_addresses))

        check_that_the_weights_are_named(site, fingerprint)
        check_resuming_over_grpc(site, fingerprint, other_fingerprint)
        survivor = check_that_the_gateway_passes_over_the_other_weights(site, fingerprint)

        # Only the other weights are left once the first weights' last worker has drained.
        worker.process.terminate()
        survivor.expect(LAST_DECODE_WARNING)
        assert site.complete(PROMPT)["system_fingerprint"] == other_fingerprint
        assert LAST_DECODE_WARNING in run("drain", other_worker.id, "--url", site.url).stderr
        assert site.http.get("/health").status_code == 503
        assert "Traceback" not in site.output


def check_that_the_weights_are_named(site, fingerprint):
    objects = [site.complete(PROMPT), *site.events(PROMPT, stream_options={"include_usage": True})]
    assert {entry["system_fingerprint"] for entry in objects} == {fingerprint}
    assert site.status()["model"]["fingerprint"] == fingerprint
    assert f"Weights: {fingerprint}" in run("status", "--url", site.url).stdout


def check_resuming_over_grpc(site, fingerprint, other_fingerprint):
    with contextlib.ExitStack() as stack:
        first, other, same = (stack.enter_context(Client(each)) for each in site.router_addresses)
        (whole,) = first.generate(PROMPT, **OPTIONS)
        with site.slow_steps(), contextlib.closing(first.stream(PROMPT, **OPTIONS)) as stream:
            begun = list(islice(stream, 2))
        assert same.generate(PROMPT, resume=begun, **OPTIONS)[0].token_ids == whole.token_ids

        with pytest.raises(Error, match=f"{fingerprint}.*{other_fingerprint}") as raised:
            other.generate(PROMPT, resume=begun, **OPTIONS)
        assert raised.value.code == grpc.StatusCode.FAILED_PRECONDITION

        # A client of release 0.1.0 sends no fingerprint.
        begun[0].ClearField("fingerprint")
        assert same.generate(PROMPT, resume=begun, **OPTIONS)[0].token_ids == whole.token_ids


def check_that_the_gateway_passes_over_the_other_weights(site, fingerprint):
    """Returns the router with the first weights that is left."""
    routers = dict(zip(site.router_addresses[::2], site.routers[::2], strict=True))

    def kill_the_router(event_count):
        if event_count == 3:
            (busy,) = [each for each in routers if router_status(each)["requests"]["running"]]
            routers.pop(busy).kill()

    with site.slow_steps():
        reply = site.stream(PROMPT, kill_the_router, max_tokens=150)
    site.check_logprobs(PROMPT, reply)
    assert len(token_ids(reply)) == 150
    assert reply["splitserve"]["failovers"] == 1
    assert reply["system_fingerprint"] == fingerprint
    return routers.popitem()[1]
