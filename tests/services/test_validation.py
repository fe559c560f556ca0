"""Requests that are too long, malformed or merely untidy."""

import codecs
import json

import openai
import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support.client import random_prompt, together

HELLO = [{"role": "user", "content": "hi"}]
POST_PATHS = ["/v1/chat/completions", "/v1/completions", "/tokenize", "/detokenize"]
# Each of these has the field that the error must name.
BAD_FIELDS = [
    ("prompt", {"prompt": None}),
    ("prompt", {"prompt": []}),
    ("prompt", {"prompt": [1.5]}),
    ("prompt", {"prompt": [-1]}),
    ("prompt", {"prompt": [400]}),
    ("prompt", {"prompt": [2**40]}),
    ("prompt", {"prompt": ["a", 5]}),
    ("max_tokens", {"max_tokens": 0}),
    ("max_tokens", {"max_tokens": -1}),
    ("max_tokens", {"max_tokens": 2**70}),
    ("min_tokens", {"min_tokens": 7}),
    ("temperature", {"temperature": -1}),
    ("temperature", {"temperature": "hot"}),
    ("temperature", {"temperature": "NaN"}),
    ("top_p", {"top_p": 1.5}),
    ("top_k", {"top_k": -2}),
    ("min_p", {"min_p": 2}),
    ("n", {"n": 0}),
    ("n", {"n": 10**6}),
    ("logprobs", {"logprobs": 21}),
    ("seed", {"seed": 2**64}),
    ("stop", {"stop": [""]}),
    ("stop", {"stop": 3}),
    ("stop_token_ids", {"stop_token_ids": [400]}),
    ("logit_bias", {"logit_bias": {"400": 1}}),
    ("logit_bias", {"logit_bias": {"x": 1}}),
    ("logit_bias", {"logit_bias": {"1": 1e9}}),
    ("repetition_penalty", {"repetition_penalty": 0}),
    ("presence_penalty", {"presence_penalty": 3}),
    ("min_tokens", {"min_tokens": 1, "stop_token_ids": list(range(400))}),
    ("use_beam_search", {"use_beam_search": True}),
]
BAD_CHATS = [
    b"",
    b"{",
    b"[]",
    b"\xff\xfe",
    b'{"messages": []}',
    b'{"messages": "hi"}',
    b"[" * 10_000,
    b'{"messages": [{"role": "user"}]}',
    b'{"messages": [{"role": "king", "content": "hi"}]}',
    b'{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}',
    b'{"messages": [{"role": "user", "content": "hi"}], "top_logprobs": 2}',
]


@pytest.mark.parametrize(
    "body",
    [
        {"prompt": [5] * 2048},
        {"prompt": [5] * 2000, "max_tokens": 49},
        {"prompt": "fox " * 3000, "stream": True},
        {"prompt": "fox " * 500_000},
    ],
    ids=["prompt", "answer", "stream", "huge"],
)
def test_too_long_is_a_400_that_names_the_limit_before_any_work(served, body):
    served.wait_until_clean()
    before = served.status()
    response = served.post(**body)
    assert response.status_code == 400
    assert "2048" in response.json()["error"]["message"]
    served.wait_until_clean()
    after = served.status()
    assert after["workers"] == before["workers"]
    assert after["requests"]["rejected"] == before["requests"]["rejected"] + 1


def test_malformed_requests_get_a_400_and_disturb_no_other(served):
    def misbehave():
        for field, fields in BAD_FIELDS:
            response = served.post(**{"prompt": "fox"} | fields)
            assert response.status_code == 400, fields
            assert field in response.json()["error"]["message"]
        for body in BAD_CHATS:
            response = served.http.post("/v1/chat/completions", content=body)
            assert response.status_code == 400, body
            assert response.json()["error"]["type"] == "invalid_request_error"

    def behave():
        served.matches(random_prompt(100, "bystander"), max_tokens=300)

    together(misbehave, behave)


def test_an_unknown_model_route_or_method_and_a_huge_body_are_refused(served, sdk):
    with pytest.raises(openai.NotFoundError, match="'tiny' is"):
        sdk.chat.completions.create(model="gpt", messages=HELLO)
    for path, status in [("/v1/nothing", 404), ("/v1/completions", 405)]:
        response = served.http.get(path)
        assert response.status_code == status
        assert path in response.json()["error"]["message"]
    assert served.http.post("/v1/completions", content=b" " * (33 << 20)).status_code == 413


def test_nulls_unknown_fields_and_a_byte_order_mark_change_nothing(served):
    body = {"prompt": "狐 fox", "temperature": 0, "max_tokens": 5}
    untidy = body | {"stop": None, "n": None, "user": "me", "tools": [], "stream_options": None}
    data = codecs.BOM_UTF8 + json.dumps(untidy, indent=1, ensure_ascii=False).encode()
    clean = served.http.post("/v1/completions", json=body).json()
    reply = served.http.post("/v1/completions", content=data.replace(b"\n", b"\r\n")).json()
    assert reply["choices"] == clean["choices"]


AGENT_BODIES = {
    "/v1/messages": {"messages": HELLO, "max_tokens": 2},
    "/v1/responses": {"input": "hi"},
}


def variants_of(body, least_valid_body):
    """One bad field would hide all the others, so each field is also sent by itself."""
    if not isinstance(body, dict):
        return [body]
    variants = [body, *(least_valid_body | {name: value} for name, value in body.items())]
    return [variant | {"max_completion_tokens": 2, "max_output_tokens": 2} for variant in variants]


@pytest.mark.parametrize(
    ("served", "path"),
    [
        ("harness", "/v1/completions"),
        *(pytest.param("harness", path, marks=pytest.mark.full) for path in AGENT_BODIES),
        *(pytest.param("real", path, marks=pytest.mark.full) for path in POST_PATHS),
    ],
    indirect=["served"],
    scope="module",
)
def test_generated_requests_never_get_a_500(served, path):
    schema = schemathesis.openapi.from_dict(served.http.get("/openapi.json").json())
    operation = schema[path]["POST"]
    least_valid_body = {"messages": HELLO} if "chat" in path else {"prompt": "hi"}
    least_valid_body = AGENT_BODIES.get(path, least_valid_body)
    statuses = set()

    @settings(max_examples=25, suppress_health_check=list(HealthCheck))
    @given(st.one_of([operation.as_strategy(mode) for mode in schemathesis.GenerationMode]))
    def send(case):
        for body in variants_of(case.body, least_valid_body):
            response = served.http.post(path, content=json.dumps(body, default=repr))
            assert response.status_code < 500, body
            assert '"server_error"' not in response.text, body
            statuses.add(response.status_code)

    send()
    assert {200, 400} <= statuses
    assert "Traceback" not in served.output
