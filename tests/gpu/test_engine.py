"""The engine on a generated checkpoint, with and without graphs, against plain torch on the CPU."""

import random
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

from splitserve.bench.random_model import BENCH_CONFIG
from splitserve.checkpoint.folder import open_checkpoint
from splitserve.checkpoint.weights import CheckpointReader
from splitserve.config import EngineConfig
from splitserve.engine.sampling_params import SampleRequest, SamplingParams
from splitserve.engine.step import Chunk
from splitserve.executor.runner import ModelRunner
from splitserve.kernels.formats.fp8 import FP8_BLOCK
from splitserve.kernels.gpu.local import IS_INTERPRETED, local_kernels
from splitserve.kernels.reference.kernels import ReferenceKernels
from splitserve.kernels.sizes import ceil_div
from splitserve.kvcache.storage import KvCache
from splitserve.models.build import whole_model
from splitserve.models.tensors import expected_tensors, may_be_quantised
from tests.support.devices import BLOCK_SIZE, device_runner, generate

CONFIG = replace(
    BENCH_CONFIG,
    vocab_size=512,
    hidden_size=128,
    intermediate_size=128,
    num_hidden_layers=2,
    num_attention_heads=2,
    q_lora_rank=64,
    kv_lora_rank=64,
    qk_nope_head_dim=16,
    v_head_dim=16,
    qk_rope_head_dim=16,
    moe_intermediate_size=32,
    n_routed_experts=4,
    n_group=1,
    topk_group=1,
    # Every token takes all the experts, so that rounding cannot change the choice.
    num_experts_per_tok=4,
)
PROMPTS = [random.Random(length).choices(range(512), k=length) for length in (1, 15, 40)]


def write_checkpoint(folder, is_fp8, config=CONFIG):
    tensors = {}
    for name, shape in expected_tensors(config).items():
        is_matrix = len(shape) == 2
        tensors[name] = torch.randn(shape) / shape[-1] ** 0.5 if is_matrix else torch.ones(shape)
        if is_fp8 and may_be_quantised(name):
            blocks = [ceil_div(size, FP8_BLOCK) for size in shape]
            tensors[name] = (tensors[name] * 256).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = torch.full(blocks, 1 / 256)
    save_file(tensors, folder / "model.safetensors")
    return open_checkpoint(folder, config)


def reference_logprob(model, tokens):
    """The logprob of the last token, after the others."""
    blocks = [0, 1, 2, 3]
    spec = CONFIG.cache_spec("float32", BLOCK_SIZE)
    layers = range(CONFIG.num_hidden_layers)
    cache = KvCache(spec, layers, len(blocks), model.kernels.runtime.allocate)
    sample = SampleRequest(SamplingParams(max_tokens=1), 0, 0, [])
    batch = ModelRunner(model, cache).make_batch([Chunk(tokens[:-1], 0, blocks, sample)])
    return float(model.forward(batch, cache)[0].log_softmax(0)[tokens[-1]])


# Narrow types are held to the size of their rounding over two layers. A wrong entry costs about 1.
FORMS = [("float32", False, "auto", 2e-3)]
if not IS_INTERPRETED:
    FORMS += [("bfloat16", False, "auto", 0.1), ("bfloat16", True, "fp8", 0.4)]


@pytest.mark.full
@pytest.mark.parametrize(("dtype", "is_fp8", "cache_dtype", "tolerance"), FORMS)
@pytest.mark.parametrize("eager", [False, True], ids=["graphs", "eager"])
def test_answers_match_the_reference_and_nothing_compiles_late(
    tmp_path, dtype, is_fp8, cache_dtype, tolerance, eager
):
    checkpoint = write_checkpoint(tmp_path, is_fp8)
    engine_config = EngineConfig(
        dtype=dtype,
        kv_cache_dtype=cache_dtype,
        max_num_seqs=5,
        max_num_batched_tokens=32,
        enforce_eager=eager,
    )
    runner = device_runner(checkpoint, local_kernels(getattr(torch, dtype)), engine_config)
    params = [SamplingParams(length, logprobs=1) for length in (5, 3, 4)]
    answers = generate(runner, engine_config, PROMPTS, params).answers
    assert runner.model.kernels.runtime.late_compiles == 0

    reference = ReferenceKernels(torch.float32)
    model = whole_model(checkpoint.config, reference, CheckpointReader(checkpoint), 64)
    for prompt, answer in zip(PROMPTS, answers, strict=True):
        tokens = list(prompt)
        for token in answer:
            tokens.append(token.id)
            assert abs(token.logprob - reference_logprob(model, tokens)) <= tolerance
