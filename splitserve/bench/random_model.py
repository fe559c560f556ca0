"""The `bench` model: DeepSeek-V3's attention widths at 342M parameters, with random weights."""

import torch
from torch import Tensor

from splitserve.models.config import ModelConfig, RopeConfig
from splitserve.models.deepseek_v3.config import DeepseekV3Config
from splitserve.models.tensors import expected_tensors
from splitserve.models.weight_reader import WeightReader

BENCH_CONFIG = DeepseekV3Config(
    model_type="deepseek_v3",
    vocab_size=49152,
    hidden_size=1024,
    intermediate_size=2816,
    num_hidden_layers=8,
    num_attention_heads=16,
    max_position_embeddings=8192,
    q_lora_rank=384,
    kv_lora_rank=512,
    qk_nope_head_dim=128,
    qk_rope_head_dim=64,
    v_head_dim=128,
    rope_parameters=RopeConfig(factor=1, original_max_position_embeddings=8192),
    first_k_dense_replace=1,
    moe_intermediate_size=256,
    n_routed_experts=32,
    n_shared_experts=1,
    num_experts_per_tok=4,
    n_group=4,
    topk_group=2,
    topk_method="noaux_tc",
    scoring_func="sigmoid",
    norm_topk_prob=True,
    routed_scaling_factor=2.5,
)


class RandomWeights(WeightReader):
    def __init__(self, config: ModelConfig) -> None:
        generator = torch.Generator().manual_seed(0)
        self._tensors = {
            name: _make_tensor(name, shape, generator)
            for name, shape in expected_tensors(config).items()
        }

    def _tensor(self, name: str) -> Tensor:
        return self._tensors[name]


def _make_tensor(name: str, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    """Matrices are random, the weights of norms are ones, and the other vectors are zeros."""
    if len(shape) == 2:
        return torch.empty(shape).uniform_(-0.035, 0.035, generator=generator).bfloat16()
    return torch.ones(shape) if name.endswith("norm.weight") else torch.zeros(shape)
