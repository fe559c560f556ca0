"""A child process must arrive at exactly the config that its launcher meant it to have."""

from pathlib import Path

import pytest

from splitserve.config import (
    EngineConfig,
    GatewayConfig,
    HttpConfig,
    HubConfig,
    LogConfig,
    RouterConfig,
    RoutingConfig,
    RuntimeConfig,
    Security,
    WorkerConfig,
)
from splitserve.launch.command_line import gateway_command, router_command, worker_command
from splitserve.layout import Layout
from tests.support.command_line import run_in_process

ROUTERS = ("127.0.0.1:7001", "[::1]:7002")
KEYS = Security(api_key=["hidden-key", "hidden-second-key"], secret="hidden-secret")

WORKER = WorkerConfig(
    role="prefill",
    model="-a folder",
    layout=Layout(dp=2, tp=2, ep=1),
    hub=HubConfig(revision="v2", download_dir=Path("models")),
    logs=LogConfig("json", "warning", disable_log_requests=True),
    routers=ROUTERS,
    grpc_port=7003,
    advertise_host="localhost",
    host_ranks=8,
    own_container=True,
    port_range="51000-51099",
    busy_flag="1:/shared/memory",
    engine=EngineConfig(kv_cache_tokens=4096, gpu_memory_utilization=0.9 / 7, enforce_eager=True),
    runtime=RuntimeConfig(expert_load=Path("load.json"), local_prefill_tokens=0, devices="0,1"),
    security=Security(secret="hidden-secret"),
)
ROUTER = RouterConfig(
    grpc_port=0,
    inner_port=0,
    routing=RoutingConfig(
        served_model_name=["a b", "c"],
        chat_template="{{ a }} --b",
        default_chat_template_kwargs='{"thinking": true}',
        redis="redis://:hidden@127.0.0.1:7004",
    ),
    security=KEYS,
)
HTTP = HttpConfig(allowed_origins=['["http://a", "http://b"]', "*"], root_path="/llm")
GATEWAY = GatewayConfig(routers=ROUTERS, port=0, http=HTTP, security=KEYS)

each_service = pytest.mark.parametrize(
    ("make_command", "config"),
    [
        pytest.param(worker_command, WORKER, id="worker"),
        pytest.param(worker_command, WorkerConfig(), id="default worker"),
        pytest.param(router_command, ROUTER, id="router"),
        pytest.param(gateway_command, GATEWAY, id="gateway"),
    ],
)


@each_service
def test_the_command_parses_back_into_the_same_config(monkeypatch, make_command, config):
    started = []
    monkeypatch.setattr(
        "splitserve.launch.process.run_service", lambda serve, _: started.append(serve.args[0])
    )
    child = make_command(config)
    result = run_in_process(child.command, *child.arguments, variables=child.environment)
    assert result.returncode == 0, result.stderr
    assert started == [config]


@each_service
def test_keys_and_passwords_are_never_arguments(make_command, config):
    assert "hidden" not in " ".join(make_command(config).arguments)


def test_a_child_inherits_every_variable_but_those_that_stand_for_flags(monkeypatch):
    monkeypatch.setenv("SPLITSERVE_TENSOR_PARALLEL_SIZE", "2")
    monkeypatch.setenv("HF_HOME", "/models")
    environment = worker_command(WORKER).environment
    assert environment["HF_HOME"] == "/models"
    assert {name: value for name, value in environment.items() if "SPLITSERVE" in name} == {
        "SPLITSERVE_SECRET": "hidden-secret",
    }
