"""The official clients run a tool loop in every tool format, and find each turn in the cache."""

import json
import secrets
import shutil
from itertools import count, takewhile

import pytest

from tests.support.agent_clients import (
    CHAT_TOOL,
    CLIENTS,
    QUESTION,
    SYSTEM,
    TOOL_NAME,
    Turn,
    look_up,
)
from tests.support.chat_models import MODELS, V4_MODEL, dictate, encode, serving
from tests.support.checkpoints import write_tokenizer
from tests.support.site import Site

BLOCK = 16
TURNS = [
    Turn("the fox may be in Rome, so I will look", "I will look.", [(TOOL_NAME, {"city": "Rome"})]),
    Turn(
        "or in two others", "", [(TOOL_NAME, {"city": '東京\n"east"'}), (TOOL_NAME, {"city": ""})]
    ),
    Turn("that is enough", "The fox goes over the river.", []),
]
each_client = pytest.mark.parametrize("client", CLIENTS, ids=lambda client: client.__name__)


class Loop:
    def __init__(self, cluster, model):
        self.cluster = cluster
        self.model = model
        self.turns = [turn if model.reasoning else turn._replace(reasoning="") for turn in TURNS]
        self._answers = [model.writes(*turn) for turn in self.turns]

    def run(self, client, streamed, on_event=lambda: None):
        salt = secrets.token_hex()
        extra_bodies = [
            {"seed": dictate(self.cluster, answer), "cache_salt": salt} for answer in self._answers
        ]
        seen = list(client(self.cluster.url, extra_bodies, streamed, on_event))
        assert [each.turn for each in seen] == self.turns
        return seen

    def check_hits(self, seen):
        """Each turn's prompt is the chat route's, and is cached as far as it repeats the last."""
        prompts = list(self._prompts())
        assert [each.prompt_tokens for each in seen] == list(map(len, prompts))
        for number in range(1, len(prompts)):
            computed = prompts[number - 1] + encode(self.cluster, self._answers[number - 1])
            pairs = zip(computed, prompts[number], strict=False)
            repeated = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
            assert repeated - BLOCK <= seen[number].cached_tokens <= repeated + 1
            assert repeated > len(prompts[0]) - BLOCK
            if self.model is V4_MODEL:
                assert repeated == len(computed)

    def _prompts(self):
        messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": QUESTION}]
        for turn in self.turns:
            body = {"messages": messages, "tools": [CHAT_TOOL], "reasoning_effort": "high"}
            yield self.cluster.http.post("/tokenize", json=body).json()["tokens"]
            calls = [
                {"function": {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)}}
                for name, arguments in turn.calls
            ]
            answer = {"content": turn.text, "reasoning": turn.reasoning, "tool_calls": calls}
            messages.append({"role": "assistant"} | answer)
            for _, arguments in turn.calls:
                messages.append({"role": "tool", "content": look_up(**arguments)})

    def check_surviving_a_kill(self, client, workers):
        cluster = self.cluster
        cluster.wait_until_clean()
        workers += cluster.add_workers("decode")
        failovers = cluster.output.count("failovers=1")
        events = count()

        def kill_within_the_first_answer():
            if next(events) == 8:
                cluster.busy_decode(workers).kill()

        with cluster.slow_steps():
            self.run(client, streamed=True, on_event=kill_within_the_first_answer)
        cluster.wait_until_clean()
        assert cluster.output.count("failovers=1") == failovers + 1


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=[pytest.mark.full] * (name != "V4")) for name in MODELS],
)
def loop(request):
    model = MODELS[request.param]
    with serving(model, roles=("prefill", "decode")) as harness:
        yield Loop(harness, model)


@each_client
@pytest.mark.parametrize("streamed", [False, True], ids=["plain", "streamed"])
def test_a_tool_loop_runs_and_each_turn_hits_the_cache(loop, client, streamed):
    loop.check_hits(loop.run(client, streamed))


@each_client
def test_a_stream_survives_its_decode_worker(client):
    with serving(V4_MODEL) as harness:
        Loop(harness, V4_MODEL).check_surviving_a_kill(client, harness.started_workers)


@pytest.mark.full
def test_all_of_that_holds_with_real_processes(checkpoints, tmp_path):
    folder = shutil.copytree(checkpoints["v3"], tmp_path / "model")
    write_tokenizer(folder, V4_MODEL.markers, V4_MODEL.text_files().chat_template)
    with Site(tmp_path, folder) as site:
        workers = site.add_workers("prefill", "decode")
        loop = Loop(site, V4_MODEL)
        for client in CLIENTS:
            loop.check_hits(loop.run(client, streamed=False))
            loop.check_surviving_a_kill(client, workers)
        assert "Traceback" not in site.output
