"""A cluster put together from the four single-service commands."""

import shutil

import grpc
import pytest
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from splitserve.v1.prefill_pb2 import HandoffRequest
from splitserve.v1.prefill_pb2_grpc import PrefillStub
from tests.support.checkpoints import edit_config, make_checkpoint, yarn
from tests.support.cluster import cached_tokens, random_prompt
from tests.support.site import Site


@pytest.fixture(scope="module")
def site(checkpoints, tmp_path_factory):
    with Site(tmp_path_factory.mktemp("site"), checkpoints["v2"]) as site:
        site.when_empty = site.http.get("/health").status_code, site.post([5]).status_code
        site.services = site.add_workers("prefill", "prefill", "decode", "decode")
        yield site


def places(reply):
    return reply["splitserve"]["prefill_worker"], reply["splitserve"]["decode_worker"]


def test_the_gateway_is_unready_until_workers_join(site):
    assert site.when_empty == (503, 503)
    assert site.http.get("/health").status_code == 200


def test_prefixes_spread_over_the_workers_and_return_to_their_own(site):
    stems = [random_prompt(96, f"stem {i}") for i in range(4)]
    homes = [places(site.matches(stem + random_prompt(30, "first"))) for stem in stems]
    assert len({worker for home in homes for worker in home}) == 4
    site.wait_until_clean()
    for i in (3, 1, 1, 0, 2):
        reply = site.matches(stems[i] + random_prompt(30, site.status()["requests"]["received"]))
        assert (places(reply), cached_tokens(reply)) == (homes[i], 96)


def test_workers_offer_health_and_reflection(site):
    for service, name in zip(site.services[1:3], ["Prefill", "Decode"], strict=True):
        with grpc.insecure_channel(service.address) as channel:
            offered = set(ProtoReflectionDescriptorDatabase(channel).get_services())
        assert {f"splitserve.v1.{name}", "grpc.health.v1.Health"} <= offered


def test_h5_a_worker_that_differs_is_refused_with_the_field_named(site, tmp_path):
    other_rope = shutil.copytree(site.model, tmp_path / "rope")
    edit_config(other_rope, rope_parameters=yarn(0.707) | {"rope_theta": 500.0})
    odd_ones = {
        "weights": site.worker("prefill", model=make_checkpoint(tmp_path / "seed", "v2", seed=1)),
        "kv_cache_dtype": site.worker("decode", "--kv-cache-dtype=bfloat16"),
        "rope_parameters.rope_theta": site.worker("prefill", model=other_rope),
        "block_size": site.worker("decode", "--block-size=64"),
    }
    for field, worker in odd_ones.items():
        assert worker.process.wait(120) == 1
        assert f" in {field} (" in worker.output and len(worker.output.splitlines()) == 1
    assert len(site.status()["workers"]) == 4


def test_h5_prefill_checks_the_pairing_itself(site):
    prefill = site.services[0]
    worker_id = prefill.expect(r"\((prefill-\w+)")[1]
    opening = HandoffRequest.Open(
        worker_id=worker_id, signature={"attention_bias": "x"}, tokens=[5]
    )
    with grpc.insecure_channel(prefill.address) as channel, pytest.raises(grpc.RpcError) as refusal:
        list(PrefillStub(channel).Handoff(iter([HandoffRequest(open=opening)])))
    assert refusal.value.code() == grpc.StatusCode.FAILED_PRECONDITION
    assert "attention_bias" in refusal.value.details()
