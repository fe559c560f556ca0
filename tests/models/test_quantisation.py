"""`--quantization`, and the checkpoints that are published in INT4."""

import json
import re
import shutil

import pytest
import torch

from splitserve.checkpoint.folder import open_checkpoint
from splitserve.config import EngineConfig
from splitserve.errors import UserError
from splitserve.kernels.cpu.backend import NativeBackend
from splitserve.kernels.formats.integer import INT4_FORMAT, INT_GROUP
from splitserve.kernels.gpu.backend import TritonBackend
from splitserve.kernels.reference.kernels import PlainWeight
from splitserve.kernels.select import Resources, select_backend
from splitserve.kernels.sizes import GIB
from splitserve.layout import Layout
from splitserve.models.registry import read_config
from splitserve.models.tensors import count_parameters
from splitserve.planner.plan import make_plan, why_illegal
from tests.support.checkpoints import TOLERANCE, edit_config, make_checkpoint, reference_logprobs
from tests.support.cluster import random_prompt
from tests.support.kernels import first_by_default
from tests.support.models import load, logprobs_in_chunks
from tests.support.quantised import int4_settings, rounded_copy
from tests.support.shared_data import shared_file

CHUNKS = [70, 1, 3, 30]
TOKENS = random_prompt(sum(CHUNKS), "quantised")
USUAL_APPLY = PlainWeight.apply


def apply_with_8_bit_inputs_for_4_bit_weights(weight, x, group=0):
    if getattr(weight.matrices[group], "format", None) is INT4_FORMAT:
        width = x.shape[1]
        groups = torch.nn.functional.pad(x, (0, -width % INT_GROUP)).unflatten(1, (-1, INT_GROUP))
        steps = groups.abs().amax(2, keepdim=True).clamp(min=1e-30) / 127
        x = ((groups / steps).round() * steps).flatten(1)[:, :width]
    return USUAL_APPLY(weight, x, group)


@first_by_default(
    ("kind", "quantisation"),
    [("v3", "int4"), ("v3", "int8"), ("qwen2", "int4"), ("qwen3-moe", "int4"), ("granite", "int8")],
)
def test_it_matches_transformers_on_the_rounded_weights(tmp_path, monkeypatch, kind, quantisation):
    folder = make_checkpoint(tmp_path / "model", kind)
    expected = reference_logprobs(rounded_copy(folder, quantisation), TOKENS)
    loss = (expected - reference_logprobs(folder, TOKENS)).abs()
    assert loss.max() > 10 * TOLERANCE

    def logprobs(backend, dtype):
        runner = load(folder, backend, dtype, cache_dtype="float32", quantisation=quantisation)
        return logprobs_in_chunks(runner, TOKENS, CHUNKS)

    for backend in ("reference", "native"):
        assert (logprobs(backend, "float32") - expected).abs().max() <= TOLERANCE
    # Now the products round their inputs, to steps that are 256 times finer than int8's. For
    # 4-bit weights the steps are coarser, which may cost about what it costs the reference.
    monkeypatch.setattr(PlainWeight, "apply", apply_with_8_bit_inputs_for_4_bit_weights)
    cost = (logprobs("reference", "float32") - expected).abs().mean()
    assert (logprobs("native", "bfloat16") - expected).abs().mean() < loss.mean() / 100 + 1.5 * cost


@first_by_default("kind", ["qwen2", "v3", "v4", "glm-5"])
def test_the_weights_take_the_planned_memory(tmp_path, kind):
    folder = make_checkpoint(tmp_path, kind)
    for backend in ("native", "reference"):
        model = load(folder, backend, quantisation="int4").model
        selected = select_backend(backend, Resources(GIB, threads=1, host_cores=1))
        plan = make_plan(model.config, Layout(), EngineConfig("float32", "int4"), selected)
        assert plan.ranks[0].weight_bytes == model.weight_bytes


@pytest.mark.parametrize(("quantisation", "bits"), [("int8", 8.5), ("int4", 4.5)])
def test_a_real_model_takes_little_more_than_its_formats_bits(quantisation, bits):
    config = read_config(shared_file("configs/DeepSeek-V2-Lite.json"))
    engine_config = EngineConfig(quantization=quantisation)
    plan = make_plan(config, Layout(), engine_config, NativeBackend(64 * GIB))
    assert bits < 8 * plan.ranks[0].weight_bytes / count_parameters(config) < 1.03 * bits


@pytest.mark.parametrize(("name", "stored"), [("DeepSeek-R1", "FP8"), ("more/Kimi-K2.5", "INT4")])
def test_a_quantised_checkpoint_is_not_quantised_again(name, stored):
    config = read_config(shared_file(f"configs/{name}.json"))
    with pytest.raises(UserError, match=f"int8 needs unquantised.*in {stored}. Leave the flag out"):
        make_plan(config, Layout(), EngineConfig(quantization="int8"), NativeBackend(GIB))


def test_kimi_k2_5_is_planned_in_four_bits_on_eight_cards():
    config = read_config(shared_file("configs/more/Kimi-K2.5.json"))
    k2 = read_config(shared_file("configs/Kimi-K2-Instruct.json"))
    assert count_parameters(config) == count_parameters(k2)
    plan = make_plan(config, Layout(tp=8), EngineConfig(), TritonBackend(140 * GIB))
    assert not plan.problem
    total_bits = 8 * sum(rank.weight_bytes for rank in plan.ranks)
    assert 4.5 < total_bits / count_parameters(config) < 4.8
    assert "INT4 expert inside its blocks" in why_illegal(config, Layout(dp=128, ep=1))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (int4_settings(group_size=128), "group_size 128"),
        (int4_settings(num_bits=8), "num_bits 8"),
        (int4_settings(symmetric=False), "symmetric False"),
        (int4_settings() | {"ignore": ["lm_head"]}, "more than its experts"),
        (int4_settings() | {"format": "nvfp4-pack-quantized"}, "nvfp4"),
        ({"quant_method": "awq"}, "awq"),
        ({"quant_method": "gptq"}, "gptq"),
    ],
)
def test_another_quantisation_is_refused_by_name_from_its_config(
    checkpoints, tmp_path, settings, cause
):
    shutil.copy(checkpoints["v3"] / "config.json", tmp_path)
    edit_config(tmp_path, quantization_config=settings)
    with pytest.raises(UserError, match=f"{cause}.*not supported.*--quantization"):
        open_checkpoint(tmp_path)


@pytest.mark.full
def test_the_text_model_of_what_transformers_saves_as_kimi_k2_5_gives_its_logprobs(
    checkpoints, tmp_path
):
    from transformers import Kimi_K25Config, Kimi_K25ForConditionalGeneration

    text = json.loads((checkpoints["v3"] / "config.json").read_text())
    vision = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32}
    config = Kimi_K25Config(
        text_config=text,
        vision_config=vision | {"num_attention_heads": 2},
        projection_hidden_size=32,
        tie_word_embeddings=False,
    )
    torch.manual_seed(0)
    model = Kimi_K25ForConditionalGeneration(config).float().eval()
    with torch.inference_mode():
        expected = model(torch.tensor([TOKENS])).logits[0].log_softmax(-1)
    for as_published in (True, False):
        folder = tmp_path / str(as_published)
        model.save_pretrained(folder, save_original_format=as_published)
        assert (
            logprobs_in_chunks(load(folder), TOKENS, CHUNKS) - expected
        ).abs().max() <= TOLERANCE
        (remark,) = open_checkpoint(folder).remarks
        assert re.search("Ignoring tensors.*(vision|projector)", remark)
