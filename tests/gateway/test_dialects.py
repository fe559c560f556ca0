"""A second dialect needs only its own routes and formats, and gets the rest from the gateway."""

import asyncio

import httpx
import pydantic
import pytest
from fastapi import Request

from splitserve.config import Security, Timeouts
from splitserve.gateway import app as gateway_app
from splitserve.gateway.bodies import parse_body, takes_body
from splitserve.gateway.dialect import Dialect
from splitserve.gateway.errors import ApiError
from splitserve.gateway.streaming import GenerationResponse
from splitserve.rpc.limits import BODY_BYTES
from splitserve.v1.router_pb2 import GenerateReply, GenerateRequest

KEY = {"x-api-key": "key"}


class Question(pydantic.BaseModel):
    text: str


def error_body(error):
    return {"problem": error.message}


class NamedEventWriter:
    id = "answer-1"
    keep_alive = b""
    error_body = staticmethod(error_body)

    def events(self, reply):
        return f"event: text\ndata: {reply.text}\n\n".encode()

    def error_event(self, error):
        return f"event: problem\ndata: {error.message}\n\n".encode()

    def stream_end(self):
        return b""


def add_routes(app, routers):
    @app.post("/other/ask", openapi_extra=takes_body(Question))
    async def ask(request: Request):
        requests = await parse_body(
            request, Question, lambda body: [GenerateRequest(prompt=body.text)]
        )
        return GenerationResponse(routers, requests, NamedEventWriter(), is_streamed=True)


OTHER = Dialect(
    add_routes=add_routes,
    path_prefixes=("/other/",),
    generation_paths=("/other/ask",),
    bodies=(Question,),
    read_authorization=lambda headers: b"Bearer " + headers.get(b"x-api-key", b""),
    error_body=error_body,
)


class EchoingRouters:
    """Answers with the prompt's words, and then fails."""

    timeouts = Timeouts()

    async def generate(self, request, origin):
        for word in request.prompt.split():
            yield GenerateReply(text=word)
        raise ApiError(429, "Busy.")


@pytest.fixture
def post(monkeypatch):
    monkeypatch.setattr(gateway_app, "DIALECTS", [*gateway_app.DIALECTS, OTHER])
    transport = httpx.ASGITransport(
        gateway_app.make_app(EchoingRouters(), Security(api_key=["key"]))
    )

    async def send(path, **options):
        async with httpx.AsyncClient(transport=transport, base_url="http://gateway") as client:
            return await client.post(path, **options)

    return lambda path, **options: asyncio.run(send(path, **options))


def test_a_dialect_frames_its_own_stream(post):
    response = post("/other/ask", headers=KEY, json={"text": "Hello"})
    assert response.text == "event: text\ndata: Hello\n\nevent: problem\ndata: Busy.\n\n"
    assert response.headers["x-request-id"] == "answer-1"


@pytest.mark.parametrize(
    ("path", "options", "status"),
    [
        ("/other/ask", {"json": {"text": "Hello"}}, 401),
        ("/other/ask", {"headers": KEY, "json": {}}, 400),
        ("/other/ask", {"headers": KEY, "json": {"text": ""}}, 429),
        ("/other/missing", {"headers": KEY}, 404),
    ],
)
def test_shared_refusals_are_worded_by_the_paths_dialect(post, path, options, status):
    response = post(path, **options)
    assert response.status_code == status
    assert list(response.json()) == ["problem"]


def test_the_limit_on_bodies_holds_for_every_dialect(post):
    assert post("/other/ask", headers=KEY, content=bytes(BODY_BYTES.most + 1)).status_code == 413


@pytest.mark.parametrize("path", ["/v1/completions", "/workers/decode/drain"])
def test_one_dialects_way_to_show_the_key_opens_no_other_path(post, path):
    response = post(path, headers=KEY)
    assert response.status_code == 401
    assert response.json()["error"]["code"] == "invalid_api_key"
