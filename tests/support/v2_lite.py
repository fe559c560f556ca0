"""A random model of DeepSeek-V2-Lite's shape, and what serving it must read and compute."""

import json
import math
from concurrent.futures import ThreadPoolExecutor

import torch
from safetensors.torch import save_file

from splitserve.models.registry import read_config
from splitserve.models.tensors import EMBEDDING, expected_tensors
from tests.support.checkpoints import BOS, EOS, write_tokenizer

SETTINGS = {
    "model_type": "deepseek_v2",
    "dtype": "bfloat16",
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "vocab_size": 102400,
    "hidden_size": 2048,
    "intermediate_size": 10944,
    "moe_intermediate_size": 1408,
    "num_hidden_layers": 27,
    "first_k_dense_replace": 1,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "q_lora_rank": None,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "n_routed_experts": 64,
    "n_shared_experts": 2,
    "num_experts_per_tok": 6,
    "n_group": 1,
    "topk_group": 1,
    "topk_method": "greedy",
    "norm_topk_prob": False,
    "routed_scaling_factor": 1.0,
    "max_position_embeddings": 16384,
}
# The interpreter rehearses with the same structure, at these sizes.
TINY_SETTINGS = SETTINGS | {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 64,
    "moe_intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 16,
    "v_head_dim": 16,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
}
WEIGHT_BYTES = 2
_SHARDS = 16


class RandomModel:
    def __init__(self, folder, settings):
        self.folder = folder
        (folder / "config.json").write_text(json.dumps(settings))
        self.config = read_config(folder / "config.json")
        self.shapes = expected_tensors(self.config)

    def write(self, device):
        """The weights are drawn on `device`, as a CPU would take minutes."""
        names = list(self.shapes)

        def write_shard(shard):
            generator = torch.Generator(device).manual_seed(shard)
            tensors = {name: self._draw(name, generator) for name in names[shard::_SHARDS]}
            file = f"model-{shard + 1:05}-of-{_SHARDS:05}.safetensors"
            save_file(tensors, self.folder / file)
            return dict.fromkeys(tensors, file)

        weight_map = {}
        with ThreadPoolExecutor(_SHARDS // 2) as threads:
            for placed in threads.map(write_shard, range(_SHARDS)):
                weight_map |= placed
        index = {"metadata": {}, "weight_map": weight_map}
        (self.folder / "model.safetensors.index.json").write_text(json.dumps(index))
        write_tokenizer(self.folder)

    def _draw(self, name, generator):
        shape = self.shapes[name]
        if len(shape) == 1:
            return torch.ones(shape, dtype=torch.bfloat16)
        values = torch.randn(shape, generator=generator, device=generator.device)
        # The layers add little to a token's embedding, as trained ones do. Otherwise rounding
        # would grow from layer to layer until no two implementations agreed.
        deviation = 4 if name == EMBEDDING else shape[1] ** -0.5
        return (values * deviation).bfloat16().cpu()

    @property
    def weights(self):
        return sum(map(math.prod, self.shapes.values()))

    def _weights_used(self, tokens):
        """The weights that a step of this many tokens is expected to read, if routing is even."""
        routed = sum(math.prod(shape) for name, shape in self.shapes.items() if ".experts." in name)
        missed_by_one = 1 - self.config.num_experts_per_tok / self.config.n_routed_experts
        return self.weights - math.prod(self.shapes[EMBEDDING]) - routed * missed_by_one**tokens

    def decode_bytes(self, streams, context):
        config = self.config
        entries = streams * context * config.num_hidden_layers
        cached = entries * (config.kv_lora_rank + config.qk_rope_head_dim)
        return WEIGHT_BYTES * (self._weights_used(streams) + cached)

    def prefill_operations(self, tokens):
        config = self.config
        # Only a prompt's last token meets the head, which is as large as the embedding.
        products = tokens * (self._weights_used(1) - math.prod(self.shapes[EMBEDDING]))
        pairs = config.num_hidden_layers * config.num_attention_heads * tokens**2 / 2
        return 2 * (products + pairs * (config.qk_head_dim + config.v_head_dim))
