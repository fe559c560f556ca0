"""Tells which weights a worker holds, so that no answer comes from two sets of them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

from splitserve.v1.registry_pb2 import ReplicaInfo


@dataclass(frozen=True)
class Weights:
    # This is empty if the worker sends none.
    fingerprint: str = ""
    signature: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, info: ReplicaInfo) -> Self:
        return cls(info.fingerprint, dict(info.signature))

    def are_held_by(self, info: ReplicaInfo) -> bool:
        """Without a fingerprint on both sides, only an equal signature shows that they are."""
        if self.fingerprint and info.fingerprint:
            return self.fingerprint == info.fingerprint
        return self.signature == dict(info.signature)
