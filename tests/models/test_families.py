"""The model against transformers, for each way that a config can differ."""

import json
import shutil

import pytest
import torch
from transformers import AutoConfig

from splitserve.models.registry import read_config
from tests.support.checkpoints import (
    TOLERANCE,
    VOCABULARY,
    edit_config,
    make_checkpoint,
    reference_logprobs,
    yarn,
)
from tests.support.cluster import random_prompt
from tests.support.models import load, logprobs_in_chunks

CHUNKS = [70, 1, 1, 3, 64, 1]
TOKENS = random_prompt(sum(CHUNKS), 0)
BACKENDS = ["native", "reference"]
BACKEND_CASES = ["native", pytest.param("reference", marks=pytest.mark.full)]


def longrope(original_length):
    return {
        "rope_type": "longrope",
        "rope_theta": 10000.0,
        "factor": 4.0,
        "original_max_position_embeddings": original_length,
        "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
        "long_factor": [1.0, 2.0, 3.0, 4.0, 5.0, 6.0],
    }


VARIANTS = {
    "v3": {},
    "v2": {"kind": "v2"},
    "v2 with q-LoRA and a group-limited gate": {
        "kind": "v2",
        "q_lora_rank": 24,
        "topk_method": "group_limited_greedy",
        "n_group": 4,
        "topk_group": 2,
        "num_experts_per_tok": 3,
        "routed_scaling_factor": 4.0,
    },
    "v3 without q-LoRA or normalised weights": {"q_lora_rank": None, "norm_topk_prob": False},
    "plain rope": {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}},
    "yarn that scales rope and softmax apart": {"rope_parameters": yarn(1.3, 0.5)},
    "longrope, short": {"rope_parameters": longrope(256), "max_position_embeddings": 1024},
    "rope in halves": {"rope_interleave": False},
    "rope in halves without q-LoRA": {"rope_interleave": False, "q_lora_rank": None},
    "tied head and a large eps": {"tie_word_embeddings": True, "rms_norm_eps": 1e-2},
    "v3.2": {"kind": "v3.2"},
    "v4": {"kind": "v4"},
    "llama": {"kind": "llama"},
    "qwen2": {"kind": "qwen2"},
    "granite": {"kind": "granite"},
    "qwen3": {"kind": "qwen3"},
    "qwen3-moe": {"kind": "qwen3-moe"},
    "qwen3-moe in every second layer": {
        "kind": "qwen3-moe",
        "decoder_sparse_step": 2,
        "norm_topk_prob": False,
    },
    "glm-5": {"kind": "glm-5"},
    "glm-5 with a large eps and every indexer": {
        "kind": "glm-5",
        "indexer_types": None,
        "rms_norm_eps": 1e-2,
    },
    "float32 files": {"stored": torch.float32},
    "float16 files": {"stored": torch.float16},
}
# `make test` runs one variant of each family, V2's gate, and RoPE rows that need reordering.
QUICK_VARIANTS = {"v3", "v2", "rope in halves", "v3.2", "v4", "llama"}
VARIANT_CASES = [
    pytest.param(changes, id=name, marks=() if name in QUICK_VARIANTS else pytest.mark.full)
    for name, changes in VARIANTS.items()
]


def logprob_errors(runner, judge_folder):
    served = logprobs_in_chunks(runner, TOKENS, CHUNKS)
    return (served - reference_logprobs(judge_folder, TOKENS)).abs()


@pytest.mark.parametrize("changes", VARIANT_CASES)
def test_both_backends_match_transformers(tmp_path, changes):
    make_checkpoint(tmp_path, **changes)
    for backend in BACKENDS:
        assert logprob_errors(load(tmp_path, backend), tmp_path).max() <= TOLERANCE, backend


def test_the_chunks_of_these_tests_use_both_forms_of_mla(checkpoints):
    model = load(checkpoints["v3"]).model
    assert not model.absorbs(queries=70, context=70)
    assert model.absorbs(queries=3, context=75)
    assert not model.absorbs(queries=64, context=139)


def test_longrope_uses_its_long_factors_only_when_asked_for_a_long_context(tmp_path):
    make_checkpoint(tmp_path, rope_parameters=longrope(64), max_position_embeddings=256)
    assert read_config(tmp_path / "config.json").context_length(None) == 64
    assert logprob_errors(load(tmp_path, max_model_len=256), tmp_path).max() <= TOLERANCE


@pytest.mark.parametrize("backend", BACKEND_CASES)
def test_bfloat16_stays_near_float32(checkpoints, backend):
    folder = checkpoints["v2"]
    errors = logprob_errors(load(folder, backend, "bfloat16"), folder)
    assert errors.max() > TOLERANCE
    assert errors.median() < 0.05


@pytest.mark.parametrize("backend", BACKEND_CASES)
def test_fp8_with_ragged_blocks_matches_its_expanded_copy(fp8_checkpoints, backend):
    fp8, expanded = fp8_checkpoints
    assert logprob_errors(load(fp8, backend), expanded).max() <= TOLERANCE


def test_fp8_linear_weights_take_about_half_the_memory_of_bfloat16(fp8_checkpoints):
    def linear_weight_bytes(folder):
        model = load(folder, dtype="bfloat16").model
        embedding_bytes = VOCABULARY * model.config.hidden_size * torch.bfloat16.itemsize
        # The head is as large as the embedding, and neither is quantised.
        return model.weight_bytes - 2 * embedding_bytes

    fp8, expanded = fp8_checkpoints
    assert 0.5 < linear_weight_bytes(fp8) / linear_weight_bytes(expanded) < 0.55


@pytest.mark.parametrize("backend", BACKEND_CASES)
def test_an_fp8_cache_stays_near_float32(checkpoints, backend):
    folder = checkpoints["v2"]
    errors = logprob_errors(load(folder, backend, cache_dtype="fp8"), folder)
    assert TOLERANCE < errors.median() < 0.15


@pytest.mark.parametrize(
    "spelling",
    [
        {"index_topk_pattern": "FSFS"},
        {"index_topk_freq": 2},
        {"index_topk_freq": 3, "index_skip_topk_offset": 1},
    ],
    ids=str,
)
def test_glms_shared_layers_are_those_of_transformers_in_each_spelling(tmp_path, spelling):
    make_checkpoint(tmp_path, "glm-5")
    edit_config(tmp_path, indexer_types=None, **spelling)
    expected = AutoConfig.from_pretrained(tmp_path).indexer_types
    assert "shared" in expected
    assert list(read_config(tmp_path / "config.json").indexer_types) == expected


def test_the_published_spelling_of_a_config_means_the_same(checkpoints, tmp_path):
    folder = shutil.copytree(checkpoints["v3"], tmp_path / "published")
    rope = json.loads((folder / "config.json").read_text())["rope_parameters"]
    rope["type"] = rope.pop("rope_type")
    theta = rope.pop("rope_theta")
    edit_config(
        folder,
        rope_parameters=None,
        rope_scaling=rope,
        rope_theta=theta,
        scoring_func="sigmoid",
        topk_method="noaux_tc",
        num_nextn_predict_layers=1,
        auto_map={"AutoModel": "evil.Model"},
    )
    (folder / "evil.py").write_text("raise SystemExit('code from the checkpoint ran')")
    assert logprob_errors(load(folder), checkpoints["v3"]).max() <= TOLERANCE
