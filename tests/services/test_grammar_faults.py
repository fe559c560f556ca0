"""A grammar that is slow, or that fails, affects only its own request."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import tokenizers

from splitserve.decode import guide
from splitserve.errors import InvalidRequestError
from tests.support.client import random_prompt
from tests.support.harness import Harness
from tests.support.harness.text import text_files

ANSWER = "the quick brown fox jumps over the lazy dog"
GUIDED = {
    "messages": [{"role": "user", "content": "?"}],
    "response_format": {
        "type": "json_schema",
        "json_schema": {"name": "answer", "schema": {"const": ANSWER}},
    },
}


@pytest.fixture(scope="module")
def harness():
    with Harness() as running:
        running.add_workers("prefill", "decode")
        yield running


def ask_guided(harness):
    return harness.http.post("/v1/chat/completions", json=GUIDED)


def answer_of(response):
    return json.loads(response.json()["choices"][0]["message"]["content"])


def before_mask(monkeypatch, number, action):
    """Calls `action` before the mask of that number, counting from 0."""
    allowed_after = guide.AnswerGuide.allowed_after
    masks = []

    def disturbed(self, new_tokens):
        if len(masks) == number:
            action()
        masks.append(allowed_after(self, new_tokens))
        return masks[-1]

    monkeypatch.setattr(guide.AnswerGuide, "allowed_after", disturbed)


@pytest.mark.parametrize("number", [0, 3])
def test_others_are_served_while_a_mask_is_being_made(harness, monkeypatch, number):
    is_waiting = threading.Event()
    may_go_on = threading.Event()

    def wait():
        is_waiting.set()
        assert may_go_on.wait(60)

    before_mask(monkeypatch, number, wait)
    with ThreadPoolExecutor(1) as thread:
        guided = thread.submit(ask_guided, harness)
        assert is_waiting.wait(60)
        harness.matches(random_prompt(70, seed=number), max_tokens=20)
        assert not guided.done()
        may_go_on.set()
        assert answer_of(guided.result()) == ANSWER


@pytest.mark.parametrize("number", [0, 3])
@pytest.mark.parametrize(
    ("error", "status"), [(InvalidRequestError("too hard"), 400), (RuntimeError("too hard"), 500)]
)
def test_a_mask_that_raises_fails_only_its_request(harness, monkeypatch, number, error, status):
    def fail():
        raise error

    before_mask(monkeypatch, number, fail)
    prompt = random_prompt(70, seed=status)
    refusals = []

    def ask_midway(event_count):
        if event_count == 1:
            refusals.append(ask_guided(harness))

    with harness.slow_steps():
        bystander = harness.stream(prompt, ask_midway, max_tokens=20)
    harness.check_logprobs(prompt, bystander)
    assert bystander["splitserve"]["failovers"] == 0
    assert refusals[0].status_code == status
    assert "too hard" in refusals[0].text
    harness.wait_until_clean()


def test_the_first_grammar_builds_no_tokenizer_while_streams_may_be_open(monkeypatch):
    with Harness() as harness:
        harness.add_worker("decode")
        monkeypatch.delattr(guide, "LLTokenizer")
        assert answer_of(ask_guided(harness)) == ANSWER


def test_a_tokenizer_that_takes_no_grammar_still_serves_other_requests():
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "<eos>": 1}, "?"))
    with Harness(text=replace(text_files(), tokenizer_json=backend.to_str())) as harness:
        harness.add_worker("decode")
        refusal = ask_guided(harness)
        assert refusal.status_code == 400
        assert "takes no grammar" in refusal.text
        assert harness.complete([0, 0], max_tokens=5)["usage"]["completion_tokens"] == 5
