"""A cluster with keys and TLS, configured through variables, and its status page."""

import json
import re
import shutil
import ssl
import subprocess
from pathlib import Path
from typing import NamedTuple

import grpc
import httpx
import psutil
import pytest
from playwright.sync_api import expect, sync_playwright

from splitserve.client import Client
from splitserve.config import Security
from splitserve.errors import UserError
from splitserve.rpc.security import warn_if_open
from splitserve.v1 import (
    decode_pb2,
    multiplex_pb2,
    prefill_pb2,
    registry_pb2,
    router_pb2,
    worker_pb2,
)
from tests.support.checkpoints import EOS
from tests.support.client import random_prompt, transferred_tokens
from tests.support.cluster import Cluster, Service, run

KEY = "client-key"
SECRET = "inner-secret"
# The status page must show these two as text, and run neither.
MODEL_NAME = "<img src=x onerror=document.title='run'>"
ANSWER = "<script>document.title='run'</script>"
REFUSED = grpc.StatusCode.UNAUTHENTICATED
HEALTH_METHOD = "/grpc.health.v1.Health/Check"
REFLECTION_METHOD = "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"


class TlsFiles(NamedTuple):
    certificate: Path
    key: Path


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    if not shutil.which("openssl"):
        pytest.skip("needs openssl")
    folder = tmp_path_factory.mktemp("tls")
    command = (
        "openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -subj /CN=test"
    )
    subprocess.run(
        [*command.split(), "-addext", "subjectAltName=IP:127.0.0.1"], cwd=folder, check=True
    )
    return TlsFiles(folder / "cert.pem", folder / "key.pem")


@pytest.fixture(scope="module")
def locked(checkpoints, tls, tmp_path_factory):
    variables = {
        "API_KEY": KEY,
        "SECRET": SECRET,
        "SSL_CERTFILE": tls.certificate,
        "LOG_FORMAT": "json",
        "SSL_KEYFILE": tls.key,
        "MODEL": checkpoints["v3"],
        "DTYPE": "float32",
        "MAX_MODEL_LEN": "1K",
        "KV_CACHE_TOKENS": "2k",
        "SERVED_MODEL_NAME": MODEL_NAME,
        "GRPC_PORT": 1,
    }
    env = {f"SPLITSERVE_{name}": str(value) for name, value in variables.items()}
    with Cluster(
        tmp_path_factory.mktemp("locked"), None, "--trust-remote-code", env=env
    ) as cluster:
        trust = ssl.create_default_context(cafile=tls.certificate)
        cluster.model = checkpoints["v3"]
        cluster.http = httpx.Client(base_url=cluster.url, verify=trust, trust_env=False, timeout=60)
        cluster.http.headers["Authorization"] = f"Bearer {KEY}"
        yield cluster


@pytest.mark.full
def test_with_the_key_it_serves_and_logs_json_without_any_key(locked, tls):
    reply = locked.matches(random_prompt(80, "tls"))
    assert locked.url.startswith("https")
    assert transferred_tokens(reply) == 79
    with Client(locked.router, KEY, tls=tls.certificate) as client:
        assert client.status().model.max_model_len == 1024
    flags = ["--url", locked.url, "--ssl-ca-certs", tls.certificate]
    assert "--api-key" in run("status", *flags).stderr
    assert run("status", *flags, "--api-key", KEY).returncode == 0
    lines = [json.loads(line) for line in locked.output.splitlines() if line.startswith("{")]
    services = {line["service"] for line in lines if line.get("request") == reply["id"]}
    assert services == {"router", "prefill", "decode"}
    visible = locked.output + str([process.cmdline() for process in locked.family()])
    assert KEY not in visible
    assert SECRET not in visible


@pytest.mark.full
@pytest.mark.parametrize("header", ["", "Bearer wrong", KEY, f"Bearer {KEY}x"])
def test_every_route_but_the_probes_needs_the_key(locked, header):
    routes = locked.http.get("/openapi.json").json()["paths"] | {"/openapi.json": ["get"]}
    assert len(routes) == 20
    for path, (method,) in routes.items():
        response = locked.http.request(method, path, headers={"Authorization": header})
        assert response.status_code == (200 if path in ("/health", "/live") else 401), path


def code_of(channel, method, key):
    metadata = [("authorization", f"Bearer {key}")] if key else []
    try:
        list(channel.stream_stream(method)(iter([b""]), metadata=metadata, timeout=20))
    except grpc.RpcError as error:
        return error.code()
    return grpc.StatusCode.OK


