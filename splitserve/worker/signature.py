"""A worker's signature: everything that another worker must share with it to use its blocks."""

import json
from dataclasses import asdict
from typing import NamedTuple

import xxhash

from splitserve.checkpoint.fingerprint import signature_digest
from splitserve.config import WorkerConfig
from splitserve.distributed.environment import RankEnvironment
from splitserve.distributed.world import World
from splitserve.errors import UserError
from splitserve.models.config import FIELDS_THAT_CHANGE_NO_LOGIT, ModelConfig
from splitserve.rpc.signature import PROTOCOL_VERSION, first_difference
from splitserve.worker.preflight import Preflight


class Identity(NamedTuple):
    signature: dict[str, str]
    # This names the weights to clients. It cannot join the signature, which other releases compare.
    fingerprint: str


def agree_on_identity(
    config: WorkerConfig, checked: Preflight, world: World, transport: str
) -> Identity:
    """Makes the identity, and checks that all ranks share it and every other setting."""
    plan = checked.plan
    digest, fingerprint = _hash_weights(config, checked, world)
    signature = _model_fields(checked.checkpoint.config, plan.context_length) | {
        "protocol": PROTOCOL_VERSION,
        "tokenizer": checked.text.tokenizer_hash,
        "block_size": str(plan.cache.block_size),
        "kv_cache_dtype": plan.engine_config.cache_dtype(plan.config.dtype),
        "transport": transport,
        "weights": digest,
    }
    # Releases that lack the flag compare signatures too, so the field is absent unless it is set.
    if plan.engine_config.quantization:
        signature["quantization"] = plan.engine_config.quantization
    # Version 1 laid such a block out token by token.
    if plan.cache.heads > 1:
        signature["block_layout"] = "by head"
    settings = asdict(plan.engine_config) | {
        "the weights' fingerprint": fingerprint,
        "role": config.role,
        "layout": config.layout,
        "backend": plan.backend.name,
        "expert load": xxhash.xxh3_64_hexdigest(str(sorted(checked.expert_load.items())).encode()),
    }
    everyone = world.gather(signature | {name: str(value) for name, value in settings.items()})
    for rank, theirs in enumerate(everyone):
        difference = first_difference(everyone[0], theirs)
        if difference:
            raise UserError(
                f"Rank {rank} differs from rank 0 in {difference}. "
                "Give every host the same checkpoint, flags and installation."
            )
    return Identity(signature, fingerprint)


def _model_fields(config: ModelConfig, context_length: int) -> dict[str, str]:
    """The names here are part of the protocol, which workers of other releases speak too."""
    fields = asdict(config)
    for name in FIELDS_THAT_CHANGE_NO_LOGIT:
        del fields[name]
    fields["speculative-tokens with an MTP layer"] = fields.pop("uses_mtp")
    fields["is_fp8"] = fields.pop("weight_format") == "fp8"
    fields["has_fp4_experts"] = fields.pop("expert_format") == "fp4"
    rope = fields.pop("rope_parameters")
    # Only the factors that this context length selects change the entries.
    factors = config.longrope_factors(context_length)
    rope |= {"long_factor": factors, "short_factor": factors}
    fields |= {f"rope_parameters.{name}": value for name, value in rope.items()}
    return {name: json.dumps(value) for name, value in fields.items()}


def _hash_weights(config: WorkerConfig, checked: Preflight, world: World) -> tuple[str, str]:
    """Returns the signature's digest and the fingerprint.

    One rank on each host reads the files for these. The others read only their own slices.
    """
    hashes = None
    if RankEnvironment.read(config.layout).local_rank == 0:
        hashes = (signature_digest(checked.checkpoint.tensors), checked.checkpoint.fingerprint)
    first_hashes = world.gather(hashes)[0]
    assert first_hashes is not None
    return hashes or first_hashes
