"""A model may be served under several names."""

import httpx

from splitserve.config import RoutingConfig
from tests.support.harness import Harness


def test_every_served_name_is_listed_and_answers_under_the_first():
    with Harness(routing=RoutingConfig(served_model_name=["a", "b", "a"])) as harness:
        harness.start_worker("decode")
        with httpx.Client(base_url=harness.gateway.url) as http:
            listed = http.get("/v1/models").json()["data"]
            replies = {
                name: http.post("/v1/completions", json={"model": name, "prompt": "the fox"})
                for name in ("a", "b", "c")
            }
    assert [entry["id"] for entry in listed] == ["a", "b"]
    assert replies["a"].json()["model"] == replies["b"].json()["model"] == "a"
    assert replies["c"].status_code == 404
