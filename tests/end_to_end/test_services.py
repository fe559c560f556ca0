"""A cluster put together from the four single-service commands."""

import shutil

import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from splitserve.v1.prefill_pb2 import HandoffRequest
from splitserve.v1.prefill_pb2_grpc import PrefillStub
from tests.support.checkpoints import edit_config, make_checkpoint, yarn
from tests.support.site import Site

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def site(checkpoints, tmp_path_factory):
    with Site(tmp_path_factory.mktemp("site"), checkpoints["v2"]) as site:
        site.statuses_when_empty = [
            site.http.get("/health").status_code,
            site.post([5]).status_code,
        ]
        site.prefill, site.decode = site.add_workers("prefill", "decode")
        yield site


def test_the_gateway_is_unready_until_workers_join(site):
    assert site.statuses_when_empty == [503, 503]
    assert site.http.get("/health").status_code == 200


def test_workers_offer_health_and_reflection(site):
    services = {"splitserve.v1.Prefill": site.prefill, "splitserve.v1.Decode": site.decode}
    for service, worker in services.items():
        with grpc.insecure_channel(worker.address) as channel:
            offered = set(ProtoReflectionDescriptorDatabase(channel).get_services())
            # The empty name asks about the server as a whole.
            for name in (service, ""):
                health = HealthStub(channel).Check(HealthCheckRequest(service=name))
                assert health.status == HealthCheckResponse.SERVING
        assert {service, "grpc.health.v1.Health"} <= offered


def test_a_worker_that_differs_is_refused_with_the_field_named(site, tmp_path):
    other_weights = make_checkpoint(tmp_path / "weights", "v2", seed=1)
    other_rope = shutil.copytree(site.model, tmp_path / "rope")
    edit_config(other_rope, rope_parameters=yarn(0.707) | {"rope_theta": 500.0})
    workers_by_difference = {
        "weights": site.start_worker("prefill", model=other_weights),
        "kv_cache_dtype": site.start_worker("decode", "--kv-cache-dtype=bfloat16"),
        "rope_parameters.rope_theta": site.start_worker("prefill", model=other_rope),
        "block_size": site.start_worker("decode", "--block-size=64"),
    }
    for field, worker in workers_by_difference.items():
        assert worker.process.wait(120) == 1
        assert f" in {field} (" in worker.output
        assert len(worker.output.splitlines()) == 1
    assert len(site.status()["workers"]) == 2


def test_prefill_itself_refuses_a_decode_worker_that_differs(site):
    opening = HandoffRequest.Open(
        worker_id=site.prefill.id, signature={"attention_bias": "x"}, tokens=[5]
    )
    with (
        grpc.insecure_channel(site.prefill.address) as channel,
        pytest.raises(grpc.RpcError) as refusal,
    ):
        list(PrefillStub(channel).Handoff(iter([HandoffRequest(open=opening)])))
    assert refusal.value.code() == grpc.StatusCode.FAILED_PRECONDITION
    assert "attention_bias" in refusal.value.details()
