"""Each family in its published form, in this process: the backends, replayed steps and the plan."""

from pathlib import Path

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
from splitserve.layout import Layout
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
from tests.support.models import load, logprobs_in_chunks

CONFIGS = sorted((Path(__file__).parents[3] / "shared/data/configs").glob("*.json"))
TOKENS = random_prompt(262, "families")


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tmp_path_factory):
    return published(request.param, tmp_path_factory.mktemp("family"))


@pytest.mark.parametrize("backend", ["native", "reference"])
def test_it_matches_transformers_and_takes_the_planned_memory(family, backend):
    (model, judge), device = (
        family,
        select_backend(backend, Resources(GIB, threads=1, host_cores=1)),
    )
    runner = load(model, backend)
    served = logprobs_in_chunks(runner, TOKENS, [3, 124, 1, 1, 2, 131])
    assert (served - reference_logprobs(judge, TOKENS)).abs().max() <= TOLERANCE
    plan = make_plan(runner.model.config, Layout(), EngineConfig("float32"), device)
    assert plan.ranks[0].weight_bytes == runner.model.weight_bytes


def test_replayed_steps_match_too(family):
    runner, blocks, draw = (
        load(family[0]),
        list(range(20)),
        SampleRequest(SamplingParams(1, logprobs=1), 0, 0, []),
    )
    graphs = DecodeGraphs(runner.model, runner.cache, [1, 2, 3], 320)
    runner = ModelRunner(runner.model, runner.cache, graphs)
    runner.run([Chunk(TOKENS[:250], 0, blocks, None)])
    runner.model.forward, start, made = None, 250, []
    for count in (1, 3, 1, 2, 3, 1, 1):
        tokens = TOKENS[start : start + count]
        made += runner.run([Chunk(tokens, start, blocks, draw, (draw,) * (count - 1), count - 1)])
        start += count
    expected = reference_logprobs(family[1], TOKENS)[250:].amax(1).tolist()
    assert [token.logprob for token in made] == pytest.approx(expected, abs=TOLERANCE)


@pytest.mark.parametrize("kind", ["v3", "v4", "granite"])
def test_transformers_own_names_and_fused_experts_are_the_same_weights(tmp_path, kind):
    folder = make_checkpoint(tmp_path / "usual", kind, stored=torch.float32)
    reference_model(folder).save_pretrained(tmp_path / "own", save_original_format=False)
    assert b"experts.gate_up_proj" in (tmp_path / "own/model.safetensors").read_bytes()
    assert open_checkpoint(tmp_path / "own").fingerprint() == open_checkpoint(folder).fingerprint()


def test_what_a_family_cannot_do_is_refused_by_name(tmp_path):
    config = read_config(make_checkpoint(tmp_path, "qwen2") / "config.json")
    assert "2 key-value heads" in why_illegal(config, Layout(tp=3))
    for options, cause in [
        (EngineConfig(kv_cache_dtype="fp8"), "fp8 is not supported for qwen2"),
        (EngineConfig(speculative_tokens=1, speculative_method="mtp"), "no MTP layer"),
    ]:
        with pytest.raises(UserError, match=cause):
            make_plan(config, Layout(), options, NativeBackend(GIB))


@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.stem)
def test_the_real_configs_are_planned_with_transformers_parameter_counts(path):
    raw, config = read_json_object(path), read_config(path)
    kind = raw.pop("model_type").replace("kimi_k2", "deepseek_v3")
    with torch.device("meta"):
        theirs = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **raw))
    floats = [tensor for tensor in theirs.state_dict().values() if tensor.is_floating_point()]
    assert count_parameters(config) == sum(tensor.numel() for tensor in floats)
    options = EngineConfig(speculative_tokens=1)
    assert not make_plan(
        config, Layout.parse("tp=8,pp=2"), options, TritonBackend(140 * GIB)
    ).problem
    if (listing := path.with_suffix(".tensors.txt")).exists():
        text, ours = listing.read_text(), expected_tensors(config.with_speculation(options))
        assert all(f"{n} " in text for n in ours if "layers.61" in n and ".experts." not in n)
