"""The demo model against the SmolLM2 that it was rewritten from."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

from splitserve.checkpoint import demo, hub, llama_as_mla
from splitserve.errors import UserError
from tests.support.checkpoints import TOLERANCE, reference_logprobs, reference_model
from tests.support.client import random_prompt
from tests.support.cluster import Cluster

pytestmark = pytest.mark.full

QUESTIONS = ["What is the capital of France?", "Write a Python function that reverses a string."]


@pytest.fixture(scope="module")
def source():
    try:
        return hub.download(demo.SOURCE)
    except UserError as error:
        pytest.skip(f"needs the demo's source model: {error}")


@pytest.fixture(scope="module")
def cache(source, tmp_path_factory):
    """A cache folder in which the first rewrite was interrupted just before its end."""
    folder = tmp_path_factory.mktemp("cache")
    rewrite = llama_as_mla.rewrite

    def interrupted(*arguments):
        rewrite(*arguments)
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setenv("XDG_CACHE_HOME", str(folder))
        patch.setattr(llama_as_mla, "rewrite", interrupted)
        demo.demo_checkpoint()
    return folder


@pytest.fixture(scope="module")
def served(cache, tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    env = {"XDG_CACHE_HOME": str(cache)}
    with Cluster(folder, None, "--dtype=float32", env=env, faults=False) as cluster:
        yield cluster


def test_an_interrupted_rewrite_is_done_again_and_a_finished_one_is_not(served, cache, monkeypatch):
    assert served.output.count("rewriting it, once") == 1
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache))
    monkeypatch.setattr(demo, "download", pytest.fail)
    config = json.loads((demo.demo_checkpoint().folder / "config.json").read_text())
    assert config["splitserve_format_version"] == 1


@pytest.mark.parametrize("question", QUESTIONS)
def test_greedy_text_equals_the_originals_through_a_handoff(served, source, question):
    messages = [{"role": "user", "content": question}]
    body = {"messages": messages, "temperature": 0, "max_tokens": 40}
    reply = served.http.post("/v1/chat/completions", json=body).json()
    tokenizer = AutoTokenizer.from_pretrained(source)
    prompt = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    tokens = reference_model(source).generate(**prompt, do_sample=False, max_new_tokens=40)[0]
    expected = tokenizer.decode(tokens[prompt["input_ids"].shape[1] :], skip_special_tokens=True)
    assert reply["choices"][0]["message"]["content"] == expected
    assert reply["splitserve"]["transport"].startswith("ucx/")


def test_the_printed_request_is_handed_off(served):
    command = shlex.split(re.search(r"curl .*", served.output)[0])
    reply = json.loads(subprocess.check_output([*command, "--silent", "--noproxy", "*"]))
    assert "Paris" in reply["choices"][0]["message"]["content"]
    assert reply["splitserve"]["transferred_tokens"] > 0


def test_the_example_agent_calls_its_tool(served):
    example = Path(__file__).parents[2] / "examples/tools.py"
    output = subprocess.check_output([sys.executable, example, served.url], text=True)
    assert re.search(r"^weather\(\{'city': 'Paris'\}\)$", output, re.MULTILINE), output


def test_transformers_reads_the_rewritten_checkpoint_as_the_same_model(served, source, cache):
    (folder,) = (cache / "splitserve").glob("*-v1")
    tokens = random_prompt(40, "demo")
    torch.testing.assert_close(
        reference_logprobs(folder, tokens),
        reference_logprobs(source, tokens),
        atol=TOLERANCE,
        rtol=0,
    )
