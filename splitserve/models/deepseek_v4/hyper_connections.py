"""Manifold-constrained hyper-connections (mHC).

The residual is `hc_mult` streams side by side. A sublayer reads a weighted sum of them. Then the
streams are mixed with each other, and each gets its own multiple of the sublayer's output.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from splitserve.distributed.expert_exchange import ExpertExchange
from splitserve.kvcache.storage import KvCache
from splitserve.models.batch import Batch
from splitserve.models.build_context import BuildContext
from splitserve.models.decoder import Attention, DecoderLayer
from splitserve.models.deepseek_v4.config import DeepseekV4Config


class HyperConnection:
    """Connects one sublayer to the residual's n streams. It works in float32, as in training.

    One projection of the residual gives each token three sets of weights: n "pre" weights for
    reading, n "post" weights for the sublayer's output, and an n by n matrix to mix the streams.
    The connection before the model's head only reads, so it has only the first set.
    """

    def __init__(self, build: BuildContext, prefix: str) -> None:
        assert isinstance(build.config, DeepseekV4Config)
        self._config = build.config
        self._kernels = build.kernels
        self._streams = build.config.hc_mult
        self._projection = build.vector(f"{prefix}fn")
        self._bias = build.vector(f"{prefix}base")
        # Each set has one scale, which is repeated here for each of its weights.
        scales = build.vector(f"{prefix}scale").split(1)
        set_sizes = [self._streams, self._streams, self._streams**2]
        self._scales = torch.cat(
            [scale.expand(size) for scale, size in zip(scales, set_sizes, strict=False)]
        )

    def read(self, residual: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the sublayer's input, and the logits of the weights that `write` needs."""
        config = self._config
        count = self._streams
        wide = residual.float()
        normalised = functional.rms_norm(wide, wide.shape[1:], None, config.rms_norm_eps)
        logits = torch.addcmul(
            self._bias, functional.linear(normalised, self._projection), self._scales
        )
        pre = logits[:, :count, None].sigmoid() + config.hc_eps
        x = (pre * wide.unflatten(1, (count, -1))).sum(1)
        return x.to(residual.dtype), logits[:, count:]

    def write(self, residual: Tensor, logits: Tensor, update: Tensor) -> None:
        """Mixes the residual's streams in place, and adds the sublayer's output to them."""
        config = self._config
        count = self._streams
        streams = residual.unflatten(1, (count, -1))
        # Sinkhorn's iteration makes the matrix doubly stochastic, which is mHC's constraint.
        mixing = logits[:, count:].unflatten(1, (count, count)).softmax(2) + config.hc_eps
        self._kernels.sinkhorn(mixing, config.hc_sinkhorn_iters, config.hc_eps)
        post = 2 * logits[:, :count, None].sigmoid()
        mixed = torch.baddbmm(post * update[:, None], mixing.transpose(1, 2), streams.float())
        streams.copy_(mixed)


class HyperConnectedLayer(DecoderLayer):
    """It writes to the residual itself, so it neither takes nor leaves a pending update."""

    def __init__(
        self, build: BuildContext, index: int, exchange: ExpertExchange | None, attention: Attention
    ) -> None:
        super().__init__(build, index, exchange, attention)
        self._attention_hc = HyperConnection(build, f"model.layers.{index}.attn_hc.")
        self._feed_forward_hc = HyperConnection(build, f"model.layers.{index}.ffn_hc.")

    def write_cache(
        self, residual: Tensor, update: Tensor | None, metadata: Any, cache: KvCache, batch: Batch
    ) -> Any:
        """Returns the queries together with the hyper-connection's logits."""
        x, hc_logits = self._attention_hc.read(residual)
        return super().write_cache(x, None, metadata, cache, batch), hc_logits

    def compute_update(self, residual: Tensor, queries: Any, cache: KvCache, batch: Batch) -> None:
        attention_queries, hc_logits = queries
        update = self._all_reduce(self.attention.attend(attention_queries, cache, batch))
        self._attention_hc.write(residual, hc_logits, update)

        x, hc_logits = self._feed_forward_hc.read(residual)
        normalised = self.input_norm(x, self.feed_forward_norm, self.config.rms_norm_eps)
        update = self._all_reduce(self.feed_forward(normalised, batch))
        self._feed_forward_hc.write(residual, hc_logits, update)
