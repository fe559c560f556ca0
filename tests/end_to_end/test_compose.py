"""compose.yaml's own commands, variables and health checks, as processes on loopback addresses."""

import contextlib
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.support.cluster import COMMAND, Client, Service, random_prompt, wait_for
from tests.support.site import free_port

FOLDER = Path(__file__).parents[2] / "compose"
SERVICES = yaml.safe_load((FOLDER / "compose.yaml").read_text())["services"]


@pytest.mark.skipif(not shutil.which("docker-compose"), reason="needs docker-compose")
@pytest.mark.parametrize("overrides", [[], ["gpu"], ["rdma"], ["gpu", "rdma"]], ids=str)
def test_compose_accepts_the_files_and_only_public_ports_are_published(overrides):
    files = [f"--file=compose{name}.yaml" for name in ["", *(f".{name}" for name in overrides)]]
    command = ["docker-compose", *files, "--profile=monitoring", "config", "--format=json"]
    services = json.loads(subprocess.check_output(command, cwd=FOLDER))["services"]
    published = {(n, p["host_ip"]) for n, s in services.items() for p in s.get("ports", [])}
    assert published == {(name, "127.0.0.1") for name in ("gateway", "router", "grafana")}
    assert services["decode"]["build"]["target"] == ("cuda" if "gpu" in overrides else "cpu")


class Containers(contextlib.ExitStack):
    """Each gets an address, which stands for its name, for localhost and for all interfaces."""

    def __init__(self, folder, shell):
        super().__init__()
        self.folder, self.shell, self.checks = folder, shell, []
        self.addresses = {name: f"127.0.0.{11 + i}" for i, name in enumerate(SERVICES)}
        self.ports = {port: str(free_port()) for port in ("50051", "8000", "6379")}

    def translate(self, text, address):
        text = re.sub(r"\$\{(\w+):-(.*?)\}", lambda m: self.shell.get(m[1], m[2]), str(text))
        text = re.sub(r"\b(router|redis)(?=:\d)", lambda m: self.addresses[m[1]], text)
        text = re.sub(r"\b(50051|8000|6379)\b", lambda m: self.ports[m[1]], text)
        return re.sub(r"localhost|0\.0\.0\.0", address, text)

    def start(self, name, address=None):
        service, address = SERVICES[name], address or self.addresses[name]
        given = {
            n: self.shell.get(n) if v is None else v
            for n, v in service.get("environment", {}).items()
        }
        env = {n: self.translate(value, address) for n, value in given.items() if value is not None}
        command, (_, program, *check) = (
            [self.translate(word, address) for word in words]
            for words in (service["command"], service["healthcheck"]["test"])
        )
        if name == "redis":
            port = self.ports["6379"]
            self.enter_context(Service(self.folder, *command, "--port", port, command=[]))
            self.checks.append(([program, "-p", port, *check], env))
        else:  # the default ports, which a container has to itself
            env |= {
                "SPLITSERVE_PORT": self.ports["8000"],
                "SPLITSERVE_GRPC_PORT": self.ports["50051"],
            }
            assert self.enter_context(Service(self.folder, *command, env=env))
            self.checks.append(([*COMMAND, *check], env))

    def is_healthy(self, index):
        command, env = self.checks[index]
        return subprocess.run(command, env=os.environ | env, capture_output=True).returncode == 0


@pytest.mark.skipif(not shutil.which("redis-server"), reason="needs redis-server")
def test_the_services_become_healthy_answer_and_have_the_dashboards_metrics(checkpoints, tmp_path):
    shell = {
        "MODEL": str(checkpoints["v3"]),
        "DTYPE": "float32",
        "API_KEY": "key",
        "SECRET": "secret",
    }
    with Containers(
        tmp_path, {f"SPLITSERVE_{n}": value for n, value in shell.items()}
    ) as containers:
        for name in ("gateway", "router", "redis"):
            containers.start(name)
        assert not containers.is_healthy(0) and not containers.is_healthy(1)
        containers.start("prefill"), containers.start("decode")
        containers.start("decode", "127.0.0.30")  # as with --scale decode=2
        for index in range(6):
            wait_for(lambda index=index: containers.is_healthy(index), 120)
        gateway = Client(
            containers.translate("http://localhost:8000", containers.addresses["gateway"]),
            checkpoints["v3"],
        )
        gateway.http.headers["Authorization"] = "Bearer key"
        wait_for(lambda: len(gateway.status()["workers"]) == 3)
        assert (
            gateway.matches(random_prompt(97, "compose"))["splitserve"]["transferred_tokens"] == 96
        )
        gateway.wait_until_clean()
        families = text_string_to_metric_families(gateway.http.get("/metrics").text)
    totals = {}
    for sample in (sample for family in families for sample in family.samples):
        totals[sample.name] = totals.get(sample.name, 0) + sample.value
    assert set(
        re.findall(r"splitserve_\w+", (FOLDER / "grafana/dashboard.json").read_text())
    ) <= set(totals)
    expected = {
        "requests_total": 1,
        "prompt_tokens_total": 97,
        "generation_tokens_total": 6,
        "time_to_first_token_seconds_count": 1,
        "stage_seconds_count": 4,
        "worker_ready": 3,
        "worker_transferred_bytes_total": 96 * 4 * (88 + 12) * 4,
    }
    assert {name: totals[f"splitserve_{name}"] for name in expected} == expected
