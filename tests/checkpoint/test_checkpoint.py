"""Opening a checkpoint folder: what is refused, and what makes no difference."""

import math
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from splitserve.checkpoint.folder import open_checkpoint
from splitserve.checkpoint.hub import find_checkpoint
from splitserve.errors import UserError
from splitserve.models.registry import read_config
from splitserve.models.tensors import expected_tensors
from splitserve.text.files import TextFiles
from tests.support.checkpoints import FP8_SETTINGS, edit_config
from tests.support.shared_data import shared_file


@pytest.fixture
def folder(checkpoints, tmp_path):
    return shutil.copytree(checkpoints["v3"], tmp_path / "model")


def second_shard(folder):
    return sorted(folder.glob("*.safetensors"))[1]


def edit_one_tensor(folder, change):
    """Calls `change` with a shard's tensors and the name of one of them, and saves the result."""
    path = second_shard(folder)
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors, min(tensors))
    save_file(tensors, path)


def store_as_int8(tensors, name):
    tensors[name] = tensors[name].to(torch.int8)


def drop_last_byte(path):
    path.write_bytes(path.read_bytes()[:-1])


# Each key is a pattern that the error must match.
BAD_CONFIGS = {
    "model_type 'mamba', which is not supported": {"model_type": "mamba"},
    "quant_method 'awq'": {"quantization_config": {"quant_method": "awq"}},
    "fmt 'e5m2'": {"quantization_config": FP8_SETTINGS | {"fmt": "e5m2"}},
    "weight_block_size None": {"quantization_config": {"quant_method": "fp8"}},
    "expert_dtype 'int2'": {"quantization_config": FP8_SETTINGS, "expert_dtype": "int2"},
    "kv_lora_rank: Field required": {"kv_lora_rank": None},
    "hidden_size.*not 'big'": {"hidden_size": "big"},
    "attention_bias": {"attention_bias": True},
    "'dynamic'.*cached keys could not be shared": {"rope_parameters": {"rope_type": "dynamic"}},
    "factor: Field required": {"rope_parameters": {"rope_type": "linear"}},
    "longrope needs 6": {"rope_parameters": {"rope_type": "longrope"}},
    "n_group and topk_group do not fit": {"n_group": 3},
    "num_experts_per_tok must be 1 to 4": {"num_experts_per_tok": 5},
    r"\[400, 72\], but config.json calls for \[9, 72\]": {"vocab_size": 9},
    "lacks model.layers.4": {"num_hidden_layers": 5},
}
LFS_POINTER = "version https://git-lfs.github.com/spec/v1"
DAMAGE = {
    "config.json is missing": lambda folder: (folder / "config.json").unlink(),
    "config.json is not valid JSON": lambda folder: (folder / "config.json").write_text("{"),
    "should hold a JSON object": lambda folder: (folder / "config.json").write_text("[]"),
    "safetensors is missing": lambda folder: second_shard(folder).unlink(),
    "cut short": lambda folder: drop_last_byte(second_shard(folder)),
    "damaged": lambda folder: second_shard(folder).write_text(LFS_POINTER),
    "no weight_map": lambda folder: (folder / "model.safetensors.index.json").write_text("{}"),
    "is incomplete: it lacks": lambda folder: edit_one_tensor(folder, dict.pop),
    "as I8": lambda folder: edit_one_tensor(folder, store_as_int8),
}


@pytest.mark.parametrize("message", BAD_CONFIGS)
def test_a_config_that_cannot_be_served_is_refused_with_the_cause(folder, message):
    edit_config(folder, **BAD_CONFIGS[message])
    with pytest.raises(UserError, match=message):
        open_checkpoint(folder)


@pytest.mark.parametrize("message", DAMAGE)
def test_damage_is_named(folder, message):
    DAMAGE[message](folder)
    with pytest.raises(UserError, match=message):
        open_checkpoint(folder)


def test_pickled_weights_are_refused(checkpoints, tmp_path):
    shutil.copy(checkpoints["v3"] / "config.json", tmp_path)
    (tmp_path / "pytorch_model.bin").touch()
    with pytest.raises(UserError, match="convert to safetensors"):
        open_checkpoint(tmp_path)


def test_a_path_that_is_no_folder_is_explained(folder):
    with pytest.raises(UserError, match="is a file"):
        find_checkpoint(str(folder / "config.json"))
    with pytest.raises(UserError, match="neither a folder nor a Hugging Face name"):
        find_checkpoint(str(folder / "nowhere"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_read_the_same(folder, encoding):
    checkpoint = open_checkpoint(folder)
    text_files = TextFiles.read(folder)
    for path in folder.glob("*.json"):
        path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert open_checkpoint(folder) == checkpoint
    assert TextFiles.read(folder) == text_files


def test_the_published_v2_lite_config_gives_its_published_sizes():
    config = read_config(shared_file("configs/DeepSeek-V2-Lite.json"))
    parameters = sum(math.prod(shape) for shape in expected_tensors(config).values())
    assert parameters == 15_706_484_224
    # Each of its 27 layers caches 576 values of 2 bytes.
    assert config.cache_spec("bfloat16", 1).token_bytes == 27 * 576 * 2
