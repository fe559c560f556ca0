"""How flags and their variables are read."""

import json
import socket

import pytest
from typer import BadParameter

from splitserve.cli.flags import VllmFlags, parse_count
from splitserve.config import DEFAULT_GRPC_PORT, DEFAULT_PORT
from splitserve.errors import UserError
from splitserve.layout import Layout
from tests.support.cluster import run
from tests.support.command_line import run_in_process


@pytest.mark.parametrize(
    ("text", "count"), [("7", 7), ("32k", 32_000), ("32K", 32_768), ("1.5M", 1_572_864)]
)
def test_counts_are_read_as_vllm_reads_them(text, count):
    assert parse_count(text) == count


@pytest.mark.parametrize("text", ["0", "1.5", "-1", "lots", "32kb"])
def test_anything_but_a_positive_count_is_refused(text):
    with pytest.raises(BadParameter):
        parse_count(text)


def test_vllms_parallel_sizes_make_a_layout():
    sizes = {"tensor_parallel_size": 2, "data_parallel_size": 4}
    assert VllmFlags(**sizes).layout(None, "--layout") == Layout(dp=4, tp=2, ep=1)
    assert VllmFlags(**sizes, enable_expert_parallel=True).layout(None, "--layout").ep == 8
    with pytest.raises(UserError, match="not both"):
        VllmFlags(**sizes).layout("tp=2", "--layout")


def test_a_worker_takes_vllms_spelling_of_flags(checkpoints):
    result = run("decode", checkpoints["v3"], "--tensor_parallel_size=3", "--trust-remote-code")
    assert "tp=3 does not divide" in result.stderr


def test_a_flag_comes_from_its_variable_unless_it_is_given(checkpoints):
    variables = {
        "SPLITSERVE_DEVICE_MEMORY": "80GiB",
        "SPLITSERVE_DECODE": "tp=2 dp=2",
        "SPLITSERVE_JSON": "1",
    }

    def planned_layouts(*flags):
        result = run_in_process("plan", checkpoints["v3"], *flags, variables=variables)
        return [worker["layout"] for worker in json.loads(result.stdout)["clusters"]]

    assert planned_layouts() == ["tp=2", "dp=2"]
    assert planned_layouts("--decode=tp=4") == ["tp=4"]


def test_the_variables_that_kubernetes_sets_for_a_service_are_not_taken_for_ports(config_of):
    link = "tcp://127.0.0.1:9000"
    assert config_of("gateway", SPLITSERVE_PORT=link).port == DEFAULT_PORT
    assert config_of("router", SPLITSERVE_GRPC_PORT=link).grpc_port == DEFAULT_GRPC_PORT
    assert config_of("gateway", SPLITSERVE_PORT="9000").port == 9000
    assert "--port" in run_in_process("gateway", variables={"SPLITSERVE_PORT": "http"}).stderr


def test_plan_takes_the_workers_list_of_devices_to_mean_gpus(checkpoints):
    def plan(*flags, **variables):
        arguments = ["plan", checkpoints["v3"], "--device-memory=80GiB", "--json", *flags]
        return json.loads(run_in_process(*arguments, variables=variables).stdout)

    assert plan(SPLITSERVE_DEVICES="0,1") == plan("--devices=gpu")
    assert plan(SPLITSERVE_DEVICES="cpu") == plan("--devices=cpu") != plan("--devices=gpu")


def test_chat_takes_the_first_of_the_workers_routers():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        result = run_in_process("chat", "hi", variables={"SPLITSERVE_ROUTER": f"{address} other"})
    assert f"No router answers at {address}." in result.stderr


def test_local_prefill_tokens_is_auto_or_a_number(config_of):
    def tokens(*flags, **variables):
        return config_of("decode", "model", *flags, **variables).runtime.local_prefill_tokens

    assert tokens() is tokens("--local-prefill-tokens=auto") is None
    assert tokens("--local-prefill-tokens=0") == 0
    assert tokens(SPLITSERVE_LOCAL_PREFILL_TOKENS="64") == 64
    for text in ("-1", "some"):
        result = run_in_process("decode", "model", f"--local-prefill-tokens={text}")
        assert result.returncode == 2


@pytest.mark.parametrize("target", ["0", "-5", "nan", "inf"])
def test_a_target_that_is_no_positive_time_is_refused(target):
    result = run_in_process("router", f"--target-ttft-ms={target}")
    assert "--target-ttft-ms should be a positive number" in result.stderr


def test_each_api_key_counts_and_the_variable_holds_one_on_a_line(config_of):
    assert config_of("gateway", "--api-key=a", "--api-key=b").security.api_key == ["a", "b"]
    assert config_of("gateway", SPLITSERVE_API_KEY="a,b").security.api_key == ["a,b"]
    assert config_of("gateway", SPLITSERVE_API_KEY="a\nb").security.api_key == ["a", "b"]


def test_each_served_model_name_counts_and_the_variable_holds_one(config_of):
    repeated = config_of("router", "--served-model-name=a", "--served-model-name=b")
    assert repeated.routing.served_model_name == ["a", "b"]
    spaced = config_of("router", SPLITSERVE_SERVED_MODEL_NAME="my model")
    assert spaced.routing.served_model_name == ["my model"]
