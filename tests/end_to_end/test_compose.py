"""compose.yaml's own commands, variables and health checks, as processes on loopback addresses."""

import contextlib
import json
import os
import re
import shutil
import subprocess
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.support.client import random_prompt, transferred_tokens, wait_for
from tests.support.cluster import COMMAND, RealModelClient, Service
from tests.support.site import free_port

FOLDER = Path(__file__).parents[2] / "compose"
SERVICES = yaml.safe_load((FOLDER / "compose.yaml").read_text())["services"]
# The tiny model has 4 layers, and each caches 88 + 12 float32 values for a token.
CACHE_BYTES_PER_TOKEN = 4 * (88 + 12) * 4


@pytest.mark.skipif(not shutil.which("docker-compose"), reason="needs docker-compose")
@pytest.mark.parametrize("overrides", [[], ["gpu"], ["rdma"], ["gpu", "rdma"]], ids=str)
def test_compose_accepts_the_files_and_only_public_ports_are_published(overrides):
    files = ["--file=compose.yaml", *(f"--file=compose.{name}.yaml" for name in overrides)]
    command = ["docker-compose", *files, "--profile=monitoring", "config", "--format=json"]
    services = json.loads(subprocess.check_output(command, cwd=FOLDER))["services"]
    published = {
        (name, port["host_ip"])
        for name, service in services.items()
        for port in service.get("ports", [])
    }
    if "rdma" in overrides:
        assert not published
        assert {service["network_mode"] for service in services.values()} == {"host"}
    else:
        assert published == {(name, "127.0.0.1") for name in ("gateway", "router", "grafana")}
    target = "cuda" if "gpu" in overrides else "cpu"
    builds = [service["build"]["target"] for service in services.values() if "build" in service]
    assert builds == [target]
    for name in ("gateway", "router", "prefill", "decode"):
        assert services[name]["image"] == f"splitserve:{target}"


@dataclass(frozen=True)
class HealthCheck:
    command: list[str]
    env: dict[str, str]

    def passes(self):
        result = subprocess.run(self.command, env=os.environ | self.env, capture_output=True)
        return result.returncode == 0


class Containers(contextlib.ExitStack):
    """Runs each container as a process with a loopback address of its own.

    That address stands for the container's name, for localhost and for all interfaces.
    """

    def __init__(self, folder, shell_variables):
        super().__init__()
        self._folder = folder
        self._shell_variables = shell_variables
        self._addresses = {name: f"127.0.0.{11 + index}" for index, name in enumerate(SERVICES)}
        self._ports = {port: str(free_port()) for port in ("50051", "8000", "6379")}
        self.gateway_url = f"http://{self._addresses['gateway']}:{self._ports['8000']}"

    def start(self, name, address=None):
        """Starts a service, and returns its health check."""
        service = SERVICES[name]
        address = address or self._addresses[name]
        env = self._environment(service, address)
        command = [self._translate(word, address) for word in service["command"]]
        check = [self._translate(word, address) for word in service["healthcheck"]["test"]]
        _, check_program, *check_arguments = check
        if name == "redis":
            port = self._ports["6379"]
            self.enter_context(Service(self._folder, *command, "--port", port, command=[]))
            return HealthCheck([check_program, "-p", port, *check_arguments], env)
        # A real container has the default ports to itself.
        env["SPLITSERVE_PORT"] = self._ports["8000"]
        env["SPLITSERVE_GRPC_PORT"] = self._ports["50051"]
        self.enter_context(Service(self._folder, *command, env=env))
        return HealthCheck([*COMMAND, *check_arguments], env)

    def _environment(self, service, address):
        env = {}
        for name, given in service.get("environment", {}).items():
            # A variable that has no value in the file takes the shell's, if there is one.
            value = self._shell_variables.get(name) if given is None else given
            if value is not None:
                env[name] = self._translate(value, address)
        return env

    def _translate(self, value, address):
        def substitute(match):
            return self._shell_variables.get(match["name"], match["default"])

        text = re.sub(r"\$\{(?P<name>\w+):-(?P<default>.*?)\}", substitute, str(value))
        text = re.sub(r"\b(router|redis)(?=:\d)", lambda match: self._addresses[match[1]], text)
        text = re.sub(r"\b(50051|8000|6379)\b", lambda match: self._ports[match[1]], text)
        return re.sub(r"localhost|0\.0\.0\.0", address, text)


def metric_totals(text):
    """Each metric's samples, added up over their labels."""
    totals = Counter()
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            totals[sample.name] += sample.value
    return totals


@pytest.mark.full
@pytest.mark.skipif(not shutil.which("redis-server"), reason="needs redis-server")
def test_the_services_become_healthy_answer_and_have_the_dashboards_metrics(checkpoints, tmp_path):
    shell_variables = {
        "SPLITSERVE_MODEL": str(checkpoints["v3"]),
        "SPLITSERVE_DTYPE": "float32",
        "SPLITSERVE_API_KEY": "key",
        "SPLITSERVE_SECRET": "secret",
    }
    with Containers(tmp_path, shell_variables) as containers:
        checks = {name: containers.start(name) for name in ("gateway", "router", "redis")}
        assert not checks["gateway"].passes()
        assert not checks["router"].passes()
        checks["prefill"] = containers.start("prefill")
        checks["decode"] = containers.start("decode")
        # This is what `--scale decode=2` adds.
        checks["second decode"] = containers.start("decode", "127.0.0.30")
        for check in checks.values():
            wait_for(check.passes, 120)

        gateway = RealModelClient(containers.gateway_url, checkpoints["v3"])
        gateway.http.headers["Authorization"] = "Bearer key"
        wait_for(lambda: len(gateway.status()["workers"]) == 3)
        assert transferred_tokens(gateway.matches(random_prompt(97, "compose"))) == 96
        gateway.wait_until_clean()
        totals = metric_totals(gateway.http.get("/metrics").text)

    dashboard = (FOLDER / "grafana/dashboard.json").read_text()
    assert set(re.findall(r"splitserve_\w+", dashboard)) <= set(totals)
    expected = {
        "requests_total": 1,
        "prompt_tokens_total": 97,
        "generation_tokens_total": 6,
        "time_to_first_token_seconds_count": 1,
        "stage_seconds_count": 4,
        "worker_ready": 3,
        "worker_transferred_bytes_total": 96 * CACHE_BYTES_PER_TOKEN,
    }
    assert {name: totals[f"splitserve_{name}"] for name in expected} == expected
