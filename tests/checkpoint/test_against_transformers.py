"""One rule for every folder: the result that transformers gives, or a refusal with a remedy.

Whatever is stored and has no effect must get a remark, and nothing else may.
"""

import functools
import json
import re
import shutil
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch

from splitserve.checkpoint.folder import open_checkpoint
from splitserve.config import WorkerConfig
from splitserve.errors import UserError
from splitserve.models.tensors import LM_HEAD
from splitserve.text.files import TextFiles
from splitserve.worker.preflight import find_host, preflight
from tests.support import folder_edits as edits
from tests.support.checkpoints import (
    TOLERANCE,
    edit_config,
    make_checkpoint,
    read_tensors,
    reference_logprobs,
    reference_model,
)
from tests.support.client import random_prompt
from tests.support.folder_edits import (
    QUERIES,
    adding,
    saved_again,
    with_config,
    with_file,
    with_old_config,
    with_tensors,
)
from tests.support.models import load, logprobs_in_chunks

TOKENS = random_prompt(40, "folders")
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
LINEAR = {"type": "linear", "factor": 4.0}


class Case(NamedTuple):
    kind: str
    edit: Callable
    # The remarks or the refusal must match this pattern. If it is empty, there may be no remark.
    said: str = ""


# These edits give another model, so serving the old one fails the comparison. Only qwen2 is tied.
NEW_MODELS = {
    "fine-tuned": Case("v3", saved_again(edits.fine_tune)),
    "fine-tuned in float16": Case("granite", saved_again(edits.fine_tune, dtype=torch.float16)),
    "a LoRA merged in float32": Case("qwen2", saved_again(edits.merge_a_lora, dtype=torch.float32)),
    "tokens added": Case("qwen2", saved_again(edits.add_tokens)),
    "a layer removed": Case("llama", saved_again(edits.remove_a_layer)),
    "a tied head that was trained apart": Case(
        "qwen2", with_tensors(edits.trained_head), "using the stored lm_head.weight"
    ),
    "a new file beside old shards": Case(
        "llama", edits.new_file_beside_old_shards, "Reading model.safetensors and ignoring .*index"
    ),
    "a new file beside an old index": Case(
        "llama", edits.new_file_beside_old_index, "Reading model.safetensors and ignoring .*index"
    ),
    "a backup beside the weights": Case("llama", edits.keep_a_backup, "model.old.safetensors"),
    "fewer layers in the config": Case("v3", with_config(num_hidden_layers=3), "model.layers.3"),
    "YaRN added by hand": Case("qwen2", with_old_config(rope_scaling=YARN)),
    "YaRN added beside rope_parameters": Case("qwen2", with_config(rope_scaling=YARN)),
    "linear RoPE": Case("llama", with_old_config(rope_scaling=LINEAR)),
    "linear RoPE in MLA": Case("v3", with_old_config(rope_scaling=LINEAR)),
    "a scaling that hides the new rope_theta": Case(
        "llama", with_config(rope_scaling=LINEAR), "Ignoring rope_parameters.rope_theta 500000"
    ),
    "a factor without a type": Case(
        "llama", with_old_config(rope_scaling={"factor": 4.0}), "Ignoring rope_scaling.factor 4"
    ),
}
SAME_MODELS = {
    "sharded": Case("v2", edits.shard),
    "saved under transformers' own names": Case("v3", saved_again(save_original_format=False)),
    "new shards beside an old file": Case(
        "llama", edits.new_shards_beside_old_file, "Ignoring weights.*model-00001"
    ),
    "a wrong line in the index": Case(
        "llama", edits.misplace_a_tensor_in_the_index, "the index names another file"
    ),
    "a tied head stored twice": Case("qwen2", with_tensors(edits.copied_head)),
    "a tied head stored as the head": Case("qwen2", with_tensors(edits.head_for_embedding)),
    "an untied model marked as tied": Case(
        "llama", with_config(tie_word_embeddings=True), "Ignoring tie_word_embeddings"
    ),
    "saved from the base model": Case("qwen2", with_tensors(edits.no_prefix)),
    "a head in float32": Case("llama", with_tensors(edits.float32_head), "lm_head.* as bfloat16"),
    "an adapter's config left by a merge": Case(
        "llama", with_file("adapter_config.json", {"r": 4}), "Ignoring adapter_config.json"
    ),
    "an old RoPE table": Case("llama", adding("model.layers.0.self_attn.rotary_emb.inv_freq", 7)),
    "a value head from RL": Case("llama", adding("v_head.summary.weight", 1, 72), "v_head"),
    "a scale for an FP8 cache": Case("llama", adding(f"{QUERIES}.k_scale", 1), "k_scale"),
    "rope_theta in its old place": Case(
        "llama", with_config(rope_theta=100.0), "Ignoring rope_theta 100.0 .* using 500000"
    ),
    "a field given twice": Case("llama", edits.repeat_a_field, "rms_norm_eps more than once"),
    "a window in Llama": Case("llama", with_config(sliding_window=8), "Ignoring sliding_window"),
    "a window that is off": Case("qwen2", with_config(sliding_window=8)),
    "suppressed tokens": Case(
        "llama", with_file("generation_config.json", {"suppress_tokens": [5]}), "suppress_tokens"
    ),
}
REFUSED = {
    "an adapter beside its base": Case("llama", edits.add_an_adapter, "PEFT.*merge_and_unload"),
    "an adapter alone": Case("llama", edits.keep_only_an_adapter, "PEFT.*merge_and_unload"),
    "an adapter among the weights": Case(
        "llama", adding(f"{QUERIES}.lora_A.weight", 4, 72), "lora_A.*Merge any adapter"
    ),
    "a bias that the config lacks": Case(
        "llama", adding(f"{QUERIES}.bias", 84), "q_proj.bias.*use the config that came with them"
    ),
    "saved from torch.compile": Case(
        "llama", with_tensors(edits.compiled_names), "_orig_mod.*Save the plain model"
    ),
    "an untied model without a head": Case(
        "llama", with_tensors(edits.no_head), "lacks lm_head.*set tie_word_embeddings"
    ),
    "shards without an index": Case("llama", edits.lose_the_index, "Shards need their"),
    "dynamic RoPE": Case(
        "llama",
        with_old_config(rope_scaling={"type": "dynamic", "factor": 2.0}),
        "'dynamic'.*could not be shared.*use 'yarn'",
    ),
    "a window that is on": Case(
        "qwen2",
        with_config(
            use_sliding_window=True, sliding_window=8, max_window_layers=1, layer_types=None
        ),
        "sliding window.*Without use_sliding_window",
    ),
    "another family's field": Case(
        "llama", with_config(logits_scaling=2.0), "logits_scaling to 2.0.*Remove it"
    ),
    "RoPE on part of a head": Case(
        "llama", with_config(partial_rotary_factor=0.5), "partial_rotary_factor.*Remove it"
    ),
    "a number in quotes": Case(
        "qwen2", with_config(hidden_size="72", head_dim=None), "hidden_size is the text.*quotes"
    ),
    "attention that looks ahead": Case("llama", with_config(is_causal=False), "is_causal.*remove"),
}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return functools.cache(lambda kind: make_checkpoint(tmp_path_factory.mktemp("original"), kind))


