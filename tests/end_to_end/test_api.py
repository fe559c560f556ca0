"""The parts of the API that depend on the real model and sampler, judged by transformers."""

import pytest

from tests.support.checkpoints import BOS, EOS, TOLERANCE
from tests.support.client import (
    cached_tokens,
    in_parallel,
    random_prompt,
    token_ids,
    transferred_tokens,
)


def test_a_streams_last_event_has_the_trace_and_its_ids_add_up(cluster):
    prompt = random_prompt(50, "stream")
    events = cluster.events(prompt)
    assert transferred_tokens(events[-1]) == 49
    streamed = [token for event in events for token in token_ids(event)]
    assert streamed == token_ids(cluster.matches(prompt))


def test_a_chat_is_its_template_with_one_bos(cluster):
    body = {
        "messages": [{"role": "user", "content": "the quick brown fox"}],
        "chat_template_kwargs": {"opening": "<think>"},
        "max_tokens": 4,
        "temperature": 0,
        "logprobs": True,
        "return_token_ids": True,
    }
    chat = cluster.http.post("/v1/chat/completions", json=body).json()
    text = "[user]the quick brown fox\n[assistant]<think>"
    ids = cluster.tokenizer.encode(text).ids
    assert ids.count(BOS) == 1
    assert chat["usage"]["prompt_tokens"] == len(ids)
    served = [entry["logprob"] for entry in chat["choices"][0]["logprobs"]["content"]]
    for prompt in (text, f"<bos>{text}", ids):
        reply = cluster.complete(prompt, max_tokens=4)
        cluster.check_logprobs(ids, reply)
        assert reply["choices"][0]["logprobs"]["token_logprobs"] == pytest.approx(served, abs=1e-4)


def test_stop_tokens_and_min_tokens(cluster):
    prompt = random_prompt(9, "stop tokens")
    tokens = token_ids(cluster.complete(prompt))
    stopped = cluster.complete(prompt, stop_token_ids=[tokens[3]])
    assert token_ids(stopped) == tokens[: tokens.index(tokens[3]) + 1]
    delayed = cluster.complete(prompt, ignore_eos=False, logit_bias={EOS: 100}, min_tokens=3)
    assert token_ids(delayed) == [*tokens[:3], EOS]


def test_sampling_fields_reach_the_sampler(cluster):
    prompt = random_prompt(9, "sampling")

    def tokens(**fields):
        return token_ids(cluster.matches(prompt, max_tokens=60, **fields))

    greedy = tokens()
    assert len(set(greedy)) < 60
    for narrowing in ({"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1}):
        assert tokens(temperature=2, **narrowing) == greedy
    for penalty in ({"presence_penalty": 2}, {"frequency_penalty": 2}, {"repetition_penalty": 9}):
        assert len(set(tokens(**penalty))) > len(set(greedy))
    assert tokens(temperature=1) != tokens(temperature=1)


def test_a_seeded_answer_does_not_depend_on_its_batch(cluster):
    prompt = random_prompt(40, "seeded")
    seeds = [-2, 0, 2**62]

    def tokens(seed):
        return token_ids(cluster.complete(prompt, temperature=1, seed=seed, max_tokens=40))

    alone = [tokens(seed) for seed in seeds]
    assert in_parallel(tokens, seeds * 3) == alone * 3
    assert alone[0] != alone[1] != alone[2]


def test_hits_are_counted_and_never_cross_a_salt(cluster):
    prompt = random_prompt(70, "salt")
    before = cluster.status()["prefix_cache"]
    replies = [cluster.matches(prompt, cache_salt=salt) for salt in "aab"]
    assert list(map(cached_tokens, replies)) == [0, 64, 0]
    assert list(map(transferred_tokens, replies)) == [69, 0, 69]
    after = cluster.status()["prefix_cache"]
    assert after["prompt_tokens"] - before["prompt_tokens"] == 210
    assert after["hit_tokens"] - before["hit_tokens"] == 64


@pytest.mark.parametrize("length", [1, 2, 300])
def test_echo_scores_the_prompt_as_transformers_does_even_if_it_is_cached(cluster, length):
    prompt = random_prompt(length, "echo")
    tokens = prompt + token_ids(cluster.complete(prompt, max_tokens=2))
    rows = cluster.reference_logprobs(tokens)
    expected = [float(row[token]) for row, token in zip(rows[:-1], tokens[1:], strict=True)]
    for ask, max_tokens in [(cluster.complete, 0), (cluster.complete, 2), (cluster.stream, 2)]:
        reply = ask(prompt, echo=True, max_tokens=max_tokens, n=2)
        assert reply["usage"]["completion_tokens"] == 2 * max_tokens
        assert len(reply["choices"]) == 2
        for choice in reply["choices"]:
            first, *scores = choice["logprobs"]["token_logprobs"]
            assert first is None
            assert scores == pytest.approx(expected[: length - 1 + max_tokens], abs=TOLERANCE)
