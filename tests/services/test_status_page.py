"""The status page in Chromium, while things go wrong in the cluster behind it."""

import contextlib
import itertools
import re
from dataclasses import replace

import pytest
from playwright.sync_api import expect

from splitserve.config import RoutingConfig, Security
from tests.support.checkpoints import EOS
from tests.support.client import random_prompt, wait_for
from tests.support.harness import Harness, model
from tests.support.harness.cluster import SHORT_TIMEOUTS

pytestmark = pytest.mark.full

LAST_SEEN = r" Last seen at \d\d:\d\d:\d\d"
OUTCOMES = ["queued", "running", "finished", "cancelled", "rejected", "failed"]
# This gives the box and the colours of every piece of text that is shown.
DESCRIBE_TEXTS = """() => {
  const walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
  const texts = [];
  while (walker.nextNode()) {
    const node = walker.currentNode;
    const range = document.createRange();
    range.selectNode(node);
    let behind = node.parentElement;
    while (getComputedStyle(behind).backgroundColor === "rgba(0, 0, 0, 0)") {
      behind = behind.parentElement;
    }
    texts.push({
      text: node.data.trim(),
      boxes: [...range.getClientRects()].map((box) => box.toJSON()),
      colour: getComputedStyle(node.parentElement).color,
      background: getComputedStyle(behind).backgroundColor,
    });
  }
  return texts.filter(({ text, boxes }) => text && boxes.length);
}"""
# This plots cumulative buckets, and returns the count above each column.
PLOT_BUCKETS = """(totals) => {
  const lines = totals.map((total, i) => `gap_bucket{le="${i + 1}"} ${total}`);
  showHistogram("token-gap", lines.join("\\n"), "gap");
  return [...$("token-gap").children].map((slot) => Number(slot.title));
}"""


@pytest.fixture
def harness():
    with Harness() as running:
        yield running


@pytest.fixture
def page(browser):
    errors = []
    with browser.new_page() as opened:
        opened.on("pageerror", lambda error: errors.append(error))
        yield opened
    assert not errors


def open_ready(page, harness, *further_roles):
    workers = harness.add_workers("prefill", "decode", *further_roles)
    page.goto(harness.url)
    expect_contact(page)
    return workers


def expect_contact(page):
    expect(page.locator("#state")).to_have_text("ready")
    expect(page.locator("#problem")).to_be_hidden()
    expect(page.locator("#cluster")).to_have_css("opacity", "1")


def expect_outage(page, cause):
    expect(page.locator("#problem")).to_have_text(re.compile(re.escape(cause) + ".*" + LAST_SEEN))
    expect(page.locator("#state")).to_have_text("no contact")
    expect(page.locator("#cluster")).to_have_css("opacity", "0.55")
    expect(page.locator("#cluster")).to_have_css("filter", "grayscale(1)")
    expect(page.locator("#workers tr")).to_have_count(2)


def script_answer(page, harness, words):
    """Has the model answer the page with one token for each word, and returns that text."""
    tokens = harness.tokenizer.encode(" fox" * words, add_special_tokens=False).ids
    assert len(tokens) == words
    seed = harness.script([*tokens, EOS])
    page.route(
        "**/chat/completions",
        lambda route: route.continue_(post_data=route.request.post_data_json | {"seed": seed}),
    )
    return " fox" * words


def begin_slow_answer(page, harness):
    """The answer would take half a minute, unless the test lets the steps speed up again."""
    text = script_answer(page, harness, words=120)
    harness.shared.step_seconds = 0.25
    page.fill("#prompt", "A prompt that is worth a hand-off")
    page.dblclick("#send", delay=50)
    expect(page.locator("#answer")).to_contain_text("fox")
    return text


def test_the_weights_fingerprint_is_shown(page, harness):
    open_ready(page, harness)
    expect(page.locator("#fingerprint")).to_have_text(f"weights {model.WEIGHTS.fingerprint}")


def test_each_clusters_model_and_weights_are_shown(page):
    routing = [RoutingConfig(served_model_name=[name]) for name in ("small", "large")]
    with Harness(routers=routing) as harness:
        for router, name in zip(harness.routers, ("old", "new"), strict=True):
            harness.add_workers("decode", routers=[router], weights=model.Weights(0, name))
        page.goto(harness.url)
        expect(page.locator("#model")).to_have_text("small, large")
        expect(page.locator("#fingerprint")).to_have_text("weights old, new")


def test_a_switch_of_roles_is_listed(page, harness):
    *_, switching = open_ready(page, harness, "decode")
    harness.set_role(switching.id, "prefill").raise_for_status()
    expect(page.locator("#events")).to_contain_text(f"{switching.id} has switched to prefill.")
    row = page.locator("#workers tr", has_text=switching.id)
    expect(row.locator("[data-label=role]")).to_have_text("prefill")


def test_a_stopped_cluster_is_reported_with_the_time_last_seen(page, harness):
    open_ready(page, harness)
    harness.routers[0].kill()
    expect_outage(page, "The gateway gets no status from a router")
    harness.gateway.kill()
    expect_outage(page, "The gateway cannot be reached.")
    harness.routers[0].start()
    harness.gateway.start()
    expect_contact(page)
    expect(page.locator("#events")).to_contain_text("The cluster answers again.")


