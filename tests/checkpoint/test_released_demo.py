"""The demo checkpoint of format version 1, which users already have in their caches."""

import json

import torch

from splitserve.checkpoint import demo
from splitserve.checkpoint.llama_as_mla import rewrite
from tests.support.checkpoints import TOLERANCE, make_checkpoint, reference_logprobs
from tests.support.client import random_prompt
from tests.support.folder_edits import with_old_config
from tests.support.models import load, logprobs_in_chunks

THETA = 100000
FACTORS = [1.0, THETA ** (-2 / 24)] * 6
# These are exactly the fields that version 1 has, with a tiny model's sizes.
VERSION_1_CONFIG = {
    "vocab_size": 400,
    "hidden_size": 72,
    "intermediate_size": 104,
    "num_hidden_layers": 4,
    "num_attention_heads": 6,
    "max_position_embeddings": 81920,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": True,
    "hidden_act": "silu",
    "bos_token_id": 0,
    "eos_token_id": 1,
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "dtype": "bfloat16",
    "num_key_value_heads": 6,
    "first_k_dense_replace": 4,
    "q_lora_rank": None,
    "kv_lora_rank": 24,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 24,
    "v_head_dim": 12,
    "rope_parameters": {
        "rope_type": "longrope",
        "rope_theta": THETA,
        "factor": 1.0,
        "attention_factor": 1.0,
        "original_max_position_embeddings": 81920,
        "short_factor": FACTORS,
        "long_factor": FACTORS,
    },
    "splitserve_format_version": 1,
}


def test_the_demo_of_version_1_is_served_as_it_lies(tmp_path, monkeypatch):
    source = make_checkpoint(
        tmp_path / "source",
        "llama",
        head_dim=12,
        tie_word_embeddings=True,
        rope_parameters={"rope_type": "default", "rope_theta": THETA},
    )
    with_old_config()(source)
    folder = tmp_path / "splitserve/SmolLM2-135M-Instruct-MLA-v1"
    folder.mkdir(parents=True)
    rewrite(source, folder, {})
    (folder / "config.json").write_text(json.dumps(VERSION_1_CONFIG))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delattr(demo, "download")

    checkpoint = demo.demo_checkpoint()
    assert checkpoint.folder == folder
    assert checkpoint.remarks == ()
    # Released workers sign these values, so transformers' defaults must not replace them.
    assert checkpoint.config.n_routed_experts == 0
    assert checkpoint.config.routed_scaling_factor == 1
    tokens = random_prompt(40, "demo")
    served = logprobs_in_chunks(load(folder), tokens, [len(tokens)])
    torch.testing.assert_close(served, reference_logprobs(source, tokens), atol=TOLERANCE, rtol=0)
