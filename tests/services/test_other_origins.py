"""Pages on other origins, in Chromium, and proxies that add a prefix."""

import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest

from splitserve.config import HttpConfig, Security
from splitserve.errors import UserError
from tests.support.chat_models import V4_MODEL, dictate, serving

KEYS = Security(api_key=["key"])
# This gives the pieces of a streamed chat's text, or the status of a refusal.
STREAM_A_CHAT = """async ([url, key, seed]) => {
  const body = JSON.stringify({ messages: [{ role: "user", content: "?" }], stream: true, seed });
  const headers = { "content-type": "application/json", authorization: `Bearer ${key}` };
  const response = await fetch(`${url}/v1/chat/completions`, { method: "POST", headers, body });
  if (!response.ok) return response.status;
  let events = "";
  let reads = 0;
  for await (const text of response.body.pipeThrough(new TextDecoderStream())) {
    events += text;
    reads += 1;
  }
  const chunks = events.split("\\n\\n").slice(0, -2).map((event) => JSON.parse(event.slice(6)));
  const text = chunks.map((chunk) => chunk.choices[0].delta.content).join("");
  return [text, reads > 1, response.headers.get("x-request-id") === chunks[0].id];
}"""


@pytest.fixture
def site_port(tmp_path):
    (tmp_path / "index.html").write_text("<!doctype html><title>Chat</title>")
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.server_port
        server.shutdown()


@pytest.mark.full
def test_a_page_streams_a_chat_only_from_an_allowed_origin(browser, site_port):
    origin = f"http://127.0.0.1:{site_port}"
    http = HttpConfig(allowed_origins=[f'["{origin}/"]'])
    with serving(V4_MODEL, http=http, security=KEYS) as harness, browser.new_page() as page:
        answer = "the quick brown fox " * 20
        seed = dictate(harness, answer)
        page.goto(origin)
        with harness.slow_steps():
            assert page.evaluate(STREAM_A_CHAT, [harness.url, "key", seed]) == [answer, True, True]
        assert page.evaluate(STREAM_A_CHAT, [harness.url, "wrong", seed]) == 401
        page.goto(f"http://localhost:{site_port}")
        with pytest.raises(Exception, match="Failed to fetch"):
            page.evaluate(STREAM_A_CHAT, [harness.url, "key", seed])


def test_no_origin_is_allowed_unless_it_is_asked_for(served):
    response = served.http.get("/v1/models", headers={"origin": "http://127.0.0.1:1"})
    assert "access-control-allow-origin" not in response.headers


@pytest.mark.parametrize("origin", ["localhost:3000", "https://a.example/chat", '["*"'])
def test_what_is_no_origin_is_refused(origin):
    with pytest.raises(UserError, match="--allowed-origins"):
        HttpConfig(allowed_origins=[origin])


def test_every_route_answers_with_the_root_path_and_without():
    with serving(V4_MODEL, http=HttpConfig(root_path="llm/"), security=KEYS) as harness:
        assert harness.http.get("/llm/openapi.json").json()["servers"] == [{"url": "/llm"}]
        for prefix in ("", "/llm"):
            assert harness.http.get(f"{prefix}/v1/models").json()["data"]
            keyless = partial(httpx.get, trust_env=False)
            assert keyless(f"{harness.url}{prefix}/health").status_code == 200
            refused = keyless(f"{harness.url}{prefix}/v1/messages")
            assert refused.json()["error"]["type"] == "authentication_error"
