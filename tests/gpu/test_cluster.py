"""A whole cluster on one GPU, serving a random model of V2-Lite's shape, beside transformers.

The cluster and transformers cannot both fit, so one fixture uses the cluster and keeps what it
saw. The tests then judge that.
"""

import os
import random
import shutil
import signal
import statistics
import time
from dataclasses import dataclass, field

import pytest
import torch

from splitserve.bench.gpu import Ceilings
from splitserve.kernels.gpu.local import IS_INTERPRETED

try:
    import grpc_health  # noqa: F401
    from transformers import AutoModelForCausalLM

    from tests.support.client import in_parallel, token_ids, transferred_tokens, wait_for
    from tests.support.cluster import Cluster
    from tests.support.v2_lite import SETTINGS, TINY_SETTINGS, WEIGHT_BYTES, RandomModel
except ImportError as error:
    pytest.skip(f"{error}: see `make gpu-wheels` in docs/gpus.md", allow_module_level=True)

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

DEVICE = "cpu" if IS_INTERPRETED else "cuda"
DTYPE = torch.float32 if IS_INTERPRETED else torch.bfloat16
FLAGS = ["--devices=0", "--max-model-len=9000"]
CHECKED_PROMPTS = [5, 40, 300, 1500]
CHECKED_TOKENS = 64
TIMED_PROMPTS = [512, 2048, 8192]
TIMED_STREAMS = [1, 16, 64]
CONTEXT = 512
TIMED_TOKENS = 256
# transformers takes as long for each token as for the last, so a few suffice.
REFERENCE_TOKENS = 16
REPEATS = 3
if IS_INTERPRETED:
    FLAGS = ["--kernels=triton", "--dtype=float32", "--kv-cache-tokens=512", "--max-num-seqs=2"]
    FLAGS += ["--max-num-batched-tokens=32", "--max-model-len=128"]
    CHECKED_PROMPTS = [5, 40]
    CHECKED_TOKENS = TIMED_TOKENS = REFERENCE_TOKENS = 3
    TIMED_PROMPTS = [20]
    TIMED_STREAMS = [2]
    CONTEXT = 20
    REPEATS = 1
# Two workers, and later transformers in float32, hold the weights in this share of the card.
WEIGHTS_SHARE = 0.76
FLOAT32_TOLERANCE = 2e-3


@dataclass
class Speeds:
    # These are the seconds to the first token, by the prompt's length.
    first_token: dict = field(default_factory=dict)
    # These are the tokens a second while decoding, by the number of streams.
    decoding: dict = field(default_factory=dict)


@dataclass
class Served:
    # Each is a prompt with its reply. The last was sent after prefill's restart.
    answers: list
    workers: list
    speeds: Speeds


def say(line):
    print(f"\n{time.strftime('%X')} {line}", end="")


