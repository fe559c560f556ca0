"""Mooncake's conversations through real workers, with 4 tokens for each of its 512-token blocks."""

import functools
from concurrent.futures import ThreadPoolExecutor

import pytest

from splitserve.bench.datasets import read_trace
from splitserve.bench.routing import pooled_hits
from tests.support.checkpoints import EOS, make_checkpoint
from tests.support.client import cached_tokens
from tests.support.site import TRACE, Site

PREFILL_WORKERS = 8
BLOCKS_PER_WORKER = 6000
BLOCK_TOKENS = 4
CLIENTS = 8
DIGIT_BASE = 300
WORKER_FLAGS = [
    f"--block-size={BLOCK_TOKENS}",
    f"--kv-cache-tokens={BLOCKS_PER_WORKER * BLOCK_TOKENS}",
    "--local-prefill-tokens=0",
]


def prompt_of(arrival):
    """Spells each of the trace's block ids out in digits, with one token for each digit."""
    tokens = []
    for block in arrival.blocks:
        digits = [int(block) // DIGIT_BASE**place % DIGIT_BASE for place in range(BLOCK_TOKENS)]
        tokens += [EOS + 1 + digit for digit in digits]
    # A prompt's last token is never cached, so one more follows the blocks.
    return [*tokens, 5]


def blocks_hit(folder, model, trace, policy):
    """Decode's own cache is left out, so that only the routing among prefill workers counts."""
    router_flags = ["--routing-policy", policy]
    with (
        Site(folder, model, router_flags=router_flags, worker_flags=WORKER_FLAGS) as site,
        ThreadPoolExecutor(CLIENTS) as clients,
    ):
        site.add_workers("decode", *["prefill"] * PREFILL_WORKERS)
        ask = functools.partial(site.complete, max_tokens=1, logprobs=None)
        replies = list(clients.map(ask, map(prompt_of, trace)))
        hit_tokens = site.counter("prefill", "hit_tokens")
    assert sum(map(cached_tokens, replies)) >= hit_tokens
    return hit_tokens / BLOCK_TOKENS


@pytest.mark.slow
@pytest.mark.skipif(not TRACE.exists(), reason="needs the Mooncake trace in ../shared/data")
def test_real_workers_get_nine_tenths_of_a_pooled_caches_hits_and_twice_round_robins(tmp_path):
    trace = read_trace(TRACE)[:6000]
    model = make_checkpoint(tmp_path / "model", num_hidden_layers=1)
    hits = {
        policy: blocks_hit(tmp_path / policy, model, trace, policy)
        for policy in ("cache-aware", "round-robin")
    }
    pooled = pooled_hits(trace, PREFILL_WORKERS * BLOCKS_PER_WORKER)
    print({policy: f"{count / pooled:.1%} of pooled" for policy, count in hits.items()})
    assert hits["cache-aware"] >= max(0.9 * pooled, 2 * hits["round-robin"])


@pytest.mark.slow
@pytest.mark.skipif(not TRACE.exists(), reason="needs the Mooncake trace in ../shared/data")
@pytest.mark.parametrize(("has_disk", "least", "most"), [(False, 0.15, 0.19), (True, 0.34, 0.367)])
def test_a_disk_tier_doubles_the_hits_of_8000_blocks_of_memory(tmp_path, has_disk, least, most):
    trace = read_trace(TRACE)
    model = make_checkpoint(tmp_path / "model", num_hidden_layers=1)
    flags = [f"--block-size={BLOCK_TOKENS}", "--local-prefill-tokens=auto"]
    flags += [f"--kv-cache-tokens={8000 // 4 * BLOCK_TOKENS}"]
    flags += [f"--disk-cache={tmp_path / 'cache'}"] if has_disk else []
    with Site(tmp_path, model, worker_flags=flags) as site, ThreadPoolExecutor(CLIENTS) as clients:
        site.add_workers(*["decode"] * 4)
        ask = functools.partial(site.complete, max_tokens=1, logprobs=None)
        hit_tokens = sum(map(cached_tokens, clients.map(ask, map(prompt_of, trace))))
        print(site.status()["prefix_cache"])
    share = hit_tokens / BLOCK_TOKENS / sum(len(arrival.blocks) for arrival in trace)
    print(f"{share:.1%} of the trace's blocks were hits")
    assert least <= share <= most
