"""Whole models on the Triton backend: interpreted against transformers, and with no data at all."""

import random
from dataclasses import replace

import pytest
import torch
from torch.overrides import TorchFunctionMode

from splitserve.bench.random_model import BENCH_CONFIG
from splitserve.checkpoint.folder import open_checkpoint
from splitserve.config import EngineConfig
from splitserve.distributed.all_to_all_exchange import AllToAllExchange
from splitserve.distributed.step_shape import StepShape
from splitserve.engine.sampling_params import SampleRequest, SamplingParams
from splitserve.engine.step import Chunk
from splitserve.executor.batches import BatchLayout
from splitserve.executor.graphs import DecodeGraphs
from splitserve.executor.rehearsal import AbsentCollectives, ModelRehearsal, empty_model
from splitserve.executor.runner import ModelRunner
from splitserve.kernels.formats.fp8_matrix import quantised
from splitserve.kernels.gpu.backend import TritonBackend
from splitserve.kernels.gpu.loading import list_variants, listing_kernels
from splitserve.kernels.gpu.local import local_kernels, local_target
from splitserve.kernels.gpu.targets import TARGETS
from splitserve.kernels.sizes import GIB
from splitserve.kvcache.blocks import blocks_for
from splitserve.kvcache.spec import FULL
from splitserve.kvcache.storage import KvCache
from splitserve.layout import Layout, RankCoords
from splitserve.models.shard import ModelShard
from splitserve.planner.plan import make_plan
from tests.support.checkpoints import (
    TOLERANCE,
    make_checkpoint,
    reference_logprobs,
    reference_model,
)
from tests.support.cluster import random_prompt
from tests.support.devices import BLOCK_SIZE, device_runner, generate
from tests.support.models import load
from tests.support.quantised import rounded_copy

ENGINE_CONFIG = EngineConfig(dtype="float32", max_num_seqs=4, max_num_batched_tokens=48)
GPU_CONFIG = replace(BENCH_CONFIG, weight_format="fp8", expert_format="fp8", num_hidden_layers=2)
FEW_EXPERTS = {"n_routed_experts": 8, "num_experts_per_tok": 4, "n_group": 1, "topk_group": 1}
# A chunk with this request gets logits for its last token.
SAMPLE = SampleRequest(SamplingParams(max_tokens=1), 0, 0, [])


@pytest.mark.parametrize(
    ("kind", "quantisation"),
    [
        pytest.param("v3", None, marks=pytest.mark.full),
        pytest.param("v3", "int4", marks=pytest.mark.slow),
        pytest.param("v3.2", None, marks=pytest.mark.slow),
        pytest.param("v4", None, marks=pytest.mark.full),
        pytest.param("glm-5", None, marks=pytest.mark.slow),
        pytest.param("qwen2", None, marks=pytest.mark.full),
        pytest.param("qwen3", "int8", marks=pytest.mark.slow),
    ],
)
def test_a_model_generates_through_replayed_graphs_and_matches_transformers(
    tmp_path, kind, quantisation
):
    changes = {"num_hidden_layers": 2}
    if kind == "v4":
        changes |= {"compress_ratios": [128, 4], "num_hash_layers": 1, "compress_rate_hca": 20}
    if kind == "glm-5":
        changes["indexer_types"] = ["full", "shared"]
    folder = make_checkpoint(tmp_path / "model", kind, **changes)
    judge = rounded_copy(folder, quantisation) if quantisation else folder
    kernels = local_kernels(torch.float32)
    engine_config = replace(ENGINE_CONFIG, quantization=quantisation)
    runner = device_runner(open_checkpoint(folder), kernels, engine_config)
    prompts = [random_prompt(length, "triton") for length in (15, 2, 53)]
    lengths = [6, 4, 3]
    params = [SamplingParams(length, logprobs=1) for length in lengths]
    answers = generate(runner, ENGINE_CONFIG, prompts, params).answers

    for prompt, answer in zip(prompts, answers, strict=True):
        rows = reference_logprobs(judge, prompt + [token.id for token in answer])
        for row, token in zip(rows[len(prompt) - 1 :], answer, strict=False):
            assert abs(row[token.id] - token.logprob) <= TOLERANCE
            assert row.max() - row[token.id] <= TOLERANCE
    assert kernels.launch.late_compiles == 0
    if runner.model.config.expert_layers:
        # Each token but an answer's last chooses two experts, and padding rows choose none.
        computed = sum(map(len, prompts)) + sum(lengths) - len(prompts)
        assert runner.model.expert_counts()[1].sum() == 2 * computed