def new_prompt(model, length):
    """No two prompts share a prefix, so the cache helps none."""
    return random.choices(range(2, model.config.vocab_size), k=length)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A card too small for all the layers gets fewer."""
    random.seed(0)
    folder = tmp_path_factory.mktemp("v2-lite")
    model = RandomModel(folder, TINY_SETTINGS if IS_INTERPRETED else SETTINGS)
    room = float("inf") if IS_INTERPRETED else WEIGHTS_SHARE * torch.cuda.mem_get_info()[0]
    while 2 * WEIGHT_BYTES * model.weights > room:
        layers = model.config.num_hidden_layers - 1
        model = RandomModel(folder, SETTINGS | {"num_hidden_layers": layers})
    say(f"Writing {model.config.num_hidden_layers} layers, {model.weights / 1e9:.1f}B weights.")
    model.write(DEVICE)
    torch.cuda.empty_cache()
    yield model
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def served(model, tmp_path_factory):
    def answer(length):
        prompt = new_prompt(model, length)
        return prompt, cluster.complete(prompt, max_tokens=CHECKED_TOKENS)

    say("Starting prefill and decode.")
    with Cluster(tmp_path_factory.mktemp("up"), model.folder, *FLAGS, faults=False) as cluster:
        try:
            say("Serving.")
            answers = in_parallel(answer, CHECKED_PROMPTS)
            speeds = time_cluster(cluster, model)
            cluster.wait_until_clean()
            workers = cluster.status()["workers"]
            say("Killing prefill, which must start again in the memory that it had.")
            restart_prefill(cluster)
            answers.append(answer(CHECKED_PROMPTS[-1]))
        except BaseException:
            print(cluster.output)
            raise
    say("The cluster has stopped.")
    return Served(answers, workers, speeds)


def restart_prefill(cluster):
    (killed,) = cluster.workers("prefill")
    os.kill(killed["pids"][0], signal.SIGKILL)

    def is_replaced():
        workers = cluster.workers("prefill")
        return any(each["id"] != killed["id"] and each["state"] == "ready" for each in workers)

    wait_for(is_replaced, 120)


def time_cluster(cluster, model):
    def arrivals(prompt, tokens):
        """The seconds after which the first token and the last had come, over HTTP."""
        times = []
        start = time.perf_counter()
        body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
        body |= {"stream": True, "return_token_ids": True}
        with cluster.http.stream("POST", "/v1/completions", json=body) as response:
            assert response.status_code == 200, response.read()
            for _ in response.iter_raw():
                times.append(time.perf_counter() - start)
        return times[0], times[-1]

    speeds = Speeds()
    for length in TIMED_PROMPTS:
        runs = [arrivals(new_prompt(model, length), tokens=1) for _ in range(REPEATS)]
        speeds.first_token[length] = statistics.median(first for first, _ in runs)
        say(f"The first token after {length} took {speeds.first_token[length] * 1e3:.0f} ms.")
    for streams in TIMED_STREAMS:
        prompts = [new_prompt(model, CONTEXT) for _ in range(streams)]
        # Decode caches the prompts here, so that the timed streams start together.
        in_parallel(lambda prompt: arrivals(prompt, tokens=1), prompts)
        runs = in_parallel(lambda prompt: arrivals(prompt, TIMED_TOKENS), prompts)
        seconds = statistics.median(last - first for first, last in runs)
        speeds.decoding[streams] = streams * (TIMED_TOKENS - 1) / seconds
        say(f"{streams} streams got {speeds.decoding[streams]:.0f} tokens a second.")
    return speeds


@pytest.fixture(scope="module")
def reference(model, served):
    say("Loading transformers.")
    return AutoModelForCausalLM.from_pretrained(model.folder, dtype=DTYPE).to(DEVICE).eval()


@torch.inference_mode()
def time_transformers(reference, model):
    def step(tokens, cache=None):
        """Returns the seconds that one step took, its next tokens and its cache."""
        start = time.perf_counter()
        tokens = torch.tensor(tokens, device=DEVICE)
        result = reference(tokens, past_key_values=cache, use_cache=True, logits_to_keep=1)
        next_tokens = result.logits.argmax(-1).tolist()
        return time.perf_counter() - start, next_tokens, result.past_key_values

    speeds = Speeds()
    for length in TIMED_PROMPTS:
        runs = [step([new_prompt(model, length)])[0] for _ in range(REPEATS)]
        speeds.first_token[length] = statistics.median(runs)
    for streams in TIMED_STREAMS:
        _, tokens, cache = step([new_prompt(model, CONTEXT) for _ in range(streams)])
        times = []
        for _ in range(REFERENCE_TOKENS):
            seconds, tokens, cache = step(tokens, cache)
            times.append(seconds)
        speeds.decoding[streams] = streams / statistics.median(times)
    return speeds


def roofline(model):
    ceilings = Ceilings.measure()
    speeds = Speeds()
    for length in TIMED_PROMPTS:
        computing = model.prefill_operations(length) / ceilings.operations
        reading = model.decode_bytes(length, context=1) / ceilings.bytes
        speeds.first_token[length] = max(computing, reading)
    for streams in TIMED_STREAMS:
        step_bytes = model.decode_bytes(streams, CONTEXT + TIMED_TOKENS // 2)
        speeds.decoding[streams] = streams * ceilings.bytes / step_bytes
    return speeds


def print_speeds(columns):
    def row(name, cells):
        print(f"\n{name:40}" + "".join(f"{cell:>14}" for cell in cells), end="")

    row("", columns)
    for length in TIMED_PROMPTS:
        cells = [f"{each.first_token[length] * 1e3:.1f}" for each in columns.values()]
        row(f"First token after {length}, ms", cells)
    for streams in TIMED_STREAMS:
        cells = [f"{each.decoding[streams]:.0f}" for each in columns.values()]
        row(f"Tokens a second, {streams} x {CONTEXT}", cells)


def test_blocks_go_from_memory_to_memory_and_not_over_tcp(served):
    (decode,) = [worker for worker in served.workers if worker["role"] == "decode"]
    say(f"The blocks went over {decode['transport']}.")
    assert decode["transport"] == ("ucx/cma" if IS_INTERPRETED else "ucx/cuda_ipc")


def test_nothing_compiles_while_serving(served):
    assert [worker["counters"]["late_compiles"] for worker in served.workers] == [0, 0]


def test_a_restarted_prefill_worker_hands_off_again(served):
    prompt, reply = served.answers[-1]
    assert transferred_tokens(reply) == len(prompt) - 1


@torch.inference_mode()
def answer_logprobs(reference, answers):
    """transformers' logprobs of all the served tokens, in one row."""
    rows = []
    for prompt, reply in answers:
        answer = token_ids(reply)
        tokens = torch.tensor([prompt + answer[:-1]], device=DEVICE)
        logits = reference(tokens, logits_to_keep=len(answer)).logits[0]
        rows.append(logits.float().log_softmax(1).cpu()[range(len(answer)), answer])
    return torch.cat(rows)


def test_logprobs_are_as_near_to_float32_as_transformers_own_are(model, served, reference):
    """bfloat16 changes some choices of experts, so the judge is transformers in float32."""
    theirs = time_transformers(reference, model)
    print_speeds({"splitserve": served.speeds, "transformers": theirs, "roofline": roofline(model)})

    rows = [reply["choices"][0]["logprobs"]["token_logprobs"] for _, reply in served.answers]
    ours = torch.tensor(rows).flatten()
    narrow = answer_logprobs(reference, served.answers)
    torch.cuda.empty_cache()
    exact = answer_logprobs(reference.float(), served.answers)
    # This shows what a faulty hand-off would cost: only the end of each prompt is kept.
    swapped = [
        (new_prompt(model, len(prompt) - 1) + prompt[-1:], reply)
        for prompt, reply in served.answers
    ]
    faulty_errors = (answer_logprobs(reference, swapped) - exact).abs()
    our_errors = (ours - exact).abs()
    their_errors = (narrow - exact).abs()
    named = {"splitserve": our_errors, "transformers": their_errors, "A wrong cache": faulty_errors}
    for name, errors in named.items():
        say(f"{name} is off by {errors.mean():.4f} on average, and by {errors.max():.4f} at most.")
    allowed = max(1.5 * their_errors.mean(), FLOAT32_TOLERANCE)
    assert our_errors.mean() <= allowed < faulty_errors.mean()
    assert our_errors.max() <= max(3 * their_errors.max(), FLOAT32_TOLERANCE)