@pytest.fixture
def copy_of(original, tmp_path):
    return lambda kind: shutil.copytree(original(kind), tmp_path / "model")


def served_logprobs(folder):
    return logprobs_in_chunks(load(folder), TOKENS, [len(TOKENS)])


def agree(first, second):
    return first.shape == second.shape and bool((first - second).abs().max() <= TOLERANCE)


@pytest.mark.parametrize("name", NEW_MODELS | SAME_MODELS)
def test_an_edited_folder_gives_transformers_result_and_names_what_it_ignores(
    original, copy_of, name
):
    case = (NEW_MODELS | SAME_MODELS)[name]
    folder = copy_of(case.kind)
    case.edit(folder)
    served = served_logprobs(folder)
    assert agree(served, reference_logprobs(folder, TOKENS))
    assert agree(served, reference_logprobs(original(case.kind), TOKENS)) == (name in SAME_MODELS)

    remarks = " ".join(open_checkpoint(folder).remarks)
    assert re.search(case.said or "^$", remarks), remarks


@pytest.mark.parametrize("name", REFUSED)
def test_a_folder_that_cannot_be_served_rightly_is_refused_with_cause_and_remedy(copy_of, name):
    case = REFUSED[name]
    folder = copy_of(case.kind)
    case.edit(folder)
    with pytest.raises(UserError, match=case.said):
        open_checkpoint(folder)


