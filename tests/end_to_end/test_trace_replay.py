"""Mooncake's conversations through real workers, with 4 tokens for each of its 512-token blocks."""

import functools
from concurrent.futures import ThreadPoolExecutor

import pytest

from splitserve.bench.datasets import read_trace
from splitserve.bench.routing import pooled_hits
from tests.support.checkpoints import make_checkpoint
from tests.support.cluster import cached_tokens
from tests.support.site import TRACE, Site

WORKERS, BLOCKS, BLOCK_TOKENS, CLIENTS = 8, 6000, 4, 8


def tokens_of(arrival):
    digits = [
        2 + int(block) // 300**i % 300 for block in arrival.blocks for i in range(BLOCK_TOKENS)
    ]
    return [*digits, 5]


@pytest.mark.slow
@pytest.mark.skipif(not TRACE.exists(), reason="needs the Mooncake trace in ../shared/data")
def test_real_workers_get_nine_tenths_of_a_pooled_caches_hits_and_twice_round_robins(tmp_path):
    trace, hits = read_trace(TRACE)[:6000], {}
    model = make_checkpoint(tmp_path / "model", num_hidden_layers=1)
    flags = [
        f"--block-size={BLOCK_TOKENS}",
        f"--kv-cache-tokens={BLOCKS * BLOCK_TOKENS}",
        "--local-prefill-tokens=0",
    ]
    for policy in ("cache-aware", "round-robin"):
        with (
            Site(tmp_path / policy, model, 1, ["--routing-policy", policy], flags) as site,
            ThreadPoolExecutor(CLIENTS) as clients,
        ):
            site.add_workers("decode", *["prefill"] * WORKERS)
            ask = functools.partial(site.complete, max_tokens=1, logprobs=None)
            replies = list(clients.map(ask, map(tokens_of, trace)))
            # Decode's own cache is left out, so that only the routing among prefill workers counts.
            hits[policy] = site.counter("prefill", "hit_tokens") / BLOCK_TOKENS
            assert sum(map(cached_tokens, replies)) >= hits[policy] * BLOCK_TOKENS
    pooled = pooled_hits(trace, WORKERS * BLOCKS)
    print({policy: f"{count / pooled:.1%} of pooled" for policy, count in hits.items()})
    assert hits["cache-aware"] >= max(0.9 * pooled, 2 * hits["round-robin"])