def test_a_hung_gateway_is_reported(page, harness):
    open_ready(page, harness)
    with harness.gateway.hung():
        expect_outage(page, "The cluster is not answering.")
    expect_contact(page)


@pytest.mark.parametrize(
    ("status", "cause"), [(502, "A proxy answered 502"), (200, "The reply was not the gateway's")]
)
def test_a_proxys_page_is_reported_and_not_quoted(page, harness, status, cause):
    open_ready(page, harness)
    page.route("**/status", lambda route: route.fulfill(status=status, body="<h1>nginx</h1>"))
    expect_outage(page, cause)
    assert not re.search("nginx|JSON", page.inner_text("body"))


def test_a_wrong_key_is_refused_and_a_right_one_lasts_through_a_reload(page):
    with Harness(gateway_security=Security(api_key=["right"])) as harness:
        harness.http.headers["Authorization"] = "Bearer right"
        harness.add_workers("prefill", "decode")
        for key in ("wrong", "鍵"):
            page.goto(harness.url)
            expect(page.locator("#state")).to_have_text("locked")
            expect(page.locator("#key-problem")).to_be_hidden()
            page.fill("#key", key)
            page.click("#login button")
            expect(page.locator("#key-problem")).to_have_text("That key was refused.")
        page.fill("#key", "right")
        page.click("#login button")
        expect_contact(page)
        page.reload()
        expect_contact(page)
        expect(page.locator("#login")).to_be_hidden()


def test_a_dead_worker_is_listed_and_a_missing_role_is_flagged(page, harness):
    prefill, decode, spare = open_ready(page, harness, "decode")
    latest_event = page.locator("#events li").first
    spare.kill()
    expect(latest_event).to_contain_text(f"{spare.id} is gone.")
    expect(page.locator("#state")).to_have_text("ready, but a worker is gone")
    spare.start()
    expect(latest_event).to_contain_text(f"{spare.id} has joined.")
    expect_contact(page)

    prefill.kill()
    expect(page.locator("#problem")).to_contain_text("No prefill worker is ready")
    expect(page.locator("#state")).to_have_class("warning")
    decode.kill()
    spare.kill()
    expect(page.locator("#workers tr")).to_have_count(0)
    expect(page.locator("#problem")).to_contain_text("No decode worker is ready")
    expect(page.locator("#events .bad")).to_have_count(4)
    # With no decode worker there is no longest sequence, which is not one of 0 tokens.
    expect(page.locator("#model")).to_have_text("tiny")


def test_a_worker_that_drains_and_leaves_is_no_problem(page, harness):
    _, *decodes = open_ready(page, harness, "decode")
    begin_slow_answer(page, harness)
    leaving = harness.busy_decode(decodes)
    leaving.terminate()
    expect(page.locator("#events")).to_contain_text(f"{leaving.id} is draining.")
    page.click("#stop")
    expect(page.locator("#events")).to_contain_text(f"{leaving.id} has left after draining.")
    expect_contact(page)


def test_an_answer_that_moves_says_so_and_claims_no_hand_off(page, harness):
    _, *decodes = open_ready(page, harness, "decode")
    text = begin_slow_answer(page, harness)
    lost = harness.busy_decode(decodes)
    lost.kill()
    harness.shared.step_seconds = 0
    decodes.remove(lost)
    expect(page.locator("#route")).to_have_text(re.compile(f"moved once .* {decodes[0].id}"))
    expect(page.locator("#route")).not_to_contain_text("handed")
    expect(page.locator("#answer")).to_have_text(text)


def test_an_answer_that_reaches_the_limit_has_a_notice(page, harness):
    open_ready(page, harness)
    script_answer(page, harness, words=200)
    page.click("#send")
    expect(page.locator("#notice")).to_contain_text("limit of 128 tokens")
    expect(page.locator("#answer")).to_have_text(" fox" * 128)

    text = script_answer(page, harness, words=5)
    page.click("#send")
    expect(page.locator("#answer")).to_have_text(text)
    expect(page.locator("#route")).to_contain_text("prompt tokens")
    expect(page.locator("#notice")).to_be_hidden()


@pytest.mark.parametrize("lost", ["decode", "gateway"])
def test_an_answer_that_fails_midway_keeps_its_text(page, lost):
    with Harness(timeouts=replace(SHORT_TIMEOUTS, spare_worker=0.2)) as harness:
        _, decode = open_ready(page, harness)
        begin_slow_answer(page, harness)
        (decode if lost == "decode" else harness.gateway).kill()
        expect(page.locator("#notice")).to_contain_text("The request failed.")
        expect(page.locator("#answer")).to_have_text(re.compile("^( fox)+$"))
        expect(page.locator("#send")).to_be_enabled()