class Fp8Inputs(TorchFunctionMode):
    """Makes transformers round the inputs of its FP8 products, but for the absorbed `kv_b_proj`."""

    def __init__(self, model):
        super().__init__()
        self.storages = {
            weight.untyped_storage().data_ptr()
            for name, weight in model.named_parameters()
            if "_proj" in name and "kv_b" not in name
        }

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        if function is torch.nn.functional.linear:
            x, weight, *rest = arguments
            if weight.untyped_storage().data_ptr() in self.storages:
                arguments = quantised(x.flatten(0, -2)).view(x.shape), weight, *rest
        return function(*arguments, **keywords or {})


@pytest.mark.full
def test_fp8_weights_and_activations_match_transformers_quantising_the_same_way(fp8_checkpoints):
    """A sum that rounds the other way moves an FP8 input by 6%, and its sequence's logprobs by
    about 0.1. That is rare, so the tolerance is 2e-3 for the median of independent sequences."""
    folder, dequantised = fp8_checkpoints
    prompts = [random_prompt(2, seed) for seed in range(7)]
    engine_config = replace(ENGINE_CONFIG, enforce_eager=True)
    kernels = local_kernels(torch.float32, replace(local_target(), most_widened_rows=0))
    runner = device_runner(open_checkpoint(folder), kernels, engine_config)
    chunks = [Chunk(prompt, 0, [block], SAMPLE) for block, prompt in enumerate(prompts)]
    actual = runner.model.forward(runner.make_batch(chunks), runner.cache).log_softmax(1)

    def largest_gap_of_each_prompt():
        expected = [reference_logprobs(dequantised, prompt)[-1] for prompt in prompts]
        return (actual - torch.stack(expected)).abs().amax(1)

    judge = reference_model(dequantised)
    judge.set_experts_implementation("eager")
    assert largest_gap_of_each_prompt().min() > 0.1
    with Fp8Inputs(judge):
        assert largest_gap_of_each_prompt().median() <= TOLERANCE


def written_words(runner):
    """The cache starts with every bit set. Its last block, which is the spare, is left out."""
    return runner.cache.pools[FULL][:-1].view(torch.int32) != -1


@pytest.mark.parametrize("backend", ["native", "reference"])
def test_padded_steps_equal_plain_ones_and_write_only_the_spare_block(checkpoints, backend):
    plain = load(checkpoints["v3"], backend, blocks=30)
    padded = load(checkpoints["v3"], backend, blocks=30)
    padded.model.kernels.runtime.capture = lambda work: work
    graphs = DecodeGraphs(padded.model, padded.cache, sizes=[1, 2, 4, 8], context=64)
    prompts = [random_prompt(5 + 6 * index, index) for index in range(7)]
    tables = [list(range(4 * index, 4 * index + 4)) for index in range(7)]
    prefill = [Chunk(prompt, 0, table) for prompt, table in zip(prompts, tables, strict=True)]
    plain.run(prefill)
    padded.run(prefill)

    # A smaller step follows a larger one, whose rows are still in the static buffers.
    for count in (7, 3, 5, 1):
        chunks = [
            Chunk([9], len(prompt), table, SAMPLE)
            for prompt, table in zip(prompts[-count:], tables[-count:], strict=True)
        ]
        expected = plain.model.forward(plain.make_batch(chunks), plain.cache)
        shape = StepShape(count, has_prompts=False, wants_logits=True)
        graphs.load(chunks, shape)
        logits = graphs.replay(BatchLayout(chunks), shape)
        torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)
        for prompt in prompts[-count:]:
            prompt.append(9)
    assert torch.equal(written_words(plain), written_words(padded))


def model_without_data(config, engine_config, target):
    """Tensors with no data cannot be read, so whatever runs on them never waits for a device."""
    kernels = listing_kernels(target, torch.bfloat16)
    return empty_model(config, ModelShard.whole(config), engine_config, kernels)


def random_step(generator):
    """Up to 256 decoding sequences and up to two prompts, at contexts of any size."""
    decoding = int(2 ** generator.uniform(-1, 8))
    prompts = generator.randint(0 if decoding else 1, 2)
    lengths = [1] * decoding + [int(2 ** generator.uniform(1, 8.5)) for _ in range(prompts)]
    chunks = []
    for length in lengths:
        start = int(2 ** generator.uniform(0, 12.5)) - 1
        blocks = [0] * blocks_for(start + length + 1, BLOCK_SIZE)
        chunks.append(Chunk([0] * length, start, blocks, SAMPLE))
    return chunks


