"""Hand-offs to tensor-parallel ranks, which each read a share and exchange it over Gloo."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from tests.support.client import in_parallel, random_prompt, transferred_tokens, wait_for
from tests.support.cluster import Cluster

pytestmark = pytest.mark.full

BLOCK_SIZE = 16
FLAGS = [
    "--prefill=tp=2",
    "--decode=tp=2",
    "--transport=tcp",
    "--dtype=float32",
    "--kv-cache-tokens=2048",
    "--max-num-batched-tokens=80",
    "--local-prefill-tokens=0",
]


@pytest.fixture(scope="module")
def shared_pair(checkpoints, tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("shares"), checkpoints["v3"], *FLAGS) as cluster:
        yield cluster


@pytest.fixture
def pair(shared_pair):
    pids = [worker["pids"] for worker in shared_pair.status()["workers"]]
    yield shared_pair
    shared_pair.wait_until_clean()
    assert [worker["pids"] for worker in shared_pair.status()["workers"]] == pids


def quarantined_blocks(pair):
    return pair.workers("decode")[0]["kv_blocks"]["quarantined"]


@pytest.mark.parametrize("blocks", [1, 2, 13])
def test_each_block_crosses_the_network_once(pair, blocks):
    (decode,) = pair.workers("decode")
    block_bytes = decode["ranks"][0]["kv_bytes"] // decode["kv_blocks"]["total"]
    before = pair.counter("decode", "transferred_bytes")
    with pair.fault("count-bytes"):
        reply = pair.matches(random_prompt(blocks * BLOCK_SIZE + 1, f"{blocks} blocks"))
        sent = sum(map(int, (pair.faults / "count-bytes").read_text().split()))
    assert transferred_tokens(reply) == blocks * BLOCK_SIZE
    assert sent == blocks * block_bytes
    wait_for(lambda: pair.counter("decode", "transferred_bytes") == before + sent)


def test_exchanges_run_between_the_steps_of_other_streams(pair):
    prompts = [random_prompt(40 + 30 * index, "between") for index in range(6)]
    with ThreadPoolExecutor() as threads, pair.slow_steps():
        bystander = threads.submit(pair.matches, random_prompt(20, "bystander"), max_tokens=60)
        replies = in_parallel(partial(pair.matches, max_tokens=10), prompts)
        bystander.result()
    assert list(map(transferred_tokens, replies)) == [len(prompt) - 1 for prompt in prompts]


def test_checksums_cover_the_blocks_that_a_rank_got_from_another(pair):
    before = pair.counter("decode", "checksum_failures")
    # The damaged block is the first, which rank 0 reads.
    with pair.fault("corrupt-exchange-on-decode-1"):
        assert transferred_tokens(pair.matches(random_prompt(70, "damaged"))) == 0
    wait_for(lambda: pair.counter("decode", "checksum_failures") == before + 1)


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize(
    ("work", "role"), [("checksums", "prefill"), ("checksums", "decode"), ("plan", "decode")]
)
def test_a_rank_that_raises_outside_a_step_costs_one_recompute(pair, work, role, rank):
    fault = f"fail-{work}-on-{role}-{rank}"
    with pair.fault(fault):
        reply = pair.matches(random_prompt(70, fault), request_id=fault)
    assert transferred_tokens(reply) == 0
    pair.expect(f"{fault}.* is computed here.*a rank failed in .*{work} broke")
    assert transferred_tokens(pair.matches(random_prompt(70, f"after {fault}"))) == 69


def test_blocks_stay_in_quarantine_while_another_rank_reads_and_leave_it_after(pair):
    with pair.fault("fail-plan-on-decode-0"), pair.fault("hold-bytes"):
        with pair.open_request(prompt=random_prompt(4 * BLOCK_SIZE, "held")):
            wait_for((pair.faults / "bytes-are-held").exists)
        assert wait_for(lambda: quarantined_blocks(pair)) == 4
    wait_for(lambda: quarantined_blocks(pair) == 0)
