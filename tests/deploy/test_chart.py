"""The Helm chart: what it refuses, and that what it renders fits the product."""

import json

import pytest

from splitserve.cli.launch_line import LaunchLine
from splitserve.cli.main import build_command
from tests.support.chart import (
    CHART,
    EXAMPLES,
    command_of,
    helm,
    is_selected,
    pod_templates,
    render,
)
from tests.support.command_line import run_in_process
from tests.support.shared_data import shared_file

POD_VARIABLES = {"POD_IP": "10.0.0.1", "LWS_WORKER_INDEX": "1", "LWS_LEADER_ADDRESS": "leader"}
CARDS = {"r1-h200-efa": ("H200", 16), "r1-mi300x": ("MI300X", 8), "r1-a800": ("A800", 64)}
EVERY_OPTION = [
    "--set=secrets.cluster.name=keys,secrets.apiKey.name=keys,secrets.tenants.name=keys",
    "--set=secrets.hfToken.name=keys,secrets.redisUrl.name=keys,redis.enabled=false",
    "--set=servedModelNames={a,b},revision=v2,otlpTracesEndpoint=grpc://otel:4317",
    "--set=workers.diskCacheSize=1GiB,targets.ttftMs=2000000,drainTimeoutSeconds=1000000",
]


@pytest.mark.parametrize(
    "flags", [*([f"--values={path}"] for path in EXAMPLES.values()), EVERY_OPTION]
)
def test_every_command_parses_and_every_selector_finds_pods(flags):
    objects = render(*flags)
    templates = pod_templates(objects)
    commands = build_command().commands
    for template in templates.values():
        (container,) = template["spec"]["containers"]
        program, service, *arguments = command_of(container, POD_VARIABLES)
        if program == "splitserve":
            line = LaunchLine(commands, service, arguments)
            assert not line.remarks
            commands[service].make_context(service, line.arguments)
        volumes = {volume["name"] for volume in template["spec"].get("volumes", [])}
        assert volumes == {mount["name"] for mount in container.get("volumeMounts", [])}
    for each in objects:
        if selector := each["spec"].get("selector") or each["spec"].get("podSelector"):
            labels = selector.get("matchLabels", selector)
            assert any(is_selected(template, labels) for template in templates.values()), each


@pytest.mark.parametrize("example", CARDS)
def test_plan_says_that_each_examples_workers_fit_its_cards(example):
    card, cards = CARDS[example]
    objects = render(f"--values={EXAMPLES[example]}")
    specs = {(each["kind"], each["metadata"]["name"]): each["spec"] for each in objects}
    used = 0
    for role, template in pod_templates(objects).items():
        if role not in ("prefill", "decode"):
            continue
        (container,) = template["spec"]["containers"]
        flags = dict(argument.partition("=")[::2] for argument in container["args"])
        assert flags["--model"] == "deepseek-ai/DeepSeek-R1"
        sizing = [each for each in container["args"] if each.startswith("--max-")]
        config = shared_file("configs/DeepSeek-R1.json")
        layout = f"--{role}={flags['--layout']}"
        result = run_in_process(
            "plan", config, f"--device-memory={card}", layout, *sizing, "--json"
        )
        assert result.returncode == 0, result.stderr
        (worker,) = [each for each in json.loads(result.stdout)["clusters"] if each["role"] == role]
        limits = container["resources"]["limits"]
        gpus = limits.get("nvidia.com/gpu") or limits["amd.com/gpu"]
        assert gpus * int(flags.get("--nnodes", 1)) == len(worker["ranks"])
        most_workers = specs.get(("ScaledObject", f"demo-{role}"), {}).get("maxReplicaCount", 1)
        used += most_workers * len(worker["ranks"])
    assert used == cards


def test_a_second_release_joins_the_first_ones_gateway():
    (fleet,) = [each for each in render(release="old") if each["metadata"]["name"] == "old-fleet"]
    new = pod_templates(render("--set=fleet=old,gateway.enabled=false", release="new"))
    assert [name for name in new if is_selected(new[name], fleet["spec"]["selector"])] == ["router"]
    assert "gateway" not in new
    assert list(pod_templates(render("--set=cluster.enabled=false"))) == ["gateway"]


@pytest.mark.parametrize(
    ("values", "field"),
    [
        ("decode.replicas=0", "decode/replicas"),
        ("decode.replica=2", "replica"),
        ("decode.layout=tp8", "decode/layout"),
        (r"decode.layout=tp=4\,ep=3", "decode.layout"),
        ("prefill.podsPerWorker=2", "prefill.podsPerWorker"),
        ("decode.layout=tp=16,workers.gpu.resource=nvidia.com/gpu", "decode.podsPerWorker"),
        ("decode.resources.limits=null", "decode.resources.limits"),
        ("decode.autoscaling.enabled=true", "keda.prometheusUrl"),
        ("workers.transport=rdma", "workers.rdma.resource"),
        ("workers.sharedMemory=8GB", "workers/sharedMemory"),
        ("redis.enabled=false", "router.replicas"),
        ("secrets.apiKey.name=keys", "secrets.cluster"),
        ("gateway.enabled=false", "fleet"),
        ("model=/data/r1", "workers.volumes.models"),
        ("drainTimeoutSeconds=-1", "drainTimeoutSeconds"),
    ],
)
def test_values_that_cannot_work_are_refused_by_field(values, field):
    result = helm("template", "demo", CHART, f"--set={values}")
    assert result.returncode
    assert field in result.stderr
