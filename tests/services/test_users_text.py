"""Users' text stays text, over HTTP and through a router, unless a flag says otherwise."""

import pytest

from splitserve.config import RoutingConfig
from tests.support.checkpoints import BOS, EOS
from tests.support.harness import Harness

QUOTE = "What does <eos> mean?"


@pytest.mark.parametrize("allowed", [False, True])
def test_a_quoted_marker_is_a_control_token_only_with_the_flag(allowed):
    with Harness(routing=RoutingConfig(allow_control_tokens=allowed)) as harness:
        harness.add_worker("decode")

        def post(path, **body):
            return harness.http.post(path, json=body).raise_for_status().json()

        for role in ("user", "tool"):
            messages = [{"role": role, "content": QUOTE}]
            tokens = post("/tokenize", messages=messages)["tokens"]
            assert tokens[0] == BOS
            assert (EOS in tokens) == allowed
            assert post("/detokenize", tokens=tokens)["prompt"].count(QUOTE) == 1
            reply = post("/v1/chat/completions", messages=messages, max_tokens=1)
            assert reply["usage"]["prompt_tokens"] == len(tokens)

        assert EOS in post("/tokenize", prompt=QUOTE)["tokens"]
        prefix = [{"role": "user", "content": "?"}, {"role": "assistant", "content": QUOTE}]
        assert EOS in post("/tokenize", messages=prefix, continue_final_message=True)["tokens"]
