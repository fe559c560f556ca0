"""vLLM's and SGLang's command lines and config files."""

import json
import shlex

import httpx
import pytest

from splitserve.cli.foreign_flags import VERDICTS, Renamed
from splitserve.cli.main import build_command
from splitserve.layout import Layout
from tests.cli import vllm_page
from tests.support.cluster import Service
from tests.support.command_line import run_in_process

# These are from vLLM's recipes and SGLang's pages for DeepSeek, without the programs' names.
R1_EXPERT_PARALLEL = (
    "deepseek-ai/DeepSeek-R1-0528 --trust-remote-code --data-parallel-size 8 "
    "--enable-expert-parallel"
)
V3_2_PARSERS = (
    "deepseek-ai/DeepSeek-V3.2 --tensor-parallel-size 8 --tokenizer-mode deepseek_v32 "
    "--tool-call-parser deepseek_v32 --reasoning-parser deepseek_v3"
)
V3_DRAFTING = (
    "--model-path deepseek-ai/DeepSeek-V3-0324 --speculative-algorithm EAGLE --trust-remote-code "
    "--tp 8"
)
V3_TOOLS = (
    "--model deepseek-ai/DeepSeek-V3-0324 --tp 8 --port 30000 --host 0.0.0.0 "
    "--mem-fraction-static 0.9 --tool-call-parser deepseekv3 "
    "--chat-template ./examples/chat_template/tool_chat_template_deepseekv3.jinja"
)
V3_2_DP_ATTENTION = "--model deepseek-ai/DeepSeek-V3.2-Exp --tp 8 --dp 8 --enable-dp-attention"


def refusal(*arguments):
    result = run_in_process(*arguments)
    assert result.returncode != 0
    assert result.stderr.startswith("Error: ")
    assert result.stderr.count("Error: ") == 1
    return result.stderr


@pytest.mark.parametrize(
    ("line", "layout", "drafts"),
    [
        (R1_EXPERT_PARALLEL, Layout.parse("dp=8"), 0),
        (V3_2_PARSERS, Layout.parse("tp=8,ep=1"), 0),
        (V3_DRAFTING, Layout.parse("tp=8,ep=1"), 3),
        (V3_TOOLS, Layout.parse("tp=8,ep=1"), 0),
    ],
)
def test_a_published_line_is_read_as_it_stands(config_of, line, layout, drafts):
    config = config_of("serve", *shlex.split(line))
    assert config.model.startswith("deepseek-ai/")
    assert config.workers == (("prefill", layout), ("decode", layout))
    assert config.engine.speculative_tokens == drafts


def test_following_the_one_message_is_enough(config_of):
    message = refusal("serve", *shlex.split(V3_2_DP_ATTENTION))
    assert "2 things must change" in message
    assert "--decode dp=2,tp=8" in message
    assert config_of("serve", "--model=m", "--decode=dp=8", "--prefill=dp=8").rank_counts == [8, 8]


def test_one_message_has_every_kind_of_problem():
    line = "m -q awq --nnodes 2 --max-model-lem 9 --dtype half --cuda-graph-bs 1 2 --block-size 0"
    _, *problems = refusal("serve", *line.split()).splitlines()
    causes = [
        "-q awq",
        "--node-rank",
        "mean --max-model-len",
        "--cuda-graph-bs",
        "--dtype",
        "--block",
    ]
    assert len(problems) == len(causes)
    assert all(any(cause in problem for problem in problems) for cause in causes)


@pytest.mark.full
def test_a_line_with_vllms_flags_serves_and_says_once_why_each_is_not_needed(checkpoints, tmp_path):
    config = tmp_path / "config.yaml"
    config.write_text("enable-prefix-caching: true\ndisable_log_requests: true\ndtype: float32\n")
    flags = V3_2_PARSERS.replace("size 8", "size 1").split()[1:]
    flags += ["--served-model-name", "a", "b", "--config", config, "--port=0", "--grpc-port=0"]
    flags += ["--kv-cache-tokens=1k", "--allowed-origins", '["*"]', "--log-level", "INFO"]
    with Service(tmp_path, "serve", checkpoints["v3"], *flags) as cluster:
        url = cluster.expect(r"HTTP +(\S+)")[1]
        body = {"model": "b", "input": "fox", "max_output_tokens": 2}
        headers = {"origin": "http://127.0.0.1:1"}
        response = httpx.post(f"{url}/v1/responses", json=body, headers=headers, trust_env=False)
        assert response.json()["model"] == "a"
        assert response.headers["access-control-allow-origin"] == "*"
    assert cluster.output.count("is not needed") == 4
    assert "request=" not in cluster.output


