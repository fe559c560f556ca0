"""Names what a rank would pack, so that ranks that would pack the same can share it."""

import hashlib
from pathlib import Path

import splitserve
from splitserve.checkpoint.folder import Checkpoint
from splitserve.config import WeightCacheConfig
from splitserve.kernels.runtime import SharedWeights
from splitserve.kvcache.tiers.disk_folder import default_limit
from splitserve.models.shard import ModelShard
from splitserve.planner.plan import Plan

# The code in these folders decides what is packed, and how.
_PACKING_CODE = ("checkpoint", "models", "kernels/formats", "kernels/cpu")


def shared_weights(
    config: WeightCacheConfig, plan: Plan, checkpoint: Checkpoint, shard: ModelShard
) -> SharedWeights | None:
    folder = config.folder
    if folder is None:
        return None
    coords = shard.coords
    engine_config = plan.engine_config
    # A large model's fingerprint is of samples, so a file that was written since counts as new.
    files = sorted({tensor.file for tensor in checkpoint.tensors.values()})
    identity = [
        _code_digest(),
        checkpoint.fingerprint,
        [Path(file).stat().st_mtime_ns for file in files],
        engine_config.weight_dtype(plan.config.dtype),
        engine_config.quantization,
        shard.layers,
        coords.tensor_share(plan.config.vocab_size),
        coords.expert_share(plan.config.moe_intermediate_size) if shard.experts else None,
        {layer: slots[coords.expert_group] for layer, slots in shard.experts.items()},
        coords.layout.tp,
    ]
    limit = config.weight_cache_size or default_limit(folder)
    return SharedWeights(folder, limit, repr(identity), plan.ranks[coords.rank].weight_bytes)


def _code_digest() -> str:
    package = Path(splitserve.__file__).parent
    digest = hashlib.sha256(splitserve.__version__.encode())
    for folder in _PACKING_CODE:
        for path in sorted((package / folder).rglob("*")):
            if path.suffix in (".py", ".so"):
                digest.update(path.read_bytes())
    return digest.hexdigest()
