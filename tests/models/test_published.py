"""Each family in its published form, in this process: the backends, replayed steps and the plan."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from splitserve.checkpoint.folder import open_checkpoint
from splitserve.config import EngineConfig
from splitserve.engine.sampling_params import SampleRequest, SamplingParams
from splitserve.engine.step import Chunk
from splitserve.errors import UserError
from splitserve.executor.graphs import DecodeGraphs
from splitserve.executor.runner import ModelRunner
from splitserve.kernels.cpu.backend import NativeBackend
from splitserve.kernels.gpu.backend import TritonBackend
from splitserve.kernels.select import Resources, select_backend
from splitserve.kernels.sizes import GIB
from splitserve.layout import Layout, RankCoords
from splitserve.models.registry import read_config
from splitserve.models.tensors import count_parameters, expected_tensors
from splitserve.planner.plan import make_plan, why_illegal
from splitserve.text.jsonfile import read_json_object
from tests.support.checkpoints import (
    TOLERANCE,
    make_checkpoint,
    reference_logprobs,
    reference_model,
)
from tests.support.cluster import random_prompt
from tests.support.families import FAMILIES, published
from tests.support.models import BLOCK_SIZE, load, logprobs_in_chunks
from tests.support.shared_data import shared_file

CHUNKS = [3, 124, 1, 1, 2, 131]
TOKENS = random_prompt(sum(CHUNKS), "families")
REAL_MODELS = [
    "DeepSeek-R1",
    "DeepSeek-V2-Lite",
    pytest.param("DeepSeek-V3.2", marks=pytest.mark.full),
    pytest.param("DeepSeek-V4-Flash", marks=pytest.mark.full),
    pytest.param("DeepSeek-V4-Pro", marks=pytest.mark.full),
    pytest.param("Kimi-K2-Instruct", marks=pytest.mark.full),
    pytest.param("more/GLM-5-FP8", marks=pytest.mark.full),
    "more/Qwen3-8B",
]


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tmp_path_factory):
    """The folder to serve, and transformers' logprobs for TOKENS."""
    folder, judge = published(request.param, tmp_path_factory.mktemp("family"))
    return folder, reference_logprobs(judge, TOKENS)


@pytest.mark.parametrize("backend", ["native", pytest.param("reference", marks=pytest.mark.full)])
def test_it_matches_transformers_and_takes_the_planned_memory(family, backend):
    folder, expected = family
    runner = load(folder, backend)
    served = logprobs_in_chunks(runner, TOKENS, CHUNKS)
    assert (served - expected).abs().max() <= TOLERANCE

    selected = select_backend(backend, Resources(GIB, threads=1, host_cores=1))
    plan = make_plan(runner.model.config, Layout(), EngineConfig("float32"), selected)
    assert plan.ranks[0].weight_bytes == runner.model.weight_bytes


def test_replayed_decode_steps_match_transformers(family):
    folder, expected = family
    prompt_length = 250
    blocks = list(range(20))
    sample = SampleRequest(SamplingParams(1, logprobs=1), 0, 0, [])
    eager = load(folder)
    graphs = DecodeGraphs(eager.model, eager.cache, [1, 2, 3], len(blocks) * BLOCK_SIZE)
    runner = ModelRunner(eager.model, eager.cache, graphs)
    runner.run([Chunk(TOKENS[:prompt_length], 0, blocks, None)])

    # From here on, a step that is not replayed fails.
    runner.model.forward = None
    start = prompt_length
    sampled = []
    for drafts in (0, 2, 0, 1, 2, 0, 0):
        tokens = TOKENS[start : start + 1 + drafts]
        sampled += runner.run([Chunk(tokens, start, blocks, sample, (sample,) * drafts, drafts)])
        start += len(tokens)
    best_logprobs = expected[prompt_length:].amax(1).tolist()
    assert [token.logprob for token in sampled] == pytest.approx(best_logprobs, abs=TOLERANCE)


def test_a_replayed_chunk_of_ten_prompt_tokens_matches_transformers(family):
    folder, expected = family
    blocks = list(range(20))
    sample = SampleRequest(SamplingParams(1, logprobs=1), 0, 0, [])
    eager = load(folder)
    graphs = DecodeGraphs(eager.model, eager.cache, [12], len(blocks) * BLOCK_SIZE)
    runner = ModelRunner(eager.model, eager.cache, graphs)
    # The chunk crosses the end of a block, and of a group that V4 compresses.
    start = 247
    runner.run([Chunk(TOKENS[:start], 0, blocks, None)])

    runner.model.forward = None
    sampled = runner.run([Chunk(TOKENS[start : start + 10], start, blocks, sample, (sample,) * 9)])
    best_logprobs = expected[start : start + 10].amax(1).tolist()
    assert [token.logprob for token in sampled] == pytest.approx(best_logprobs, abs=TOLERANCE)