@pytest.mark.parametrize("position", [0, -1], ids=["an earlier shard", "a later shard"])
def test_the_index_wins_over_an_old_copy_of_a_tensor_in_another_shard(original, copy_of, position):
    """The unedited folder is the judge, as transformers takes whichever copy it reads last."""
    folder = copy_of("llama")
    name = f"{QUERIES}.weight"
    old_copy = edits.noise_like(read_tensors(folder)[name])
    edits.shard(folder)
    stale_shard = edits.shards_of(folder)[position]
    edits.add_to_shard(stale_shard, name, old_copy)

    assert agree(served_logprobs(folder), reference_logprobs(original("llama"), TOKENS))
    (remark,) = open_checkpoint(folder).remarks
    assert f"{name} in {stale_shard.name}" in remark


def test_a_starting_worker_warns_of_what_it_ignores(copy_of, caplog):
    folder = copy_of("llama")
    edits.new_file_beside_old_index(folder)
    caplog.clear()
    config = WorkerConfig(model=str(folder))
    preflight(config, find_host(config))
    (record,) = caplog.records
    assert record.levelname == "WARNING"
    assert record.message.startswith(f"{folder}: Reading model.safetensors and ignoring")


def test_a_second_copy_of_a_tied_head_is_not_loaded(original, copy_of):
    folder = copy_of("qwen2")
    with_tensors(edits.copied_head)(folder)
    checkpoint = open_checkpoint(folder)
    assert LM_HEAD not in checkpoint.tensors
    assert checkpoint.fingerprint == open_checkpoint(original("qwen2")).fingerprint


@pytest.mark.parametrize("scaling", [YARN, LINEAR], ids=["yarn", "linear"])
def test_a_scaling_that_was_added_by_hand_allows_its_longer_context(copy_of, scaling):
    folder = copy_of("qwen2")
    edit_config(folder, max_position_embeddings=32768, rope_scaling=scaling)
    config = open_checkpoint(folder).config
    assert config.context_length(None) == 32768
    assert config.context_length(131072) == 131072
    with pytest.raises(UserError, match="beyond the model's 131072 positions"):
        config.context_length(131073)


@pytest.mark.parametrize("kind", ["v3.2", "v4"])
def test_whole_numbers_that_were_saved_with_a_point_read_the_same(original, copy_of, kind):
    folder = copy_of(kind)
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text(), parse_int=float)))
    assert open_checkpoint(folder).config == open_checkpoint(original(kind)).config
    assert TextFiles.read(folder) == TextFiles.read(original(kind))


def other_values(value):
    if value is not None:
        yield None
    if isinstance(value, bool):
        yield not value
    elif isinstance(value, int):
        yield from (value - 1, value * 2)
    elif isinstance(value, float):
        # Doubling a norm's epsilon would change too little to show.
        yield max(value * 2, 0.1)


def edited_configs(config):
    """Each config that differs in one field, at any depth, with a description of the edit."""
    for name, value in config.items():
        yield f"{name} removed", {key: each for key, each in config.items() if key != name}
        for other in other_values(value):
            yield f"{name} = {other}", config | {name: other}
        if isinstance(value, dict):
            for description, inner in edited_configs(value):
                yield f"{name}.{description}", config | {name: inner}


def transformers_logprobs_if_any(folder):
    reference_model.cache_clear()
    try:
        return reference_logprobs(folder, TOKENS)
    except Exception:
        # transformers fails in many ways on a config that it cannot read, and then is no judge.
        return None


@pytest.mark.parametrize(
    "kind",
    [
        *(
            pytest.param(kind, marks=pytest.mark.full)
            for kind in ("llama", "qwen2", "granite", "v3")
        ),
        *(
            pytest.param(kind, marks=pytest.mark.slow)
            for kind in ("v2", "v3.2", "v4", "qwen3", "qwen3-moe", "glm-5")
        ),
    ],
)
def test_no_edit_of_one_config_field_silently_departs_from_transformers(original, copy_of, kind):
    folder = copy_of(kind)
    path = folder / "config.json"
    unedited = reference_logprobs(original(kind), TOKENS)
    departures = []
    new_models = 0
    for description, config in edited_configs(json.loads(path.read_text())):
        path.write_text(json.dumps(config))
        try:
            remarks = open_checkpoint(folder).remarks
        except UserError:
            continue
        served = served_logprobs(folder)
        expected = transformers_logprobs_if_any(folder)
        if expected is None:
            continue
        new_models += not agree(expected, unedited)
        is_announced = any("transformers ignores it" in remark for remark in remarks)
        if not (agree(served, expected) or is_announced):
            departures.append(description)
    assert departures == []
    assert new_models >= 2
