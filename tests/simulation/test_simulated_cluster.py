"""The simulator, against what queueing theory says."""

import math
import random
import statistics
from dataclasses import replace

import pytest

from splitserve.bench.datasets import read_trace
from splitserve.bench.queueing import replay_queues
from splitserve.config import EngineConfig, LatencyTargets
from splitserve.engine.costs import StepCosts
from splitserve.engine.executor import ExecutorTraits
from splitserve.errors import UserError
from splitserve.simulation.cluster import SimulatedCluster, SimulatedRequest
from splitserve.simulation.profiles import WorkerProfile
from splitserve.simulation.replica import ReplicaProfile
from splitserve.simulation.sizing import Load, poisson_requests, size_cluster
from tests.support.shared_data import shared_file

COSTS = StepCosts(step=0.01, stream_row=0.001, prompt_token=0.001)
REPLICA = ReplicaProfile(COSTS, 100_000, EngineConfig(block_size=64), ExecutorTraits())
WORKER = WorkerProfile("tp=1", devices=1, replicas=1, replica=REPLICA, max_model_len=10_000)
WORKERS = {"prefill": WORKER, "decode": WORKER}


def test_a_lone_request_takes_the_time_of_its_steps():
    cluster = SimulatedCluster([REPLICA], [REPLICA])
    cluster.run(poisson_requests(Load(1, 81, 301), count=1))
    (outcome,) = cluster.outcomes
    # The services are followed by the prompt's one step, the hand-off and a step for each token.
    assert outcome.first_token_seconds == pytest.approx(0.004 + 0.09 + 0.01 + 0.011)
    assert outcome.ended_at - outcome.first_token_at == pytest.approx(300 * 0.011)


@pytest.mark.parametrize("utilization", [0.3, 0.6])
def test_equal_prompts_wait_as_in_an_m_d_1_queue(utilization):
    seconds = COSTS.prompt_seconds(0, 900)
    free = replace(REPLICA, costs=StepCosts())
    cluster = SimulatedCluster([REPLICA], [free], always_hands_off=True)
    cluster.run(poisson_requests(Load(utilization / seconds, 901, 1), count=1000))
    mean = statistics.fmean(outcome.first_token_seconds for outcome in cluster.outcomes)
    assert mean == pytest.approx(seconds * (1 + utilization / 2 / (1 - utilization)), rel=0.12)


@pytest.mark.parametrize("seed", range(20))
def test_every_request_ends_and_no_block_is_lost(seed):
    source = random.Random(seed)
    traits = ExecutorTraits(source.choice([1, 1, 3]), supports_overlap=source.random() < 0.5)
    config = EngineConfig(block_size=16, max_num_seqs=source.choice([2, 64]))
    replica = ReplicaProfile(COSTS, source.choice([1024, 20_000]), config, traits)
    cluster = SimulatedCluster([replica] * source.randint(0, 2), [replica] * source.randint(1, 2))
    prompts = [[source.randrange(9)] * source.choice([5, 100, 700]) for _ in range(40)]
    cluster.run(
        SimulatedRequest(source.uniform(0, 8), prompt.copy, source.choice([1, 30, 300]))
        for prompt in prompts
    )
    assert len(cluster.outcomes) == 40
    assert all(each.arrived_at < each.first_token_at <= each.ended_at for each in cluster.outcomes)
    assert not any(each.cache.counts().in_use for each in cluster.replicas.values())


def test_a_sizing_meets_its_targets_in_a_whole_cluster_and_is_not_far_above_the_bare_work():
    load = Load(rate=8, input_len=400, output_len=100)
    sizing = size_cluster(WORKERS, load, LatencyTargets(1500, 25))
    assert sizing.ttft_p99_ms <= 1500
    assert sizing.itl_p99_ms <= 25
    busy_prefill_workers = load.rate * COSTS.prompt_seconds(0, 400)
    assert busy_prefill_workers < sizing.prefill_workers <= math.ceil(1.5 * busy_prefill_workers)
    # A step of 25 ms has room for 15 streams, which makes 600 tokens a second.
    assert 2 <= sizing.decode_workers <= 3

    cluster = SimulatedCluster(
        [REPLICA] * sizing.prefill_workers,
        [REPLICA] * sizing.decode_workers,
        LatencyTargets(1500, 25),
    )
    cluster.run(poisson_requests(load, count=400))
    times = sorted(outcome.first_token_seconds for outcome in cluster.outcomes)
    assert times[-5] <= 1.5
    assert cluster.token_gap_seconds(99) <= 0.025


@pytest.mark.parametrize(
    ("load", "targets", "message"),
    [
        (Load(1, 400, 10), LatencyTargets(100, None), "meets --target-ttft-ms 100"),
        (Load(1, 400, 10), LatencyTargets(None, 5), "meets --target-itl-ms 5"),
        (Load(1, 9000, 2000), LatencyTargets(), "decode worker takes 10,000 tokens"),
    ],
)
def test_a_load_that_no_number_of_workers_serves_is_refused(load, targets, message):
    with pytest.raises(UserError, match=message):
        size_cluster(WORKERS, load, targets)


@pytest.mark.full
@pytest.mark.timeout(600)
def test_on_mooncakes_trace_short_prompts_gain_much_and_long_ones_lose_little():
    trace = read_trace(shared_file("traces/conversation_trace.jsonl"))
    arrival = replay_queues(trace, workers=8, blocks=6000, load=0.8, in_arrival_order=True)
    ours = replay_queues(trace, workers=8, blocks=6000, load=0.8, in_arrival_order=False)
    assert ours.load == pytest.approx(0.8, abs=0.03)
    assert ours.short_p99 <= arrival.short_p99 / 10
    assert ours.long_p99 <= 1.5 * arrival.long_p99
