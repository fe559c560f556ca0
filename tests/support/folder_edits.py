"""What people do to a checkpoint's folder. Each function changes an unsharded one in place."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from splitserve.checkpoint.weight_files import INDEX_FILE, SINGLE_FILE
from splitserve.models.tensors import EMBEDDING, LM_HEAD
from tests.support.checkpoints import edit_config, read_tensors, write_tensors

QUERIES = "model.layers.1.self_attn.q_proj"


def noise_like(tensor):
    generator = torch.Generator().manual_seed(0)
    return (0.1 * torch.randn(tensor.shape, generator=generator)).to(tensor.dtype)


def with_tensors(change):
    """Makes an edit from a function that takes the stored tensors and returns the new ones."""
    return lambda folder: write_tensors(folder, change(read_tensors(folder)))


def with_config(**changes):
    return lambda folder: edit_config(folder, **changes)


def with_file(name, settings):
    return lambda folder: (folder / name).write_text(json.dumps(settings))


def with_old_config(**changes):
    """transformers 4 spelled RoPE's settings at the top level, and most published models do."""

    def edit(folder):
        path = folder / "config.json"
        config = json.loads(path.read_text())
        theta = config.pop("rope_parameters")["rope_theta"]
        path.write_text(json.dumps(config | {"rope_theta": theta} | changes))

    return edit


def saved_again(*changes, dtype=torch.bfloat16, **options):
    """Loads the model, applies each change to it, and saves it over the old files."""

    def edit(folder):
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
        with torch.no_grad():
            for parameter in model.parameters():
                # The parameter is mapped from a file that is about to be replaced.
                parameter.data = parameter.clone()
            for change in changes:
                change(model)
        model.save_pretrained(folder, **options)

    return edit


def fine_tune(model):
    for parameter in model.parameters():
        parameter += noise_like(parameter) / 10


def merge_a_lora(model):
    weight = model.get_submodule(QUERIES).weight
    weight += noise_like(weight[:, :4]) @ noise_like(weight[:4])


def add_tokens(model):
    model.resize_token_embeddings(model.config.vocab_size + 3, mean_resizing=False)


def remove_a_layer(model):
    del model.model.layers[1]
    model.config.num_hidden_layers -= 1


def shard(folder):
    saved_again(max_shard_size="200KB")(folder)
    (folder / SINGLE_FILE).unlink(missing_ok=True)


def shards_of(folder):
    return sorted(folder.glob("model-*.safetensors"))


def new_file_beside_old_shards(folder):
    tuned = {name: tensor + noise_like(tensor) for name, tensor in read_tensors(folder).items()}
    shard(folder)
    write_tensors(folder, tuned)


def new_file_beside_old_index(folder):
    new_file_beside_old_shards(folder)
    for path in shards_of(folder):
        path.unlink()


def new_shards_beside_old_file(folder):
    old = read_tensors(folder)
    saved_again(fine_tune)(folder)
    shard(folder)
    write_tensors(folder, old)


def add_to_shard(path, name, tensor):
    tensors = {name: each.clone() for name, each in load_file(path).items()}
    save_file(tensors | {name: tensor}, path, {"format": "pt"})


def misplace_a_tensor_in_the_index(folder):
    shard(folder)
    index = json.loads((folder / INDEX_FILE).read_text())
    places = index["weight_map"]
    name = f"{QUERIES}.weight"
    places[name] = min(set(places.values()) - {places[name]})
    (folder / INDEX_FILE).write_text(json.dumps(index))


def lose_the_index(folder):
    shard(folder)
    (folder / INDEX_FILE).unlink()


def keep_a_backup(folder):
    shutil.copy(folder / SINGLE_FILE, folder / "model.old.safetensors")
    saved_again(fine_tune)(folder)


def add_an_adapter(folder):
    with_file("adapter_config.json", {"peft_type": "LORA", "r": 4})(folder)
    tensors = {f"base_model.model.{QUERIES}.lora_A.weight": torch.ones(4, 72)}
    save_file(tensors, folder / "adapter_model.safetensors")


def keep_only_an_adapter(folder):
    (folder / "config.json").unlink()
    (folder / SINGLE_FILE).unlink()
    add_an_adapter(folder)


def repeat_a_field(folder):
    path = folder / "config.json"
    path.write_text(path.read_text().replace("{", '{"rms_norm_eps": 0.5,', 1))


def trained_head(tensors):
    return tensors | {LM_HEAD: tensors[EMBEDDING] + noise_like(tensors[EMBEDDING])}


def copied_head(tensors):
    return tensors | {LM_HEAD: tensors[EMBEDDING].clone()}


def head_for_embedding(tensors):
    return {name.replace(EMBEDDING, LM_HEAD): tensor for name, tensor in tensors.items()}


def no_head(tensors):
    return {name: tensor for name, tensor in tensors.items() if name != LM_HEAD}


def no_prefix(tensors):
    return {name.removeprefix("model."): tensor for name, tensor in tensors.items()}


def compiled_names(tensors):
    return {f"_orig_mod.{name}": tensor for name, tensor in tensors.items()}


def float32_head(tensors):
    return tensors | {LM_HEAD: tensors[LM_HEAD].float()}


def adding(name, *shape):
    return with_tensors(lambda tensors: tensors | {name: torch.ones(shape)})
