"""Tenants' keys, limits, caches and metrics, through the gateway and over gRPC."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from prometheus_client.parser import text_string_to_metric_families

from splitserve.config import Security
from splitserve.v1.router_pb2 import DrainRequest, GenerateRequest, ResetPrefixCacheRequest
from splitserve.v1.router_pb2_grpc import RouterStub
from tests.support.client import bearer, cached_tokens, random_prompt, wait_for
from tests.support.harness import Harness

TENANTS = """\
tenants:
  - {name: ann, keys: [ann-1, ann-2]}
  - {name: bob, keys: [bob-1], max_streams: 2}
  - {name: cat, keys: [cat-1], tokens_per_minute: 120}
  - {name: vip, keys: [vip-1], best_priority: -5}
"""


@pytest.fixture
def security(tmp_path):
    path = tmp_path / "tenants.yaml"
    path.write_text(TENANTS)
    return Security(["operator-1", "operator-2"], path, secret="inner")


@pytest.fixture
def harness(security):
    with Harness(security=security) as harness:
        harness.add_workers("prefill", "decode")
        yield harness


@contextlib.contextmanager
def router_stub(harness):
    with grpc.insecure_channel(harness.router) as channel:
        yield RouterStub(channel)


def as_metadata(key):
    return [("authorization", f"Bearer {key}")]


def usage_of(harness, tenant):
    return {
        (sample.name.removeprefix("splitserve_tenant_"), sample.labels.get("outcome")): sample.value
        for family in text_string_to_metric_families(harness.http.get("/metrics").text)
        for sample in family.samples
        if sample.labels.get("tenant") == tenant and sample.value
    }


def test_every_key_is_served_and_no_other(harness):
    for key in ("operator-1", "operator-2", "ann-1", "ann-2", "bob-1"):
        harness.matches([5], key=key)
    assert harness.post([5], key="ann-3").status_code == 401
    assert "tenant=bob" in harness.output
    assert "bob-1" not in harness.output


def test_a_tenant_finds_only_its_own_prompts_cached_and_has_its_own_usage(harness):
    prompt = random_prompt(70, "private")
    keys = ["ann-1", "bob-1", "operator-1", "ann-2"]
    assert [cached_tokens(harness.matches(prompt, key=key)) for key in keys] == [0, 0, 0, 64]
    assert cached_tokens(harness.matches(prompt, key="vip-1", cache_salt="../ann/")) == 0
    harness.wait_until_clean()
    assert usage_of(harness, "ann") == {
        ("requests_total", "finished"): 2,
        ("prompt_tokens_total", None): 140,
        ("cached_tokens_total", None): 64,
        ("generation_tokens_total", None): 12,
    }


def test_only_an_operator_drains_resets_or_reads_everyones_usage(harness):
    (prefill,) = harness.workers("prefill")
    drain = f"/workers/{prefill['id']}/drain"
    assert harness.http.post(drain, headers=bearer("ann-1")).status_code == 403
    assert harness.http.get("/metrics", headers=bearer("ann-1")).status_code == 403
    with router_stub(harness) as stub, pytest.raises(grpc.RpcError) as raised:
        stub.Drain(DrainRequest(worker_id=prefill["id"]), metadata=as_metadata("ann-1"))
    assert raised.value.code() == grpc.StatusCode.PERMISSION_DENIED
    assert harness.state(prefill["id"]) == "ready"
    assert harness.http.post("/reset_prefix_cache", headers=bearer("ann-1")).status_code == 403
    with router_stub(harness) as stub, pytest.raises(grpc.RpcError) as raised:
        stub.ResetPrefixCache(ResetPrefixCacheRequest(), metadata=as_metadata("ann-1"))
    assert raised.value.code() == grpc.StatusCode.PERMISSION_DENIED
    assert harness.http.post("/reset_prefix_cache", headers=bearer("operator-2")).is_success
    assert harness.http.post(drain, headers=bearer("operator-2")).is_success


def test_streams_past_a_tenants_limit_are_refused_until_some_end(security):
    with Harness(security=security) as harness, ThreadPoolExecutor() as threads:
        decode = harness.add_worker("decode")
        with decode.holding_steps():
            held = threads.submit(harness.matches, [5], key="bob-1", n=2)
            wait_for(lambda: usage_of(harness, "bob").get(("streams", None)) == 2)
            refused = harness.post([5], key="bob-1")
            other = threads.submit(harness.matches, [5], key="ann-1", n=3)
        assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
        assert "bob has 2 of its 2 streams" in refused.text
        held.result()
        other.result()
        harness.wait_until_clean()
        harness.matches([5], key="bob-1")
        # No wait would let these in, so a retry is not asked for.
        assert harness.post([5], key="bob-1", n=3).status_code == 400
        assert harness.post([[5], [6], [7]], key="bob-1").status_code == 400


def test_tokens_past_a_tenants_rate_are_refused_with_the_time_until_they_are_earned(harness):
    harness.matches(random_prompt(100, "first"), key="cat-1", max_tokens=20)
    refused = harness.post(random_prompt(100, "second"), key="cat-1")
    assert refused.status_code == 429
    assert 40 <= int(refused.headers["Retry-After"]) <= 50
    # Over gRPC it is the same account, whatever tenant the caller claims to speak for.
    metadata = [*as_metadata("cat-1"), ("splitserve-tenant", "ann")]
    with router_stub(harness) as stub, pytest.raises(grpc.RpcError) as raised:
        list(stub.Generate(GenerateRequest(prompt="a fox " * 100), metadata=metadata))
    assert raised.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert int(dict(raised.value.trailing_metadata())["retry-after"]) > 30


@pytest.mark.parametrize(("key", "preemptions"), [("ann-1", 0), ("vip-1", 1)])
def test_only_a_tenant_that_may_be_urgent_displaces_a_stream(security, key, preemptions):
    with Harness(security=security) as harness, ThreadPoolExecutor() as threads:
        harness.add_worker("decode", max_num_seqs=1)
        with harness.slow_steps():
            usual = threads.submit(harness.matches, [5], max_tokens=100)
            wait_for(lambda: harness.counter("decode", "computed_tokens"))
            harness.matches([6], key=key, priority=-1)
        usual.result()
        harness.wait_until_clean()
        assert harness.counter("decode", "preemptions") == preemptions
