"""The load generator: its inputs, its counting, and whole runs."""

import asyncio
import json
import statistics

import pytest
from aiohttp import test_utils, web

from splitserve.bench.datasets import read_sharegpt, read_trace
from splitserve.bench.load import Outcome, Server, run_load
from splitserve.bench.plot import label
from splitserve.bench.report import Goals, summarize
from splitserve.bench.workloads import Lane, Request, Workload
from splitserve.errors import UserError
from tests.support.cluster import run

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
    lines = "\n\n".join(json.dumps(record, ensure_ascii=False) for record in records) + "\n\n"
    text = json.dumps(records, indent=1) if form == "array" else lines
    path.write_text(text, "utf-8-sig", newline="\r\n")
    return path


@pytest.mark.parametrize("form", ["lines", "array"])
def test_files_load_as_people_save_them_and_a_bad_record_is_named_by_line(tmp_path, form):
    path = tmp_path / "file"
    assert [a.seconds for a in read_trace(save(path, TRACE, form))] == [1, 3]
    assert read_sharegpt(save(path, CHATS, form)) == [("狐 [?]", "a fox")]
    for read, records in [(read_trace, TRACE), (read_sharegpt, CHATS)]:
        lines = save(path, [*records, "bad"], form).read_text().split("\n")
        with pytest.raises(UserError, match=f"line {1 + ['bad' in x for x in lines].index(True)}:"):
            read(path)


def test_a_scaled_trace_keeps_its_shared_prefixes(tmp_path):
    file = save(tmp_path / "trace", TRACE)
    (lane,) = Workload("mooncake", file, time_scale=0.5, length_scale=1 / 32).lanes()
    first, second = lane.requests
    assert [(len(r.prompt), r.output_tokens, r.at) for r in (first, second)] == [
        (34, 2, 0),
        (31, 3, 1),
    ]
    assert first.prompt[:16] == second.prompt[:16] and first.prompt[16] != second.prompt[16]


def test_arrivals_are_poisson_and_the_mixed_load_is_as_documented():
    (lane,) = Workload(requests=4000, rate=10, input_len=1).lanes()
    times = [request.at for request in lane.requests]
    gaps = list(map(float.__sub__, times[1:], times))
    assert [statistics.fmean(gaps), statistics.stdev(gaps)] == pytest.approx([0.1] * 2, rel=0.06)
    chats, long = Workload("mixed").lanes()
    chat = next(iter(chats.requests))
    assert (chats.concurrency, len(chat.prompt), chat.output_tokens) == (12, 32, 128)
    assert [(r.at, len(r.prompt)) for r in long.requests] == [(t, 2048) for t in (10, 30, 50, 70)]


def test_the_figures_follow_from_the_times():
    quick, slow = Outcome("", 0, [1, 2, 3], 10, 5, 5), Outcome("", 0, [3, 7], 10, 2)
    figures = summarize([quick, slow, Outcome("", 0, [9], 99, 99, 0, None, "cut")], 2, Goals(2000))
    rates = ["output_tokens_per_s", "requests_per_s", "goodput_per_s", "cache_hit_rate"]
    assert [figures[name] for name in rates] == [3.5, 1, 0.5, 0.25]
    medians = [
        figures[f"{name}_ms"]["median"] for name in ("first_token", "per_token", "token_gap")
    ]
    assert medians == [2000, 2250, 1000]


def test_t8_no_cut_or_failed_stream_counts_as_a_success():
    def event(finish=None, **fields):
        return json.dumps({"choices": [{"text": "a", "finish_reason": finish}]} | fields)

    streams = {
        None: [event(), event("length"), "[DONE]"],
        "cut short": [event(), event("length")],
        "was cut": [event(), "[DONE]"],
        "an error in the stream": [event(), '{"error": {"message": "no"}}', "[DONE]"],
        "'abort'": [event("abort"), "[DONE]"],
        "fewer tokens": [
            event("stop", usage={"prompt_tokens": 1, "completion_tokens": 1}),
            "[DONE]",
        ],
        "than asked": [event("stop"), "[DONE]"],
        "malformed": ["{"],
        "connection failed": [event()],
        "--timeout": [event()],
        "HTTP 429": [],
    }

    async def answer(request):
        cause, events = list(streams.items())[(await request.json())["prompt"][0]]
        response = web.StreamResponse(status=200 if events else 429)
        await response.prepare(request)
        await response.write("".join(f"data: {data}\r\n\r\n" for data in events).encode())
        if cause == "connection failed":
            request.transport.abort()
        await asyncio.sleep(9 * (cause == "--timeout"))
        return response

    async def load():
        app = web.Application()
        app.router.add_post("/v1/completions", answer)
        async with test_utils.TestServer(app) as mock:
            lane = Lane([Request([i], 2, 0) for i in range(len(streams))], 1)
            return await run_load(Server(str(mock.make_url("/v1")), "m", timeout=2), [lane], None)

    (good, *bad), seconds = asyncio.run(load())
    assert all(cause in o.failure for cause, o in zip(list(streams)[1:], bad, strict=True))
    assert bad[-1].sent_at == good.sent_at  # its wait for a place counts
    figures = summarize([good, *bad], seconds, Goals())
    assert (figures["sent"], figures["succeeded"], sum(figures["failures"].values())) == (11, 1, 10)


def test_a_sweep_of_a_real_cluster_is_saved_and_plotted(cluster, tmp_path):
    report, picture = tmp_path / "runs.json", tmp_path / "runs.png"
    common = ["bench", "serve", "--url", cluster.url, "--requests=6", "--output-len=4"]
    shared = ["--workload=shared-prefix", "--prefixes=1", "--prefix-len=96", "--input-len=32"]
    result = run(*common, *shared, "--vocab-size=400", "--rate=20,40", "--output", report)
    assert result.returncode == 0 and "6 sent, 6 succeeded, 0 failed" in result.stdout
    hits = [one["cache_hit_rate"] for one in json.loads(report.read_text())["runs"]]
    assert hits == [5 * 96 / (6 * 128)] * 2
    assert run("bench", "plot", report, "--output", picture).returncode == 0
    assert picture.read_bytes().startswith(b"\x89PNG")

    chats = run(*common, "--workload=sharegpt", "--file", save(tmp_path / "c", CHATS), "--json")
    assert json.loads(chats.stdout)["runs"][0]["succeeded"] == 6
    refused = run(*common)  # its token ids are beyond this vocabulary
    assert refused.returncode == 1 and "6 failed" in refused.stdout and "400" in refused.stdout


def test_a_plot_merges_only_repeats():
    runs = [
        {"name": "a", "workload": {"seed": i, "concurrency": n}} for i, n in enumerate([1, 1, 4])
    ]
    assert [label(one, runs) for one in runs] == ["a, concurrency 1"] * 2 + ["a, concurrency 4"]
