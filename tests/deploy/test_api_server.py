"""A real kube-apiserver and etcd, on loopback, take the chart's objects. No kubelet runs them."""

import contextlib
import os
import shutil
import subprocess
from pathlib import Path

import httpx
import pytest
import yaml

from tests.support.chart import CHART, EXAMPLES, helm, pod_templates, render
from tests.support.client import wait_for
from tests.support.site import free_port

pytestmark = pytest.mark.full

TOKEN = "test-token"
CUSTOM_KINDS = {
    "LeaderWorkerSet": "leaderworkerset.x-k8s.io/v1",
    "ScaledObject": "keda.sh/v1alpha1",
    "PodMonitor": "monitoring.coreos.com/v1",
}
DEFINITIONS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"


def definitions():
    """Without a folder of the real definitions, the custom kinds take any fields."""
    if folder := os.environ.get("CRD_FOLDER"):
        return [yaml.safe_load(path.read_text()) for path in Path(folder).glob("*.yaml")]
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    made = []
    for kind, api_version in CUSTOM_KINDS.items():
        group, version = api_version.split("/")
        names = {"kind": kind, "plural": f"{kind.lower()}s"}
        versions = [{"name": version, "served": True, "storage": True, "schema": schema}]
        spec = {"group": group, "names": names, "scope": "Namespaced", "versions": versions}
        made.append({"metadata": {"name": f"{names['plural']}.{group}"}, "spec": spec})
    return made


@contextlib.contextmanager
def running(folder, *command):
    with (folder / f"{command[0]}.log").open("w") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, cwd=folder)
    try:
        yield
    finally:
        process.kill()
        process.wait()


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    if not all(map(shutil.which, ("etcd", "kube-apiserver", "openssl"))):
        pytest.skip("needs etcd, kube-apiserver and openssl")
    folder = tmp_path_factory.mktemp("kubernetes")
    subprocess.run(["openssl", "genrsa", "-out", folder / "accounts.key"], check=True)
    (folder / "tokens.csv").write_text(f"{TOKEN},admin,1,system:masters\n")
    store, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    port = free_port()
    etcd_flags = [f"--listen-client-urls={store}", f"--advertise-client-urls={store}"]
    server_flags = [
        f"--etcd-servers={store}",
        f"--secure-port={port}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        "--cert-dir=.",
        "--token-auth-file=tokens.csv",
        "--service-cluster-ip-range=10.96.0.0/16",
        "--service-account-issuer=https://127.0.0.1",
        "--service-account-key-file=accounts.key",
        "--service-account-signing-key-file=accounts.key",
        # No controller runs, so no namespace gets its default account.
        "--disable-admission-plugins=ServiceAccount",
    ]
    url = f"https://127.0.0.1:{port}"
    headers = {"Authorization": f"Bearer {TOKEN}"}
    with (
        running(folder, "etcd", *etcd_flags, f"--listen-peer-urls={peers}"),
        running(folder, "kube-apiserver", *server_flags),
        httpx.Client(
            base_url=url, headers=headers, verify=False, trust_env=False, timeout=60
        ) as client,
    ):

        def answers(path):
            with contextlib.suppress(httpx.TransportError):
                return client.get(path).is_success

        wait_for(lambda: answers("/readyz"), 90)
        for definition in definitions():
            create(client, DEFINITIONS, definition)
        wait_for(lambda: all(answers(f"/apis/{version}") for version in CUSTOM_KINDS.values()))
        client.helm_flags = [
            f"--kube-apiserver={url}",
            f"--kube-token={TOKEN}",
            "--kube-insecure-skip-tls-verify",
            f"--kubeconfig={os.devnull}",
        ]
        yield client


def create(api, path, body, **options):
    response = api.post(path, json=body, params={"fieldValidation": "Strict", **options})
    assert response.status_code == 201, response.text


@pytest.mark.parametrize("example", EXAMPLES)
def test_every_object_and_pod_of_an_example_is_accepted(api, example):
    # Only the pods that need RDMA run as root.
    is_restricted = example in ("cpu-demo", "r1-mi300x")
    labels = {"pod-security.kubernetes.io/enforce": "restricted"} if is_restricted else {}
    create(api, "/api/v1/namespaces", {"metadata": {"name": example, "labels": labels}})
    objects = render(f"--values={EXAMPLES[example]}")
    for each in objects:
        root = "/api" if each["apiVersion"] == "v1" else "/apis"
        plural = f"{each['kind'].lower()}s".replace("ys", "ies")
        create(api, f"{root}/{each['apiVersion']}/namespaces/{example}/{plural}", each)
    for component, template in pod_templates(objects).items():
        template["metadata"]["name"] = component
        create(api, f"/api/v1/namespaces/{example}/pods", template, dryRun="All")


def test_new_weights_are_refused_in_place_and_taken_as_a_second_release(api):
    def succeeds(*arguments):
        result = helm(*arguments, *api.helm_flags)
        assert result.returncode == 0, result.stderr

    succeeds("install", "old", CHART)
    refusal = helm("upgrade", "old", CHART, "--set=revision=v2", *api.helm_flags)
    assert "model and revision cannot change from demo@main" in refusal.stderr
    succeeds("install", "new", CHART, "--set=revision=v2,fleet=old,gateway.enabled=false")
    succeeds("upgrade", "old", CHART, "--set=cluster.enabled=false")
    left = api.get("/apis/apps/v1/namespaces/default/deployments").json()["items"]
    names = {each["metadata"]["name"] for each in left}
    assert names == {"old-gateway", "new-router", "new-redis", "new-prefill", "new-decode"}
