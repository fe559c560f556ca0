"""What the host does for a GPU's step, counted. `benchmarks/host_time.py` times the same steps."""

import sys
from collections import Counter
from contextlib import contextmanager, nullcontext
from unittest.mock import Mock

import pytest
import torch

from benchmarks.host_time import BIASED, PENALISED, PLAIN, Case, Replica, stubbed_runner
from splitserve.config import EngineConfig
from splitserve.engine.sampling_params import SampleRequest
from splitserve.engine.step import Chunk
from splitserve.executor.batches import shape_of
from splitserve.kernels.gpu.launch import KernelLauncher
from splitserve.kernels.gpu.runtime import CudaRuntime

STREAMS = 4
SAMPLE = SampleRequest(PLAIN, 0, 0, [])


def work_of_a_round(case, monkeypatch):
    """Both ranks' work, once they know the streams. Every step overlaps the one before."""
    replica = Replica(case)
    work = Counter()
    from_numpy = torch.from_numpy

    def count_upload(array):
        work["uploaded numbers"] += array.size
        return from_numpy(array)

    def count_line(frame, event, argument):
        work["lines of Python"] += 1
        return count_line

    def trace_our_code(frame, event, argument):
        return count_line if frame.f_globals["__name__"].startswith("splitserve.") else None

    with monkeypatch.context() as patch:
        patch.setattr(torch, "from_numpy", count_upload)
        previous_trace = sys.gettrace()
        sys.settrace(trace_our_code)
        try:
            work["message bytes"] = replica.run_round().message_bytes
        finally:
            sys.settrace(previous_trace)
    return work


@pytest.mark.parametrize("params", [PLAIN, PENALISED, BIASED], ids=["plain", "penalised", "biased"])
def test_a_steps_work_does_not_grow_with_the_context(params, monkeypatch):
    short = work_of_a_round(Case("short", STREAMS, 256, params), monkeypatch)
    long = work_of_a_round(Case("long", STREAMS, 8192, params), monkeypatch)
    for kind in ("uploaded numbers", "lines of Python", "message bytes"):
        # Larger block ids take a few more bytes to pickle.
        assert 0 < long[kind] <= 1.02 * short[kind], kind


@pytest.mark.parametrize(
    ("prompt_tokens", "start", "is_replayed"),
    [(10, 0, True), (32, 100_000, True), (32, 160_000, False), (40, 0, False)],
)
def test_a_prompt_on_one_replica_takes_all_replicas_the_same_way(prompt_tokens, start, is_replayed):
    """The replicas are given one shape: that of the busiest, as they would agree on it."""
    runner = stubbed_runner(EngineConfig(max_num_seqs=STREAMS), context=163_840)
    runner.model.forward = Mock(return_value=None)
    stream = Chunk([1], 5, [0], SAMPLE)
    prompt = Chunk([1] * prompt_tokens, start, [0] * 10_240, SAMPLE)
    replicas = [[stream, prompt], [stream], []]
    for chunks in replicas:
        runner.run(chunks, shape_of(replicas[0]))
    assert runner.model.forward.call_count == (0 if is_replayed else len(replicas))


def test_on_rocm_the_warm_ups_collectives_are_retired_before_a_capture(monkeypatch):
    events = []

    @contextmanager
    def graph(*arguments, **keywords):
        events.append("begin capture")
        yield
        events.append("end capture")

    cuda = Mock(graph=graph, stream=nullcontext, synchronize=lambda device: events.append("wait"))
    monkeypatch.setattr(torch, "cuda", cuda)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    clock = Mock(sleep=lambda seconds: events.append("sleep"))
    monkeypatch.setattr("splitserve.kernels.gpu.runtime.time", clock)
    runtime = CudaRuntime(torch.device("cuda", 0), KernelLauncher(), sampling_kernel=Mock())
    runtime.capture(lambda: events.append("work"))
    assert events == ["work", "wait", "sleep", "begin capture", "work", "end capture"]
