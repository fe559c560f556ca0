"""The Python client, the examples, and generated requests."""

import asyncio
import json
import shutil
import subprocess
import sys
from pathlib import Path

import grpc
import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from splitserve.client import AsyncClient, Client, Error

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_both_clients_agree_with_http(cluster):
    options = {"max_tokens": 6, "temperature": 1, "seed": 5, "n": 2, "ignore_eos": True}

    async def ask():
        async with AsyncClient(cluster.router) as client:
            assert (await client.status()).model.name == "tiny"
            return await client.generate([5, 6, 7], **options)

    expected = [choice["text"] for choice in cluster.complete([5, 6, 7], **options)["choices"]]
    with Client(cluster.router) as client:
        for answers in (client.generate([5, 6, 7], **options), asyncio.run(ask())):
            assert [answer.text for answer in answers] == expected
            assert answers[0].usage.completion_tokens == 12


def test_a_deadline_or_a_closed_stream_cancels_and_errors_have_their_codes(cluster):
    endless = {"max_tokens": 2000, "ignore_eos": True}
    cluster.wait_until_clean()
    before = cluster.status()["requests"]["cancelled"]
    with Client(cluster.router) as client, cluster.fault("slow-steps"):
        replies = client.stream("fox", **endless)
        next(replies)
        replies.close()
        for options, code in [
            (endless | {"timeout": 1}, grpc.StatusCode.DEADLINE_EXCEEDED),
            ({"model": "gpt"}, grpc.StatusCode.NOT_FOUND),
            ({"tools": [{"name": "f"}]}, grpc.StatusCode.INVALID_ARGUMENT),
        ]:
            with pytest.raises(Error) as failure:
                client.generate("fox", **options)
            assert failure.value.code == code
    cluster.wait_until_clean()
    assert cluster.status()["requests"]["cancelled"] == before + 2


def test_the_python_example_runs_without_torch(cluster):
    command = [sys.executable, "-X", "importtime", EXAMPLES / "client.py", cluster.router]
    done = subprocess.run(command, capture_output=True, check=True)
    assert b"torch" not in done.stderr and "city" in json.loads(done.stdout.split(b"\n")[-2])


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="needs grpcurl")
def test_grpcurl_finds_the_service_by_reflection(cluster):
    output = subprocess.check_output(["sh", EXAMPLES / "grpcurl.sh", cluster.router], text=True)
    assert "splitserve.v1.Router\n" in output and '"SERVING"' in output
    assert output.count('"usage"') == 2


@pytest.mark.parametrize(
    "path", ["/v1/chat/completions", "/v1/completions", "/tokenize", "/detokenize"]
)
def test_generated_requests_never_get_a_500(cluster, path):
    operation = schemathesis.openapi.from_dict(cluster.http.get("/openapi.json").json())[path][
        "POST"
    ]
    statuses = set()

    @settings(max_examples=25, suppress_health_check=list(HealthCheck))
    @given(st.one_of([operation.as_strategy(mode) for mode in schemathesis.GenerationMode]))
    def send(case):
        bodies = [case.body]
        if isinstance(case.body, dict):  # one bad field would hide all the others
            least = (
                {"messages": [{"role": "user", "content": "hi"}]}
                if "chat" in path
                else {"prompt": "hi"}
            )
            bodies += [least | {name: value} for name, value in case.body.items()]
            bodies = [body | {"max_completion_tokens": 2} for body in bodies]
        for body in bodies:
            response = cluster.http.post(path, content=json.dumps(body, default=repr))
            assert response.status_code < 500 and '"server_error"' not in response.text, body
            statuses.add(response.status_code)

    send()
    assert {200, 400} <= statuses and "Traceback" not in cluster.output