def methods(*modules):
    return [
        f"/{service.full_name}/{method.name}"
        for module in modules
        for service in module.DESCRIPTOR.services_by_name.values()
        for method in service.methods
    ]


@pytest.mark.full
def test_every_call_but_health_needs_its_key(locked, tls):
    trust = grpc.ssl_channel_credentials(tls.certificate.read_bytes())
    with grpc.secure_channel(locked.router, trust) as router:
        for method in [*methods(router_pb2, multiplex_pb2), REFLECTION_METHOD]:
            assert code_of(router, method, None) == code_of(router, method, "wrong") == REFUSED
            assert code_of(router, method, KEY) != REFUSED
        (join,) = methods(registry_pb2)
        assert code_of(router, join, None) == code_of(router, join, KEY) == REFUSED
        assert code_of(router, HEALTH_METHOD, None) == grpc.StatusCode.OK
    with grpc.insecure_channel(locked.router) as plain:
        assert code_of(plain, HEALTH_METHOD, None) == grpc.StatusCode.UNAVAILABLE

    for role, module in [("prefill", prefill_pb2), ("decode", decode_pb2)]:
        listening = psutil.Process(locked.workers(role)[0]["pids"][0]).net_connections("tcp6")
        (port,) = {socket.laddr.port for socket in listening if socket.status == "LISTEN"}
        with grpc.insecure_channel(f"127.0.0.1:{port}") as worker:
            for method in methods(module, worker_pb2, multiplex_pb2):
                assert code_of(worker, method, None) == code_of(worker, method, KEY) == REFUSED


@pytest.mark.full
def test_a_worker_joins_over_tls_only_with_the_secret(locked, tls, tmp_path):
    flags = ["--router", locked.router, "--ssl-ca-certs", tls.certificate, "--dtype=float32"]
    with Service(tmp_path, "decode", locked.model, *flags, "--kv-cache-tokens=64") as worker:
        assert worker.process.wait(120) == 1
        assert "--secret" in worker.output


def test_listening_beyond_loopback_without_a_key_is_warned_of(caplog):
    warn_if_open(Security(), "127.0.0.1", "--api-key")
    warn_if_open(Security(["key"]), "0.0.0.0", "--api-key")
    assert not caplog.text
    warn_if_open(Security(["key"]), "0.0.0.0", "--api-key", "--secret")
    assert "without --secret" in caplog.text


def test_unusable_keys_and_certificates_are_refused_at_once(tls):
    for fields in [
        {"api_key": ["good", ""]},
        {"secret": "a b"},
        {"ssl_certfile": tls.certificate},
        {"ssl_ca_certs": tls.key},
    ]:
        with pytest.raises(UserError):
            Security(**fields)


@pytest.mark.full
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_the_status_page(locked):
    seed = locked.script([*locked.tokenizer.encode(ANSWER, add_special_tokens=False).ids, EOS])
    page_errors = []
    requested_urls = set()

    def add_the_seed(route):
        route.continue_(post_data=route.request.post_data_json | {"seed": seed})

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(ignore_https_errors=True)
        expect.set_options(timeout=30_000)
        page.on("pageerror", lambda error: page_errors.append(error))
        page.on("request", lambda request: requested_urls.add(request.url))
        page.route("**/chat/completions", add_the_seed)
        page.goto(locked.url)
        expect(page.locator("#state")).to_have_text("locked")
        page.fill("#key", KEY)
        page.click("#login button")
        expect(page.locator("#workers tr")).to_have_count(2)
        expect(page.locator("#model")).to_contain_text(MODEL_NAME)
        page.click("#send")
        expect(page.locator("#stages")).to_have_text(
            re.compile("queue .*prefill .*transfer .*decode ")
        )
        expect(page.locator("#answer")).to_have_text(ANSWER)
        expect(page.locator("#route")).to_contain_text("over ucx")
        expect(page.locator("#token-gap .column[style*='78px']").first).to_be_visible()
        assert page.locator("#timeline .prefill").bounding_box()["width"] >= 2
        assert page.title() == "splitserve"
        assert not page_errors
        assert all(url.startswith(locked.url) for url in requested_urls)
        browser.close()


def test_a_router_with_a_key_and_no_secret_refuses_to_listen_beyond_loopback():
    refused = run("router", "--host=0.0.0.0", "--grpc-port=0", f"--api-key={KEY}")
    assert refused.returncode == 1
    assert "needs --secret" in refused.stderr