def test_a_double_click_sends_once_and_stop_works_with_an_empty_box(page, harness):
    open_ready(page, harness)
    begin_slow_answer(page, harness)
    requests = harness.status()["requests"]
    assert requests["received"] == requests["running"] == 1
    page.fill("#prompt", "")
    page.click("#stop")
    expect(page.locator("#notice")).to_have_text("Stopped.")
    expect(page.locator("#cancelled")).to_have_text("1")
    expect(page.locator("#answer")).to_contain_text("fox")


def test_the_counts_add_up(page, harness):
    _, decode = open_ready(page, harness)
    harness.complete(random_prompt(5, seed=0), max_tokens=1)
    assert harness.post(random_prompt(5, seed=0), max_tokens=10**6).status_code == 400
    begin_slow_answer(page, harness)
    with decode.holding_steps(), contextlib.ExitStack() as connections:
        for seed in range(4):
            connection = harness.open_request(prompt=random_prompt(5, seed), stream=True)
            connections.callback(connection.close)
        wait_for(lambda: harness.status()["queued_requests"] == 4)
        connection.close()
        expect(page.locator("#cancelled")).to_have_text("1")
        shown = {name: int(page.inner_text(f"#{name}")) for name in OUTCOMES}
        assert list(shown.values()) == [3, 1, 1, 1, 1, 0]
        assert int(page.inner_text("#received")) == sum(shown.values())


def test_hits_are_shown_by_source(page, harness):
    open_ready(page, harness)
    for _ in range(2):
        harness.complete(random_prompt(40, seed=0), max_tokens=1)
    expect(page.locator("#hit-sources")).to_have_text(re.compile(r"^memory 40(\.0)?%$"))


def test_a_histogram_keeps_every_sample_in_the_columns_that_it_has_room_for(page, harness):
    open_ready(page, harness)
    assert page.evaluate(PLOT_BUCKETS, list(range(1, 36))) == [4] * 8 + [3]
    assert page.evaluate(PLOT_BUCKETS, [0] * 33 + [2, 5]) == [0, 2, 3]
    few = page.evaluate(PLOT_BUCKETS, [0] * 10 + [7] * 25)
    assert few[:2] == [0, 7]
    assert sum(few) == 7


def show_large_figures(page, harness):
    """Edits the cluster's real replies, as no test can send millions of requests."""
    harness.complete(random_prompt(40, seed=0), max_tokens=2)
    status = harness.status()
    status["model"]["name"] = "/models/" + "DeepSeek_V3_0324_Instruct" * 4
    status["requests"] = dict.fromkeys(status["requests"], 88_888_888)
    sources = dict.fromkeys(status["prefix_cache"]["hits"], 11_111_111)
    status["prefix_cache"] |= {"prompt_tokens": 88_888_888, "hits": sources}
    for worker, state in zip(status["workers"], ["ready", "ready", "draining"], strict=True):
        worker["state"] = state
        worker["kv_blocks"] |= {"total": 8_888_888, "cached": 4_000_000}
    status["workers"].append(status["workers"][1] | {"id": "decode-other", "state": "unready"})
    buckets = itertools.count(1)
    metrics = re.sub(
        r"(_bucket.*) \S+",
        lambda line: f"{line[1]} {next(buckets) * 8_888_888}",
        harness.http.get("/metrics").text,
    )
    page.route("**/status", lambda route: route.fulfill(json=status))
    page.route("**/metrics", lambda route: route.fulfill(body=metrics))
    expect(page.locator("#finished")).to_have_text("88,888,888")
    # Five buckets share a column.
    expect(page.locator("#token-gap")).to_contain_text("44M")


def luminance(colour):
    """The relative luminance of a CSS colour, as WCAG defines it."""
    shares = [int(part) / 255 for part in re.findall(r"\d+", colour)]
    red, green, blue = (
        share / 12.92 if share <= 0.04045 else ((share + 0.055) / 1.055) ** 2.4 for share in shares
    )
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue


def overlap(one, other):
    width = min(one["right"], other["right"]) - max(one["left"], other["left"])
    height = min(one["bottom"], other["bottom"]) - max(one["top"], other["top"])
    return width > 0.5 and height > 0.5


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_large_figures_and_a_long_name_are_readable_on_a_phone(page, harness, scheme):
    page.set_viewport_size({"width": 390, "height": 844})
    page.emulate_media(color_scheme=scheme)
    open_ready(page, harness, "decode")
    script_answer(page, harness, words=200)
    page.click("#send")
    expect(page.locator("#route")).to_contain_text("handed")
    show_large_figures(page, harness)

    assert page.evaluate("document.documentElement.scrollWidth") == 390
    texts = page.evaluate(DESCRIBE_TEXTS)
    assert [len(text["boxes"]) for text in texts if text["text"] == "88,888,888"] == [1] * 6
    boxes = [(text["text"], box) for text in texts for box in text["boxes"]]
    assert all(box["left"] >= 0 and box["right"] <= 390 for _, box in boxes)
    for (text, box), (other_text, other_box) in itertools.combinations(boxes, 2):
        assert not overlap(box, other_box), (text, other_text)
    for text in texts:
        darker, lighter = sorted(map(luminance, [text["colour"], text["background"]]))
        assert (lighter + 0.05) / (darker + 0.05) >= 4.5, text
