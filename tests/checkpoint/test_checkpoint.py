import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from splitserve.checkpoint.folder import open_checkpoint
from splitserve.checkpoint.hub import find_checkpoint
from splitserve.errors import UserError
from splitserve.models.registry import read_config
from splitserve.models.tensors import expected_tensors
from splitserve.text.files import TextFiles
from tests.support.checkpoints import edit_config, make_checkpoint

CONFIGS = Path(__file__).parents[3] / "shared/data/configs"


@pytest.fixture
def folder(checkpoints, tmp_path):
    return shutil.copytree(checkpoints["v3"], tmp_path / "model")


def shard(folder):
    return sorted(folder.glob("*.safetensors"))[1]


def edit_shard(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(shard(folder)).items()}
    change(tensors, min(tensors))
    save_file(tensors, shard(folder))


DAMAGE = {
    "config.json is missing": lambda f: (f / "config.json").unlink(),
    "config.json is not valid JSON": lambda f: (f / "config.json").write_text("{"),
    "should hold a JSON object": lambda f: (f / "config.json").write_text("[]"),
    "model_type 'mamba', which is not supported": lambda f: edit_config(f, model_type="mamba"),
    "quant_method 'awq'": lambda f: edit_config(f, quantization_config={"quant_method": "awq"}),
    "kv_lora_rank: Field required": lambda f: edit_config(f, kv_lora_rank=None),
    "hidden_size.*not 'big'": lambda f: edit_config(f, hidden_size="big"),
    "attention_bias": lambda f: edit_config(f, attention_bias=True),
    "not 'dynamic'": lambda f: edit_config(f, rope_parameters={"rope_type": "dynamic"}),
    "longrope needs 6": lambda f: edit_config(f, rope_parameters={"rope_type": "longrope"}),
    "n_group and topk_group do not fit": lambda f: edit_config(f, n_group=3),
    "num_experts_per_tok must be 1 to 4": lambda f: edit_config(f, num_experts_per_tok=5),
    r"\[400, 72\], but config.json calls for \[9, 72\]": lambda f: edit_config(f, vocab_size=9),
    "lacks model.layers.4": lambda f: edit_config(f, num_hidden_layers=5),
    "safetensors is missing": lambda f: shard(f).unlink(),
    "cut short": lambda f: shard(f).write_bytes(shard(f).read_bytes()[:-1]),
    "damaged": lambda f: shard(f).write_text("version https://git-lfs.github.com/spec/v1"),
    "no weight_map": lambda f: (f / "model.safetensors.index.json").write_text("{}"),
    "is incomplete: it lacks": lambda f: edit_shard(f, dict.pop),
    "as I8": lambda f: edit_shard(f, lambda ts, name: ts.update({name: ts[name].to(torch.int8)})),
}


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
    before = open_checkpoint(folder), TextFiles.read(folder)
    for path in folder.glob("*.json"):
        path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert (open_checkpoint(folder), TextFiles.read(folder)) == before


def test_the_fingerprint_ignores_sharding_and_notices_one_weight(folder, tmp_path):
    original = open_checkpoint(folder).fingerprint()
    assert open_checkpoint(make_checkpoint(tmp_path / "whole")).fingerprint() == original
    edit_shard(folder, lambda tensors, name: tensors[name].view(-1)[17].add_(1))
    assert open_checkpoint(folder).fingerprint() != original


@pytest.mark.skipif(not CONFIGS.exists(), reason="needs the published configs in ../shared/data")
def test_the_published_v2_lite_config():
    config = read_config(CONFIGS / "DeepSeek-V2-Lite.json")
    parameters = sum(torch.Size(shape).numel() for shape in expected_tensors(config).values())
    assert parameters == 15_706_484_224
    assert config.cache_spec("bfloat16", 1).token_bytes == 27 * 576 * 2
