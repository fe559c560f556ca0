"""Whole models on the Triton backend: interpreted against transformers, and with no data at all."""

import random
from dataclasses import replace

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from splitserve.bench.random_model import BENCH_CONFIG
from splitserve.checkpoint.folder import open_checkpoint
from splitserve.config import EngineConfig
from splitserve.distributed.step_shape import StepShape
from splitserve.engine.sampling_params import SampleRequest, SamplingParams
from splitserve.engine.step import Chunk
from splitserve.executor.batches import BatchLayout
from splitserve.executor.graphs import DecodeGraphs
from splitserve.executor.rehearsal import ModelRehearsal, empty_model
from splitserve.executor.runner import ModelRunner
from splitserve.kernels.formats.fp8_matrix import quantised
from splitserve.kernels.gpu.backend import TritonBackend
from splitserve.kernels.gpu.loading import list_variants, listing_kernels
from splitserve.kernels.gpu.local import local_kernels
from splitserve.kernels.gpu.targets import TARGETS
from splitserve.kernels.sizes import GIB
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
from tests.support.devices import device_runner, generate
from tests.support.models import load

OPTIONS = EngineConfig("float32", max_num_seqs=4, max_num_batched_tokens=48)
GPU_CONFIG = replace(BENCH_CONFIG, weight_format="fp8", expert_format="fp8", num_hidden_layers=2)


class Tape(TorchDispatchMode):
    """Stands in for a CUDA graph: it repeats operations on the same memory, and runs no Python."""

    def __init__(self, launcher):
        super().__init__()
        self.launcher, self.entries, self.is_in_kernel = launcher, [], False

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        result = operation(*arguments, **keywords or {})
        if not self.is_in_kernel:
            assert all(torch.is_tensor(leaf) for leaf in tree_leaves(result)), "the host read data"
            first, source = tree_leaves(result)[0], arguments[0]
            is_view = operation.is_view and first.untyped_storage() is source.untyped_storage()
            if not is_view and "empty" not in operation.name():
                self.entries.append((lambda: operation(*arguments, **keywords or {}), result))
        return result

    def capture(self, work):
        def taped(run):
            def launch(*arguments):
                self.is_in_kernel = True
                run(*arguments)
                self.is_in_kernel = False
                self.entries.append((lambda: run(*arguments), ()))

            return launch

        variants, self.entries = self.launcher.variants, (entries := [])
        self.launcher.variants = {variant: taped(run) for variant, run in variants.items()}
        with self:
            work()
        self.launcher.variants = variants

        def replay():
            for again, results in entries:
                for old, new in zip(tree_leaves(results), tree_leaves(again()), strict=False):
                    old.copy_(new)

        return replay


@pytest.mark.parametrize(
    "kind", ["v3", pytest.param("v3.2", marks=pytest.mark.slow), "v4", "qwen2"]
)
def test_a_model_generates_through_replayed_graphs_and_matches_transformers(tmp_path, kind):
    few = {"compress_ratios": [128, 4], "num_hash_layers": 1, "compress_rate_hca": 20}
    folder = make_checkpoint(tmp_path, kind, num_hidden_layers=2, **few if kind == "v4" else {})
    kernels = local_kernels(torch.float32)
    kernels.runtime.capture = Tape(kernels.launch).capture
    runner = device_runner(open_checkpoint(folder), kernels, OPTIONS)
    prompts, lengths = [random_prompt(n, "triton") for n in (15, 2, 53)], [6, 4, 3]
    for prompt, answer in zip(prompts, generate(runner, OPTIONS, prompts, lengths), strict=True):
        rows = reference_logprobs(folder, prompt + [token.id for token in answer])
        for row, token in zip(rows[len(prompt) - 1 :], answer, strict=False):
            assert max(abs(row[token.id] - token.logprob), row.max() - row[token.id]) <= TOLERANCE
    computed = sum(map(len, prompts)) + sum(lengths) - 3
    assert kernels.launch.late_compiles == 0
    assert kind == "qwen2" or runner.model.expert_counts()[1].sum() == 2 * computed  # no padding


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


def test_fp8_weights_and_activations_match_transformers_quantising_the_same_way(fp8_checkpoints):
    """A sum that rounds the other way moves an FP8 input by 6%, and its sequence's logprobs by
    about 0.1. That is rare, so the tolerance is 2e-3 for the median of independent sequences."""
    (folder, expanded), prompts = fp8_checkpoints, [random_prompt(2, i) for i in range(7)]
    options = replace(OPTIONS, enforce_eager=True)
    runner = device_runner(open_checkpoint(folder), local_kernels(torch.float32), options)
    batch = runner.make_batch([Chunk(prompt, 0, [i], True) for i, prompt in enumerate(prompts)])
    ours, judge = (
        runner.model.forward(batch, runner.cache).log_softmax(1),
        reference_model(expanded),
    )

    def gaps():
        return (
            (ours - torch.stack([reference_logprobs(expanded, p)[-1] for p in prompts]))
            .abs()
            .amax(1)
        )

    judge.set_experts_implementation("eager")
    assert gaps().min() > 0.1
    with Fp8Inputs(judge):
        assert gaps().median() <= TOLERANCE


