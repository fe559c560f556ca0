"""The load generator: its inputs, its counting, and whole runs."""

import asyncio
import json
import statistics
from itertools import pairwise

import pytest
from aiohttp import test_utils, web

from splitserve.bench.datasets import read_sharegpt, read_trace
from splitserve.bench.load import RequestResult, TargetServer, run_load
from splitserve.bench.plot import label
from splitserve.bench.report import LatencyLimits, summarize
from splitserve.bench.workloads import Lane, Request, Workload
from splitserve.errors import UserError
from tests.support.cluster import run
from tests.support.command_line import run_in_process
from tests.support.harness import Harness

TRACE = [
    {"timestamp": 1000, "input_length": 1100, "output_length": 64, "hash_ids": [1, 2, 3]},
    {"timestamp": 3000, "input_length": 1000, "output_length": 96, "hash_ids": [1, 4]},
]
CHATS = [
    {
        "conversations": [
            {"from": "human", "value": "狐 [?]\u2028"},
            {"from": "gpt", "value": "a fox"},
        ]
    },
    {"conversations": []},
]


def save(path, records, form="lines"):
    """Saves records as an editor on Windows might: with a BOM, CRLF and empty lines."""
    if form == "array":
        text = json.dumps(records, indent=1)
    else:
        text = "".join(json.dumps(record, ensure_ascii=False) + "\n\n" for record in records)
    path.write_text(text, "utf-8-sig", newline="\r\n")
    return path


@pytest.mark.parametrize("form", ["lines", "array"])
def test_files_load_as_people_save_them(tmp_path, form):
    trace = read_trace(save(tmp_path / "trace", TRACE, form))
    assert [arrival.seconds for arrival in trace] == [1, 3]
    assert read_sharegpt(save(tmp_path / "chats", CHATS, form)) == [("狐 [?]", "a fox")]


@pytest.mark.parametrize("form", ["lines", "array"])
@pytest.mark.parametrize(("read", "records"), [(read_trace, TRACE), (read_sharegpt, CHATS)])
def test_a_bad_record_is_named_by_its_line(tmp_path, read, records, form):
    path = save(tmp_path / "file", [*records, "bad"], form)
    lines = path.read_text().split("\n")
    (bad_line,) = [number for number, line in enumerate(lines, start=1) if "bad" in line]
    with pytest.raises(UserError, match=f"line {bad_line}:"):
        read(path)


def test_sharegpt_speakers_have_any_case_and_lost_messages_are_skipped_and_counted(
    tmp_path, caplog
):
    conversations = [
        [("HUMAN", "one?"), ("GPT", "1")],
        [("human", "two?"), ("gpt", None)],
        [("system", "Count."), ("User", "three"), ("User", "three?"), ("Assistant", "3")],
    ]
    records = [
        {"conversations": [{"from": speaker, "value": text} for speaker, text in turns]}
        for turns in conversations
    ]
    path = save(tmp_path / "chats", [*records, {"conversations": None}])
    assert read_sharegpt(path) == [("one?", "1"), ("three?", "3")]
    assert "Skipping 2 of the 4 conversations" in caplog.text


def test_a_scaled_trace_keeps_its_shared_prefixes(tmp_path):
    file = save(tmp_path / "trace", TRACE)
    (lane,) = Workload("mooncake", file, time_scale=0.5, length_scale=1 / 32).lanes()
    first, second = lane.requests
    assert (len(first.prompt), first.output_tokens, first.at) == (34, 2, 0)
    assert (len(second.prompt), second.output_tokens, second.at) == (31, 3, 1)
    # The two share their first block, which is 16 tokens at this scale.
    assert first.prompt[:16] == second.prompt[:16]
    assert first.prompt[16] != second.prompt[16]


def test_arrivals_at_a_rate_are_poisson():
    (lane,) = Workload(requests=4000, rate=10, input_len=1).lanes()
    gaps = [later.at - earlier.at for earlier, later in pairwise(lane.requests)]
    assert statistics.fmean(gaps) == pytest.approx(0.1, rel=0.06)
    assert statistics.stdev(gaps) == pytest.approx(0.1, rel=0.06)


def test_the_mixed_workload_is_as_documented():
    chats, long_prompts = Workload("mixed").lanes()
    chat = next(iter(chats.requests))
    assert (chats.concurrency, len(chat.prompt), chat.output_tokens) == (12, 32, 128)
    assert [request.at for request in long_prompts.requests] == [10, 30, 50, 70]
    assert {len(request.prompt) for request in long_prompts.requests} == {2048}


def test_the_figures_follow_from_the_times():
    quick = RequestResult("", 0, [1, 2, 3], prompt_tokens=10, output_tokens=5, cached_tokens=5)
    slow = RequestResult("", 0, [3, 7], prompt_tokens=10, output_tokens=2)
    failed = RequestResult("", 0, [9], prompt_tokens=99, output_tokens=99, failure="cut")
    figures = summarize([quick, slow, failed], 2, LatencyLimits(first_token_ms=2000))
    assert figures["output_tokens_per_s"] == 3.5
    assert figures["requests_per_s"] == 1
    assert figures["goodput_per_s"] == 0.5
    assert figures["cache_hit_rate"] == 0.25
    assert figures["first_token_ms"]["median"] == 2000
    assert figures["per_token_ms"]["median"] == 2250
    assert figures["token_gap_ms"]["median"] == 1000


def event(finish_reason=None, **fields):
    return json.dumps({"choices": [{"text": "a", "finish_reason": finish_reason}]} | fields)