@pytest.mark.parametrize(
    ("target_name", "changes", "cache_dtype"),
    [
        ("sm_90", {}, "fp8"),
        # With so few experts, their smallest FP8 tile serves only 17 to 21 tokens.
        ("sm_90", FEW_EXPERTS, "auto"),
        ("sm_80", {"q_lora_rank": None, "weight_format": None, "expert_format": None}, "auto"),
    ],
)
def test_new_lengths_and_batch_sizes_compile_nothing_while_serving(
    target_name, changes, cache_dtype, caplog
):
    config = replace(GPU_CONFIG, **changes)
    engine_config = EngineConfig(kv_cache_dtype=cache_dtype)
    target = TARGETS[target_name]
    model = model_without_data(config, engine_config, target)
    runtime = model.kernels.runtime
    rehearsal = ModelRehearsal(config, RankCoords(), engine_config)
    model.kernels.launch.add(list_variants(target, rehearsal))
    runtime.finish_loading()
    spec = config.cache_spec(engine_config.cache_dtype(config.dtype), BLOCK_SIZE)
    runner = ModelRunner(model, KvCache(spec, range(config.num_hidden_layers), 9, runtime.allocate))

    generator = random.Random(0)
    for _ in range(30):
        model.forward(runner.make_batch(random_step(generator)), runner.cache)
    for streams in range(14, 24):
        model.forward(runner.make_batch([Chunk([0], 0, [0], SAMPLE)] * streams), runner.cache)
    assert runtime.late_compiles == 0
    assert not caplog.text

    # A width that the model does not have shows that a late compile would be noticed.
    model.kernels.rms_norm(model.new_hidden(1)[:, :48], model.norm[:48], 1e-6)
    assert runtime.late_compiles == 1
    assert "compiled late" in caplog.text


@pytest.mark.parametrize(
    "layout", ["dp=4,tp=2,ep=4", pytest.param("dp=64", marks=pytest.mark.full)]
)
def test_the_expert_exchange_compiles_nothing_while_serving(layout):
    """The ranks may send this one any number of rows, and graphs may forward them in a pool."""
    engine_config = EngineConfig(max_num_batched_tokens=256)
    coords = RankCoords(Layout.parse(layout), rank=1)
    rehearsal = ModelRehearsal(GPU_CONFIG, coords, engine_config)
    kernels = listing_kernels(TARGETS["sm_90"], torch.bfloat16)
    kernels.launch.add(list_variants(kernels.target, rehearsal))
    kernels.runtime.finish_loading()

    plan = make_plan(GPU_CONFIG, coords.layout, engine_config, TritonBackend(80 * GIB))
    collectives = AbsentCollectives(coords)
    size = plan.footprint.exchange
    exchange = AllToAllExchange(collectives, kernels.token_rows, size)
    shard = plan.shard(coords, {})
    model = empty_model(GPU_CONFIG, shard, engine_config, kernels, exchange)
    runner = ModelRunner(model, KvCache(plan.cache, shard.layers, 9, kernels.runtime.allocate))
    for streams in (1, 16, 48, 256):
        batch = runner.make_batch([Chunk([0], 0, [0], SAMPLE)] * streams)
        model.forward(replace(batch, is_replayed=True), runner.cache)
    for rows in (0, 1, 30, 200, size.pass_rows):
        collectives.counted_rows = rows
        model.forward(runner.make_batch([Chunk([0] * 5, 0, [0], SAMPLE)]), runner.cache)
    assert kernels.runtime.late_compiles == 0


def test_the_plan_has_the_gpus_weights_and_graphs():
    engine_config = EngineConfig(max_num_seqs=100)
    backend = TritonBackend(80 * GIB)
    plan = make_plan(GPU_CONFIG, Layout(), engine_config, backend)
    model = model_without_data(GPU_CONFIG, engine_config, TARGETS["sm_90"])
    assert plan.ranks[0].weight_bytes == model.weight_bytes
    sizes = [1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 100, 128, 132]
    assert plan.footprint.graph_sizes == sizes

    eager = make_plan(GPU_CONFIG, Layout(), replace(engine_config, enforce_eager=True), backend)
    graph_bytes = plan.ranks[0].workspace_bytes - eager.ranks[0].workspace_bytes
    logit_bytes = 100 * 4 * GPU_CONFIG.vocab_size
    assert graph_bytes > logit_bytes
    assert eager.blocks[FULL] > plan.blocks[FULL]
