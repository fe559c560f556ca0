"""What a request's answers have in common. A decode worker checks and converts it once."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from splitserve.decode.messages import sampling_params
from splitserve.decode.token_filter import TokenRules
from splitserve.engine.sampling_params import SamplingParams
from splitserve.kvcache.blocks import BlockHashes
from splitserve.rpc.validation import check_fits, check_sampling
from splitserve.v1.decode_pb2 import DecodeRequest, Guidance
from splitserve.v1.registry_pb2 import ReplicaInfo


@dataclass(frozen=True)
class SharedFields:
    prompt: list[int]
    cache_salt: str
    # These are the prompt's hashes. Each answer goes on from a copy.
    hashes: BlockHashes
    # Each answer replaces the seed and `max_tokens` with its own.
    sampling: SamplingParams
    guidance: Guidance
    token_rules: TokenRules | None

    @classmethod
    def read(
        cls, replica: ReplicaInfo, new_hashes: Callable[[str], BlockHashes], fields: DecodeRequest
    ) -> Self:
        check_sampling(fields.sampling, replica.vocab_size)
        check_fits(replica, fields.prompt, fields.sampling.max_tokens)
        prompt = list(fields.prompt)
        hashes = new_hashes(fields.cache_salt)
        hashes.of(prompt)
        guidance = fields.guidance
        has_rules = guidance.allowed_tokens or guidance.banned_sequences
        rules = TokenRules(guidance, replica.vocab_size) if has_rules else None
        sampling = sampling_params(fields.sampling)
        return cls(prompt, fields.cache_salt, hashes, sampling, guidance, rules)