# Each is a part of the failure's message, with the events that the mock server sends to cause it.
# The first stream is a good one.
STREAMS = [
    (None, [event(), event("length"), "[DONE]"]),
    ("cut short", [event(), event("length")]),
    ("cut short", [event(), "[DONE]"]),
    ("an error in the stream", [event(), '{"error": {"message": "no"}}', "[DONE]"]),
    ("'abort'", [event("abort"), "[DONE]"]),
    ("fewer tokens", [event("stop", usage={"prompt_tokens": 1, "completion_tokens": 1}), "[DONE]"]),
    ("fewer tokens", [event("stop"), "[DONE]"]),
    ("malformed", ["{"]),
    ("connection failed", [event()]),
    ("--timeout", [event()]),
    ("HTTP 429", []),
]


async def answer_with_stream(request):
    """The prompt's one token is the index of the stream to send."""
    (index,) = (await request.json())["prompt"]
    failure, events = STREAMS[index]
    response = web.StreamResponse(status=200 if events else 429)
    await response.prepare(request)
    await response.write("".join(f"data: {data}\r\n\r\n" for data in events).encode())
    if failure == "connection failed":
        request.transport.abort()
    if failure == "--timeout":
        await asyncio.sleep(9)
    return response


async def send_to_mock(requests):
    app = web.Application()
    app.router.add_post("/v1/completions", answer_with_stream)
    async with test_utils.TestServer(app) as mock:
        server = TargetServer(str(mock.make_url("/v1")), model="mock", timeout=2)
        return await run_load(server, [Lane(requests, concurrency=1)], None)


def test_no_cut_or_failed_stream_counts_as_a_success():
    requests = [Request([index], output_tokens=2, at=0) for index in range(len(STREAMS))]
    results, seconds = asyncio.run(send_to_mock(requests))
    for result, (failure, _) in zip(results[1:], STREAMS[1:], strict=True):
        assert failure in result.failure
    # All were due at the start, so the last one's wait for its turn counts as latency.
    assert results[-1].sent_at == results[0].sent_at

    figures = summarize(results, seconds, LatencyLimits())
    assert figures["sent"] == 11
    assert figures["succeeded"] == 1
    assert sum(figures["failures"].values()) == 10


def test_an_agent_resends_its_history_and_the_models_answer():
    flags = ["--workload=agent", "--requests=2", "--turns=3", "--vocab-size=400", "--json"]
    flags += ["--input-len=64", "--output-len=40", "--turn-len=24"]
    with Harness() as harness:
        harness.add_workers("prefill", "decode")
        result = run("bench", "serve", "--url", harness.url, *flags)
    (figures,) = json.loads(result.stdout)["runs"]
    assert figures["succeeded"] == 6
    assert list(figures["kinds"]) == ["first turn", "later turn"]
    # The prompts have 64, 128 and 192 tokens, and the later two find all whole blocks of history.
    assert figures["cache_hit_rate"] == (96 + 160) / (64 + 128 + 192)


def test_a_conversation_ends_if_the_server_gives_no_token_ids():
    request = Request([0], output_tokens=2, later_turns=([0],))
    (result,), _ = asyncio.run(send_to_mock([request]))
    assert "ignored return_token_ids" in result.failure


def bench_serve(cluster, *flags):
    common = ["--url", cluster.url, "--requests=6", "--output-len=4"]
    return run("bench", "serve", *common, *flags)


@pytest.mark.full
def test_a_sweep_of_a_real_cluster_is_saved_and_plotted(cluster, tmp_path):
    report = tmp_path / "runs.json"
    workload = ["--workload=shared-prefix", "--prefixes=1", "--prefix-len=96", "--input-len=32"]
    result = bench_serve(cluster, *workload, "--vocab-size=400", "--rate=20,40", "--output", report)
    assert result.returncode == 0
    assert "6 sent, 6 succeeded, 0 failed" in result.stdout

    # In each run, five of the six prompts find the prefix cached.
    hit_rate = 5 * 96 / (6 * 128)
    runs = json.loads(report.read_text())["runs"]
    assert [saved["cache_hit_rate"] for saved in runs] == [hit_rate, hit_rate]

    picture = tmp_path / "runs.png"
    assert run_in_process("bench", "plot", report, "--output", picture).returncode == 0
    assert picture.read_bytes().startswith(b"\x89PNG")


@pytest.mark.full
def test_sharegpt_questions_are_sent_as_chats(cluster, tmp_path):
    file = save(tmp_path / "chats", CHATS)
    result = bench_serve(cluster, "--workload=sharegpt", "--file", file, "--json")
    assert json.loads(result.stdout)["runs"][0]["succeeded"] == 6


@pytest.mark.full
def test_refused_requests_fail_the_command(cluster):
    # Without --vocab-size, the made-up token ids are beyond this model's vocabulary.
    result = bench_serve(cluster)
    assert result.returncode == 1
    assert "6 failed" in result.stdout
    assert "400" in result.stdout


def test_a_plot_merges_only_repeats():
    runs = [
        {"name": "a", "workload": {"seed": 0, "concurrency": 1}},
        {"name": "a", "workload": {"seed": 1, "concurrency": 1}},
        {"name": "a", "workload": {"seed": 2, "concurrency": 4}},
    ]
    labels = [label(each, runs) for each in runs]
    assert labels == ["a, concurrency 1", "a, concurrency 1", "a, concurrency 4"]
