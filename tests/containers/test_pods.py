"""The pods of the chart's CPU demo, as containers. No kubelet runs them."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from splitserve.checkpoint.find import find_model
from splitserve.config import HubConfig
from tests.containers.pods import Pods
from tests.containers.project import FOLDER, docker, tunnel_to
from tests.support.chart import render
from tests.support.client import Client, steady_load, wait_for, wait_for_more

pytestmark = pytest.mark.slow

QUESTION = "I am planning my first trip to Europe. What is the capital of France?"
START_SECONDS = 240


@pytest.fixture
def host_paths(tmp_path):
    """The pods have no network, so their volume has the demo model already."""
    _, demo = find_model(None, HubConfig(), lambda config: None)
    shutil.copytree(demo.folder, tmp_path / "models/splitserve" / demo.folder.name)
    (tmp_path / "weights").mkdir()
    for path in tmp_path.rglob("*"):
        path.chmod(0o777)
    return {name: tmp_path / name for name in ("models", "weights")}


def wait_until_ready(deployments):
    pods = [pod for pods in deployments.values() for pod in pods]
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        for pod in pods:
            wait_for(lambda pod=pod, probe=probe: pod.passes(probe), START_SECONDS)


def test_the_demo_answers_and_is_replaced_by_a_second_release_under_load(host_paths):
    docker(
        "build",
        "--quiet",
        "--target=cpu",
        "--tag=splitserve:cpu",
        "--file",
        str(FOLDER / "Dockerfile"),
        str(FOLDER.parent),
    )
    with Pods() as pods:
        old = pods.install(render(release="old"), host_paths)
        wait_until_ready(old)
        gateways = old.pop("old-gateway")
        client = Client(pods.enter_context(tunnel_to(gateways[0].name)))

        def ask(number):
            messages = [{"role": "user", "content": QUESTION}]
            body = {"messages": messages, "max_tokens": 12, "temperature": 0}
            return client.http.post("/v1/chat/completions", json=body)

        def routers():
            return [len(cluster["routers"]) for cluster in client.status()["clusters"]]

        assert "Paris" in ask(0).json()["choices"][0]["message"]["content"]
        assert routers() == [2]
        new = pods.install(
            render("--set=fleet=old,gateway.enabled=false", release="new"), host_paths
        )
        wait_until_ready(new)
        wait_for(lambda: routers() == [2, 2])

        with steady_load(ask, clients=2) as responses, ThreadPoolExecutor(8) as threads:
            wait_for_more(responses, 4)
            leaving = [pod for each in old.values() for pod in each]
            assert set(threads.map(lambda pod: pod.delete(), leaving)) == {0}
            wait_for_more(responses, 4)
        assert {response.status_code for response in responses} == {200}
        assert [cluster["name"] for cluster in client.status()["clusters"]] == ["new"]
        assert gateways[0].delete() == 0
