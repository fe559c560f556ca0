"""Hyper-connections: the residual is several streams, which each sublayer reads and rewrites."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from splitserve.distributed.expert_exchange import ExpertExchange
from splitserve.kvcache.storage import KvCache
from splitserve.models.batch import Batch
from splitserve.models.build_context import BuildContext
from splitserve.models.decoder import Attention, Layer
from splitserve.models.deepseek_v4.config import DeepseekV4Config


class Mixer:
    """It works in float32, as in training."""

    def __init__(self, build: BuildContext, prefix: str) -> None:
        assert isinstance(build.config, DeepseekV4Config)
        self._config, self._kernels = build.config, build.kernels
        self._weight, self._base, scales = (
            build.vector(prefix + n) for n in ("fn", "base", "scale")
        )
        self._streams = streams = build.config.hc_mult
        sizes = [streams, streams, streams * streams]
        self._scales = torch.cat(
            [x.expand(n) for x, n in zip(scales.split(1), sizes, strict=False)]
        )

    def read(self, residual: Tensor) -> tuple[Tensor, Tensor]:
        """The sublayer's input, and the weights for `write`."""
        wide, config = residual.float(), self._config
        normal = functional.rms_norm(wide, wide.shape[1:], None, config.rms_norm_eps)
        mixes = torch.addcmul(self._base, functional.linear(normal, self._weight), self._scales)
        shares = mixes[:, : self._streams, None].sigmoid() + config.hc_eps
        x = (shares * wide.unflatten(1, (self._streams, -1))).sum(1)
        return x.to(residual.dtype), mixes[:, self._streams :]

    def write(self, residual: Tensor, mixes: Tensor, update: Tensor) -> None:
        count, config = self._streams, self._config
        streams = residual.unflatten(1, (count, -1))
        blend = mixes[:, count:].unflatten(1, (count, count)).softmax(2) + config.hc_eps
        self._kernels.sinkhorn(blend, config.hc_sinkhorn_iters, config.hc_eps)
        gains = 2 * mixes[:, :count, None].sigmoid()
        streams.copy_(
            torch.baddbmm(gains * update[:, None], blend.transpose(1, 2), streams.float())
        )


class HyperLayer(Layer):
    def __init__(
        self, build: BuildContext, index: int, exchange: ExpertExchange | None, attention: Attention
    ) -> None:
        super().__init__(build, index, exchange, attention)
        self._attention_mixer = Mixer(build, f"model.layers.{index}.attn_hc.")
        self._feed_forward_mixer = Mixer(build, f"model.layers.{index}.ffn_hc.")

    def begin(
        self, residual: Tensor, update: Tensor | None, where: Any, cache: KvCache, batch: Batch
    ) -> Any:
        x, mixes = self._attention_mixer.read(residual)
        return super().begin(x, None, where, cache, batch), mixes

    def finish(self, residual: Tensor, begun: Any, cache: KvCache, batch: Batch) -> None:
        queries, mixes = begun
        update = self._whole(self.attention.attend(queries, cache, batch))
        self._attention_mixer.write(residual, mixes, update)
        x, mixes = self._feed_forward_mixer.read(residual)
        x = self.kernels.rms_norm(x, self.feed_forward_norm, self.config.rms_norm_eps)
        self._feed_forward_mixer.write(residual, mixes, self._whole(self.feed_forward(x, batch)))