def test_replayed_steps_of_all_sizes_share_the_planned_memory(family):
    def recorded_bytes(sizes):
        runner = load(family[0])
        DecodeGraphs(runner.model, runner.cache, sizes, BLOCK_SIZE)
        return sum(map(len, runner.model.kernels.runtime.tape_buffers))

    config = read_config(family[0] / "config.json")
    footprint = make_plan(config, Layout(), EngineConfig("float32"), NativeBackend(GIB)).footprint
    sizes = footprint.graph_sizes
    assert len(sizes) > 1
    planned_bytes = footprint.graphs(RankCoords(Layout(), 0))
    assert 0 < recorded_bytes(sizes) <= recorded_bytes(sizes[-1:]) <= planned_bytes


@pytest.mark.parametrize("kind", ["v3", "v4", "granite"])
def test_transformers_own_names_and_fused_experts_are_the_same_weights(tmp_path, kind):
    usual = make_checkpoint(tmp_path / "usual", kind, stored=torch.float32)
    fused = tmp_path / "fused"
    reference_model(usual).save_pretrained(fused, save_original_format=False)
    assert b"experts.gate_up_proj" in (fused / "model.safetensors").read_bytes()
    assert open_checkpoint(fused).fingerprint == open_checkpoint(usual).fingerprint


def test_what_a_family_cannot_do_is_refused_by_name(tmp_path):
    config = read_config(make_checkpoint(tmp_path, "qwen2") / "config.json")
    assert "2 key-value heads" in why_illegal(config, Layout(tp=3))
    drafting = EngineConfig(speculative_tokens=1, speculative_method="mtp")
    with pytest.raises(UserError, match="no MTP layer"):
        make_plan(config, Layout(), drafting, NativeBackend(GIB))


def parameters_in_transformers(config_path):
    fields = read_json_object(config_path)
    model_type = fields.pop("model_type").replace("kimi_k2", "deepseek_v3")
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **fields))
    tensors = model.state_dict().values()
    return sum(tensor.numel() for tensor in tensors if tensor.is_floating_point())


@pytest.mark.parametrize("name", REAL_MODELS)
def test_a_real_config_has_transformers_parameter_count_and_can_be_planned(name):
    path = shared_file(f"configs/{name}.json")
    config = read_config(path)
    assert count_parameters(config) == parameters_in_transformers(path)
    layout = Layout.parse("tp=8,pp=2")
    plan = make_plan(config, layout, EngineConfig(speculative_tokens=1), TritonBackend(140 * GIB))
    assert not plan.problem


def test_the_mtp_layers_tensors_have_the_names_that_r1_publishes():
    config = read_config(shared_file("configs/DeepSeek-R1.json"))
    listing = shared_file("configs/DeepSeek-R1.tensors.txt").read_text()
    tensors = expected_tensors(config.with_speculation(EngineConfig(speculative_tokens=1)))
    names = [name for name in tensors if "layers.61" in name and ".experts." not in name]
    assert names
    assert [name for name in names if f"{name} " not in listing] == []


@pytest.mark.parametrize(("tp", "share"), [(1, 1), (2, 2), (4, 2)])
def test_ranks_divide_a_grouped_query_cache_as_far_as_it_has_heads(tmp_path, tp, share):
    config = read_config(make_checkpoint(tmp_path, "qwen2") / "config.json")
    plan = make_plan(config, Layout(tp=tp), EngineConfig(), NativeBackend(GIB))
    assert {rank.block_bytes * share for rank in plan.ranks} == {plan.cache.full.block_bytes}


def test_a_grouped_query_cache_in_fp8_is_small_and_close_on_every_backend(tmp_path):
    folder = make_checkpoint(tmp_path, "qwen3")
    tokens = random_prompt(104, "fp8")
    exact = reference_logprobs(folder, tokens)
    for backend in ("reference", "native"):
        runner = load(folder, backend, cache_dtype="fp8")
        errors = (logprobs_in_chunks(runner, tokens, [70, 1, 3, 30]) - exact).abs()
        assert TOLERANCE < errors.mean() < exact.std(1).mean() / 10
    config = read_config(shared_file("configs/more/Qwen3-8B.json"))
    # A key and a value each take a byte for every number, and one scale.
    assert config.cache_spec("fp8", 16).token_bytes == 36 * 8 * 2 * (128 + 4)
