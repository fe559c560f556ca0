"""Counts of prompt tokens and of their hits, in the form that routers add up and share."""

from collections.abc import Mapping

from splitserve.v1.common_pb2 import HitSources
from splitserve.v1.router_pb2 import PrefixCacheCounts

# Hits in memory are whatever these leave of the total, since some peers report only the total.
_OTHER_SOURCES = ("host", "disk", "peer")
FIELDS = ("prompt_tokens", "hit_tokens", *_OTHER_SOURCES)


def counts_of(prompt_tokens: int, hit_tokens: int, sources: HitSources) -> dict[str, int]:
    others = {name: getattr(sources, name) for name in _OTHER_SOURCES}
    return {"prompt_tokens": prompt_tokens, "hit_tokens": hit_tokens} | others


def describe(counts: Mapping[str, int]) -> PrefixCacheCounts:
    others = {name: counts[name] for name in _OTHER_SOURCES}
    return PrefixCacheCounts(
        prompt_tokens=counts["prompt_tokens"],
        hit_tokens=counts["hit_tokens"],
        hits=HitSources(memory=max(0, counts["hit_tokens"] - sum(others.values())), **others),
    )