@pytest.mark.parametrize("backend", ["native", "reference"])
def test_padded_steps_equal_plain_ones_and_write_only_the_spare_block(checkpoints, backend):
    plain, padded = (load(checkpoints["v3"], backend, blocks=30) for _ in "ab")
    padded.model.kernels.runtime.capture = lambda work: work
    graphs = DecodeGraphs(padded.model, padded.cache, [1, 2, 4, 8], 64)
    prompts = [random_prompt(5 + 6 * i, i) for i in range(7)]
    tables = [list(range(4 * i, 4 * i + 4)) for i in range(7)]
    for runner in (plain, padded):
        runner.run(
            [Chunk(prompt, 0, table, None) for prompt, table in zip(prompts, tables, strict=True)]
        )
    for count in (7, 3, 5, 1):  # a smaller step follows a larger one's leftovers
        chunks = [Chunk([9], len(prompts[i]), tables[i], True) for i in range(7 - count, 7)]
        expected = plain.model.forward(plain.make_batch(chunks), plain.cache)
        shape = StepShape(count, has_prompts=False, wants_logits=True)
        graphs.load(chunks, shape)
        logits = graphs.replay(BatchLayout(chunks), shape)
        torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)
        for prompt in prompts[7 - count :]:
            prompt.append(9)
    was_written = [(r.cache.pools[FULL].view(torch.int32) != -1)[:-1] for r in (plain, padded)]
    assert torch.equal(*was_written)


def empty_runner(config, options, target):
    """Tensors with no data cannot be read, so whatever runs on them never waits for a device."""
    model = empty_model(
        config, ModelShard.whole(config), options, listing_kernels(target, torch.bfloat16)
    )
    model.kernels.launch.add(list_variants(target, ModelRehearsal(config, RankCoords(), options)))
    model.kernels.launch.is_sealed = True
    spec = config.cache_spec(options.cache_dtype(config.dtype), 16)
    return ModelRunner(
        model, KvCache(spec, range(config.num_hidden_layers), 9, model.kernels.runtime.allocate)
    )


@pytest.mark.parametrize(
    ("target", "changes", "cache"),
    [
        ("sm_90", {}, "fp8"),
        ("sm_80", {"q_lora_rank": None, "weight_format": None, "expert_format": None}, "auto"),
    ],
)
def test_s7_thirty_new_lengths_and_batch_sizes_need_no_new_variant(target, changes, cache, caplog):
    config, source = replace(GPU_CONFIG, **changes), random.Random(0)
    runner = empty_runner(config, EngineConfig(kv_cache_dtype=cache), TARGETS[target])
    model, draw = runner.model, SampleRequest(SamplingParams(1), 0, 0, [])
    for _ in range(30):
        lengths = [1] * int(2 ** source.uniform(-1, 8))
        lengths += [int(2 ** source.uniform(1, 8.5)) for _ in range(source.randint(not lengths, 2))]
        starts = [int(2 ** source.uniform(0, 12.5)) - 1 for _ in lengths]
        chunks = [
            Chunk([0] * n, s, [0] * ((s + n) // 16 + 1), draw)
            for n, s in zip(lengths, starts, strict=True)
        ]
        model.forward(runner.make_batch(chunks), runner.cache)
    assert model.kernels.launch.late_compiles == 0 and not caplog.text
    model.kernels.rms_norm(model.new_hidden(1)[:, :48], model.norm[:48], 1e-6)
    assert model.kernels.launch.late_compiles == 1 and "compiled late" in caplog.text


def test_the_plan_has_the_gpus_weights_and_graphs():
    options, card = EngineConfig(max_num_seqs=100), TritonBackend(80 * GIB)
    plan = make_plan(GPU_CONFIG, Layout(), options, card)
    model = empty_model(
        GPU_CONFIG,
        ModelShard.whole(GPU_CONFIG),
        options,
        listing_kernels(TARGETS["sm_90"], torch.bfloat16),
    )
    assert plan.ranks[0].weight_bytes == model.weight_bytes
    assert plan.footprint.graph_sizes == [1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 100]
    eager = make_plan(GPU_CONFIG, Layout(), replace(options, enforce_eager=True), card)
    saved = plan.ranks[0].workspace_bytes - eager.ranks[0].workspace_bytes
    assert saved > 100 * 4 * GPU_CONFIG.vocab_size and eager.blocks[FULL] > plan.blocks[FULL]
