"""Multi-head latent attention (MLA). Only the latent and the shared RoPE key are cached.

MLA has two forms that give the same result. The absorbed form projects each query into the
latent's space and attends to the cache directly, which suits decoding. The expanded form projects
the cached latents into each head's keys and values, which suits a long chunk of a prompt.
"""

from typing import Any, ClassVar

import torch
from torch import Tensor

from splitserve.kernels.activations import Activations
from splitserve.kernels.formats.matrix import Matrix, join_rows
from splitserve.kernels.interface import AttentionMetadata
from splitserve.kvcache.storage import KvCache
from splitserve.models.batch import Batch
from splitserve.models.build_context import BuildContext
from splitserve.models.decoder import Attention, Decoder
from splitserve.models.deepseek_v3.config import LATENT_ENTRY, LATENT_NORM_EPS, DeepseekV3Config
from splitserve.models.layers.rope import interleaving_order
from splitserve.models.precision import Precision
from splitserve.models.shard import rows_of

# In sparse attention, these are the slots that each query reads, [T, n], and their counts, [T].
Selection = tuple[Tensor, Tensor]


class MlaAttention:
    def __init__(self, build: BuildContext, layer: int) -> None:
        config = build.config
        assert isinstance(config, DeepseekV3Config)
        heads = build.shard.coords.tensor_share(config.num_attention_heads)
        self.kernels = build.kernels
        self.input_norm = build.input_norm
        self.layer = layer
        self.scale = config.softmax_scale
        self.heads = len(heads)
        self.qk_head_dim = config.qk_head_dim
        self.nope_dim = config.qk_nope_head_dim
        self.query_widths = (config.qk_nope_head_dim, config.rope_width)
        self.v_head_dim = config.v_head_dim

        prefix = f"model.layers.{layer}.self_attn"
        self._load_input_projections(build, config, prefix, heads)
        self._load_kv_up_projections(build, f"{prefix}.kv_b_proj.weight", heads)
        o_columns = rows_of(heads, self.v_head_dim)
        self.o_proj = build.pack([build.read.matrix(f"{prefix}.o_proj.weight", columns=o_columns)])

    def _load_input_projections(
        self, build: BuildContext, config: DeepseekV3Config, prefix: str, heads: range
    ) -> None:
        """One fused matrix gives the queries, or their low-rank form, and then the cache entry."""
        q_name = "q_b_proj" if config.q_lora_rank else "q_proj"
        q = build.read.matrix(f"{prefix}.{q_name}.weight", rows=rows_of(heads, self.qk_head_dim))
        q = _with_rope_interleaved(config, q, self.heads)
        self.q_up = None
        if config.q_lora_rank:
            self.q_norm = build.vector(f"{prefix}.q_a_layernorm.weight")
            self.q_up = build.pack([q])
            q = build.read.matrix(f"{prefix}.q_a_proj.weight")
        kv = build.read.matrix(f"{prefix}.kv_a_proj_with_mqa.weight")
        kv = _with_rope_interleaved(config, kv, heads=1)
        self.q_and_kv = build.pack([join_rows(q, kv)])
        self.projected_widths = (q.shape[0], kv.shape[0])
        self.kv_norm = build.vector(f"{prefix}.kv_a_layernorm.weight")

    def _load_kv_up_projections(self, build: BuildContext, name: str, heads: range) -> None:
        """The stored matrix has, for each head, its key rows and then its value rows."""
        stride = self.nope_dim + self.v_head_dim
        key_rows = [range(head * stride, head * stride + self.nope_dim) for head in heads]
        value_rows = [range(head * stride + self.nope_dim, (head + 1) * stride) for head in heads]

        def pack_per_head(rows_of_heads: list[range], transposed: bool = False) -> Any:
            read = build.read.matrix
            matrices = (read(name, rows=rows, transposed=transposed) for rows in rows_of_heads)
            return build.pack(matrices, self.heads, precision=Precision.LATENT)

        self.key_up = pack_per_head(key_rows)
        self.key_absorb = pack_per_head(key_rows, transposed=True)
        self.value_up = pack_per_head(value_rows)

    def write_cache(self, x: Activations, metadata: Any, cache: KvCache, batch: Batch) -> Any:
        """The metadata is RoPE's cosines and sines."""
        q, _ = self._project_and_cache(x, metadata, cache, batch)
        return q

    def attend(self, q: Any, cache: KvCache, batch: Batch) -> Tensor:
        return self._attend(q, cache, batch, selection=None)

    def _project_and_cache(
        self, x: Activations, cos_sin: Tensor, cache: KvCache, batch: Batch
    ) -> tuple[Tensor, Activations]:
        """Caches the entries. Returns the queries, [T, H, nope + rope], and their low-rank form."""
        kernels = self.kernels
        entries = cache.entries(LATENT_ENTRY, self.layer)
        projected = kernels.linear(x, self.q_and_kv)
        q, kv = projected.split_with_sizes(self.projected_widths, dim=1)
        q_low_rank: Activations = q
        if self.q_up is not None:
            q_low_rank = self.input_norm(q, self.q_norm, LATENT_NORM_EPS)
            q = kernels.linear(q_low_rank, self.q_up)
        q = q.view(q.shape[0], self.heads, self.qk_head_dim)
        kernels.rope_and_cache(q, kv, self.kv_norm, LATENT_NORM_EPS, cos_sin, entries, batch.slots)
        return q, q_low_rank

    def _attend(
        self, q: Tensor, cache: KvCache, batch: Batch, selection: Selection | None
    ) -> Tensor:
        """`selection` limits the absorbed queries. Without it, they read their whole context."""
        entries = cache.entries(LATENT_ENTRY, self.layer)
        outputs = []
        absorbed_rows = 0
        if batch.absorbed:
            absorbed_rows = batch.absorbed.positions.shape[0]
            outputs.append(self._absorbed(q[:absorbed_rows], entries, batch.absorbed, selection))
        if batch.expanded:
            outputs.append(self._expanded(q[absorbed_rows:], entries, batch.expanded))
        if not outputs:
            outputs.append(q.new_empty(0, self.heads, self.v_head_dim))
        out = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
        return self.kernels.linear(out.flatten(1), self.o_proj)

    def _absorbed(
        self, q: Tensor, entries: Tensor, metadata: AttentionMetadata, selection: Selection | None
    ) -> Tensor:
        kernels = self.kernels
        q_nope, q_rope = q.split_with_sizes(self.query_widths, dim=2)
        q_latent = kernels.linear_per_head(q_nope, self.key_absorb)
        if selection:
            slots, counts = selection
            out, _ = kernels.listed_attention(q_latent, q_rope, entries, slots, counts, self.scale)
        else:
            out = kernels.absorbed_attention(q_latent, q_rope, entries, metadata, self.scale)
        return kernels.linear_per_head(out, self.value_up)

    def _expanded(self, q: Tensor, entries: Tensor, metadata: AttentionMetadata) -> Tensor:
        return self.kernels.expanded_attention(
            q, self.key_up, self.value_up, entries, metadata, self.scale
        )


class DeepseekV3Model(Decoder):
    attention_class: ClassVar[type[Attention]] = MlaAttention
    can_expand = True
    config: DeepseekV3Config

    def absorbs(self, queries: int, context: int) -> bool:
        """Chooses the form with fewer multiplications.

        Absorbing projects each query, and expanding projects each key. But once it has, the
        expanded form does less for each pair of a query and a key.
        """
        config = self.config
        pairs = queries * (context - queries / 2)
        projection, each_pair = config.expanded_products()
        absorbed = queries * projection + pairs * (2 * config.kv_lora_rank + config.rope_width)
        expanded = context * projection + pairs * each_pair
        return queries == 1 or absorbed < expanded


def _with_rope_interleaved(config: DeepseekV3Config, matrix: Matrix, heads: int) -> Matrix:
    if config.rope_interleave:
        return matrix
    return matrix[interleaving_order(matrix.shape[0], heads, config.rope_width)]
