"""DeepSeek's and NVIDIA's published configs and lists of tensors, with no weights."""

import ast
import math
import re
import shutil
from dataclasses import replace

import pytest

from splitserve.checkpoint.folder import match_headers, open_checkpoint
from splitserve.checkpoint.remarks import config_remarks
from splitserve.checkpoint.safetensors_header import StoredTensor
from splitserve.checkpoint.weight_files import SINGLE_FILE, find_weight_files
from splitserve.errors import UserError
from splitserve.models.registry import read_config
from tests.support.checkpoints import FP8_SETTINGS, edit_config
from tests.support.shared_data import shared_file

# A list has one layer of each kind. These are the listed layers that stand for each layer.
LISTED_LAYERS = {
    "DeepSeek-R1": [0] * 3 + [3] * 58 + [61],
    "DeepSeek-V4-Flash": [0, 0, 2, 3],
}
LAYER = re.compile(r"(?<=layers\.)\d+")


def listed_header(model, path, experts):
    """Repeats the listed layers and the one listed expert, to give a whole checkpoint's header."""
    header = {}
    for line in shared_file(f"configs/{model}.tensors.txt").read_text().splitlines():
        name, dtype, shape = line.split(" ", 2)
        shape = ast.literal_eval(shape)
        dtype = "F8_E4M3" if dtype == "F8" else dtype
        tensor = StoredTensor(path, dtype, shape, 0, math.prod(shape), modified_ns=0)
        listed = LAYER.search(name)
        for layer, stand_in in enumerate(LISTED_LAYERS[model]):
            if listed and int(listed[0]) != stand_in:
                continue
            for expert in range(experts if ".experts.0." in name else 1):
                renamed = name.replace(".experts.0.", f".experts.{expert}.")
                header[LAYER.sub(str(layer), renamed)] = tensor
    return header


def match_listing(model, config, folder, **extra):
    path = folder / SINGLE_FILE
    header = listed_header(model, path, config.n_routed_experts)
    header |= {name: header[same_as] for name, same_as in extra.items()}
    return match_headers(config, find_weight_files(folder, [SINGLE_FILE]), {path: header})


@pytest.mark.full
@pytest.mark.parametrize("uses_mtp", [False, True])
def test_r1s_tensors_are_served_without_a_remark_on_its_mtp_layer(tmp_path, uses_mtp):
    config = replace(read_config(shared_file("configs/DeepSeek-R1.json")), uses_mtp=uses_mtp)
    checkpoint = match_listing("DeepSeek-R1", config, tmp_path)
    assert checkpoint.remarks == ()
    assert checkpoint.config == config


def test_v4s_tensors_are_served_without_a_remark_on_its_mtp_layer(tmp_path):
    config = read_config(shared_file("configs/DeepSeek-V4-Flash.json"))
    config = replace(config, num_hidden_layers=4, layer_types=config.layer_types[:4])
    mtp = {
        "mtp.0.attn.wq_a.weight": "layers.0.attn.wq_a.weight",
        "mtp.0.norm.weight": "norm.weight",
    }
    checkpoint = match_listing("DeepSeek-V4-Flash", config, tmp_path, **mtp)
    assert checkpoint.remarks == ()
    assert checkpoint.config == config


def test_no_published_config_gets_a_remark(tmp_path):
    paths = list(shared_file("configs").glob("*.json"))
    assert paths
    for path in paths:
        shutil.copyfile(path, tmp_path / "config.json")
        assert list(config_remarks(tmp_path, read_config(path))) == [], path


@pytest.mark.parametrize("model", ["DeepSeek-V3.2-NVFP4", "DeepSeek-V4-Flash-NVFP4"])
def test_nvidias_nvfp4_models_are_refused_by_name_without_their_weights(tmp_path, model):
    config = shared_file(f"configs/more/{model}.json")
    shutil.copyfile(config, tmp_path / "config.json")
    for beside in config.parent.glob(f"{model}.hf_quant_config.json"):
        shutil.copyfile(beside, tmp_path / "hf_quant_config.json")
    with pytest.raises(UserError, match=r"'NVFP4', which is not supported\. Use unquantised"):
        open_checkpoint(tmp_path)


def test_nvfp4_experts_in_an_fp8_model_are_refused_by_name(checkpoints, tmp_path):
    shutil.copy(checkpoints["v3"] / "config.json", tmp_path)
    edit_config(tmp_path, quantization_config=FP8_SETTINGS | {"moe_quant_algo": "NVFP4"})
    with pytest.raises(UserError, match="'NVFP4', which is not supported"):
        open_checkpoint(tmp_path)
