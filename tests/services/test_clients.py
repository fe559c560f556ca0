"""The Python client and the examples."""

import asyncio
import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest

from splitserve.client import AsyncClient, Client, Error
from splitserve.v1.router_pb2 import GenerateReply
from splitserve.v1.router_pb2_grpc import RouterServicer, add_RouterServicer_to_server
from tests.support.client import of_each_choice

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_both_clients_agree_with_http(served):
    prompt = [5, 6, 7]
    options = {"max_tokens": 6, "temperature": 1, "seed": 5, "n": 2, "ignore_eos": True}

    async def ask():
        async with AsyncClient(served.router) as client:
            assert (await client.status()).model.name == "tiny"
            return await client.generate(prompt, **options)

    expected = of_each_choice(served.complete(prompt, **options), "text")
    with Client(served.router) as client:
        for answers in (client.generate(prompt, **options), asyncio.run(ask())):
            assert [answer.text for answer in answers] == expected
            assert answers[0].usage.completion_tokens == 12


def test_a_deadline_or_a_closed_stream_cancels_and_errors_have_their_codes(served):
    endless = {"max_tokens": 2000, "ignore_eos": True}
    served.wait_until_clean()
    cancelled_before = served.status()["requests"]["cancelled"]
    with Client(served.router) as client, served.slow_steps():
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
    served.wait_until_clean()
    assert served.status()["requests"]["cancelled"] == cancelled_before + 2


def test_a_router_that_is_lost_after_its_last_reply_is_no_error():
    class DyingRouter(RouterServicer):
        def Generate(self, request, context):
            usage = {} if request.prompt == "whole" else None
            yield GenerateReply(text="Hi", usage=usage)
            context.abort(grpc.StatusCode.UNAVAILABLE, "lost")

    def ask(address, prompt):
        with Client(address) as client:
            return client.generate(prompt)

    def ask_with_asyncio(address, prompt):
        async def generate():
            async with AsyncClient(address) as client:
                return await client.generate(prompt)

        return asyncio.run(generate())

    server = grpc.server(ThreadPoolExecutor(1))
    add_RouterServicer_to_server(DyingRouter(), server)
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    try:
        for generate in (ask, ask_with_asyncio):
            assert generate(address, "whole")[0].text == "Hi"
            with pytest.raises(Error, match="lost"):
                generate(address, "cut short")
    finally:
        server.stop(None).wait()


def test_the_python_example_runs_without_torch(served):
    command = [sys.executable, "-X", "importtime", EXAMPLES / "client.py", served.router]
    done = subprocess.run(command, capture_output=True, check=True)
    assert b"torch" not in done.stderr
    last_line = done.stdout.split(b"\n")[-2]
    assert "city" in json.loads(last_line)


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="needs grpcurl")
def test_grpcurl_finds_the_service_by_reflection(served):
    output = subprocess.check_output(["sh", EXAMPLES / "grpcurl.sh", served.router], text=True)
    assert "splitserve.v1.Router\n" in output
    assert '"SERVING"' in output
    assert output.count('"usage"') == 2