def test_values_and_json_are_converted(config_of):
    drafting = json.dumps({"method": "ngram", "num_speculative_tokens": 2})
    line = ["-O3", "-cc.mode", "0", "--speculative_config", drafting, "--max-model-len", "-1", "m"]
    config = config_of("serve", *line, "--kv-cache-dtype", "fp8_ds_mla", "--disable-cuda-graph")
    engine = config.engine
    assert (config.model, engine.max_model_len, engine.kv_cache_dtype) == ("m", None, "fp8")
    assert (engine.speculative_method, engine.speculative_tokens) == ("lookup", 2)
    assert engine.enforce_eager
    steps_first = ["--speculative-num-steps=1", "--speculative-algorithm=NEXTN"]
    assert config_of("decode", *steps_first).engine.speculative_tokens == 1


@pytest.mark.parametrize(
    ("line", "model", "names"),
    [
        ("m --served-model-name a b", "m", ["a", "b"]),
        ("--served-model-name a m", "m", ["a"]),
        ("--served-model-name a b --model m", "m", ["a", "b"]),
        ("--served-model-name a -- -m", "-m", ["a"]),
        ("--served-model-name a", None, ["a"]),
    ],
)
def test_several_names_may_follow_one_flag_and_so_may_the_model(config_of, line, model, names):
    config = config_of("up", *line.split())
    assert (config.model, config.routing.served_model_name) == (model, names)


CONFIG = """# Für die Tests.
model: m
port: 9000
tensor_parallel_size: 2
served-model-name: [a, "狐"]
api-key: 0123
enforce-eager: true
disable-log-requests: no
enable-lora: false
revision:
default-chat-template-kwargs:
  thinking: true
reasoning-parser: deepseek_r1
"""


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_a_config_file_loads_however_it_was_saved(config_of, tmp_path, encoding, newline):
    path = tmp_path / "config.yaml"
    path.write_text(CONFIG, encoding, newline=newline)
    line = (
        "m --port 9000 -tp 2 --served-model-name a 狐 --api-key 0123 --enforce-eager "
        "--default-chat-template-kwargs '{\"thinking\": true}'"
    )
    assert config_of("serve", "--config", path) == config_of("up", *shlex.split(line))


def test_the_command_line_goes_before_the_file_which_services_may_share(config_of, tmp_path):
    path = tmp_path / "config.yaml"
    path.write_text(CONFIG)
    config = config_of("up", "--served-model-name=c", f"--config={path}", "-tp", "1", "other")
    assert (config.model, config.routing.served_model_name) == ("other", ["c"])
    assert (config.port, config.rank_counts) == (9000, [1, 1])
    assert config_of("gateway", SPLITSERVE_CONFIG=str(path)).port == 9000
    assert config_of("decode", "--config", path).layout.tp == 2
    assert "is for splitserve gateway" in refusal("decode", "--port=1")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("port: 1\nmax-model-lem: 9", "line 2: --max-model-lem is unknown"),
        ("port: http", "line 1: Invalid value for '--port'"),
        ("enforce-eager: maybe", "line 1: Option '--enforce-eager' does not take a value"),
        ("enable-prefix-caching: false", "--no-enable-prefix-caching is not supported"),
        ("port: 1\nport: 2", "line 2: port is given twice"),
        ("port: 1\napi-key: [hidden", "this is not YAML"),
        ("--port 1", "should have a flag on each line"),
        ("config: other.yaml", "--config is unknown"),
        (None, "cannot be read"),
    ],
)
def test_a_bad_config_file_is_refused_with_the_place(tmp_path, text, cause):
    path = tmp_path / "config.yaml"
    if text is not None:
        path.write_text(text)
    message = refusal("serve", "--config", path)
    assert cause in message
    assert "hidden" not in message


def test_the_table_leads_to_real_flags_and_hides_none():
    own = {name for option in build_command().commands["up"].params for name in option.opts}
    assert {each.to for each in VERDICTS.values() if isinstance(each, Renamed)} <= own
    hidden = {name for name in own & VERDICTS.keys() if not isinstance(VERDICTS[name], Renamed)}
    assert hidden == {"--trust-remote-code", "--quantization"}


def test_the_docs_page_has_the_tables_as_they_are():
    page = vllm_page.PAGE.read_text()
    assert page == vllm_page.with_current_tables(page), "Run python -m tests.cli.vllm_page."
