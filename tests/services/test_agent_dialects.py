"""What the Messages and Responses routes refuse, cut to fit, keep in place and keep alive."""

import json
from contextlib import ExitStack
from dataclasses import replace

import pytest

from splitserve.config import RoutingConfig, Security
from splitserve.gateway.anthropic.requests import CountTokensBody
from splitserve.rpc import limits
from tests.support.chat_models import V4_MODEL, dictate, named_events, serving
from tests.support.client import bearer
from tests.support.harness.cluster import SHORT_TIMEOUTS

CONTEXT = 2048
MESSAGES = "/v1/messages"
RESPONSES = "/v1/responses"
QUESTION = {"role": "user", "content": "fox?"}
LEAST_BODIES = {
    MESSAGES: {"messages": [QUESTION], "max_tokens": 30},
    RESPONSES: {"input": "fox?", "max_output_tokens": 30},
}
each_path = pytest.mark.parametrize("path", LEAST_BODIES)


@pytest.fixture(scope="module")
def harness():
    timeouts = replace(SHORT_TIMEOUTS, keep_alive=0.2)
    settings = {"security": Security(api_key=["key"]), "timeouts": timeouts}
    with serving(V4_MODEL, max_model_len=CONTEXT, **settings) as running:
        yield running


def post(harness, path, **fields):
    return harness.http.post(path, json=LEAST_BODIES[path] | fields)


def asking(path, *content):
    messages = [{"role": "user", "content": list(content)}]
    return {"messages": messages} if path == MESSAGES else {"input": messages}


def error_of(response, path, status):
    assert response.status_code == status, response.text
    body = response.json()
    if path == MESSAGES:
        assert (body["type"], body["error"].keys()) == ("error", {"type", "message"})
    else:
        assert body["error"].keys() == {"message", "type", "param", "code"}
    return body["error"]


RESULT_WITH_IMAGE = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "image"}]}


@pytest.mark.parametrize(
    ("path", "fields", "cause"),
    [
        (MESSAGES, asking(MESSAGES, {"type": "image"}), "image is not supported"),
        (MESSAGES, asking(MESSAGES, RESULT_WITH_IMAGE), "image is not supported"),
        (MESSAGES, asking(MESSAGES, {"type": "tool_use", "id": "", "name": ""}), "of the user"),
        (MESSAGES, asking(MESSAGES), "no content"),
        (MESSAGES, {"tools": [{"type": "web_search_20250305"}]}, "web_search_20250305 is not"),
        (MESSAGES, {"mcp_servers": [{}]}, "mcp_servers is not supported"),
        (MESSAGES, {"max_tokens": None}, "max_tokens"),
        (MESSAGES, {"tool_choice": {"type": "tool", "name": "f"}}, "asks for f"),
        (MESSAGES, {"messages": [{}] * 20_001}, limits.MESSAGES.refusal),
        (MESSAGES, {"stop_sequences": ["a"] * 65}, limits.STOPS.refusal),
        (RESPONSES, asking(RESPONSES, {"type": "input_image"}), "input_image is not supported"),
        (RESPONSES, asking(RESPONSES, {"type": "input_audio"}), "input_audio is not supported"),
        (RESPONSES, {"input": [{"type": "item_reference"}]}, "item_reference is not supported"),
        (RESPONSES, {"input": []}, "no content"),
        (RESPONSES, {"tools": [{"type": "web_search"}]}, "web_search is not supported"),
        (RESPONSES, {"tool_choice": {"type": "file_search"}}, "file_search is not supported"),
        (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id is not supported"),
        (RESPONSES, {"conversation": "a", "background": True}, "background is not supported"),
        (RESPONSES, {"text": {"format": {"type": "json_schema"}}}, "lacks its schema"),
        (RESPONSES, {"input": [{}] * 20_001}, limits.MESSAGES.refusal),
        (RESPONSES, {"tools": [{}] * 1025}, limits.TOOLS.refusal),
    ],
)
def test_bad_input_is_refused_by_name_in_the_dialects_form(harness, path, fields, cause):
    for stream in (False, True):
        response = post(harness, path, stream=stream, **fields)
        assert cause in error_of(response, path, 400)["message"]


@each_path
def test_the_refusals_that_all_routes_share_have_the_dialects_form(harness, path):
    error_of(post(harness, path, model="other"), path, 404)
    error_of(harness.http.post(path, content="{"), path, 400)
    error_of(harness.http.post(path, json={}, headers=bearer("wrong")), path, 401)
    error_of(harness.http.post(path, content=b" " * (limits.BODY_BYTES.most + 1)), path, 413)


def test_no_response_is_stored(harness):
    response = post(harness, RESPONSES, store=True).json()
    assert response["store"] is False
    fetched = harness.http.get(f"{RESPONSES}/{response['id']}")
    assert "stored" in error_of(fetched, RESPONSES, 404)["message"]


@pytest.mark.parametrize(("key", "status"), [("key", 200), ("wrong", 401)])
def test_anthropics_clients_show_the_key_in_their_own_header(harness, key, status):
    request = harness.http.build_request("POST", MESSAGES, json=LEAST_BODIES[MESSAGES])
    del request.headers["authorization"]
    request.headers["x-api-key"] = key
    assert harness.http.send(request).status_code == status


def test_a_prompt_that_fills_the_context_is_refused_in_the_words_that_agents_compact_on(harness):
    text = {"type": "text", "text": "a b " * CONTEXT}
    fields = asking(MESSAGES, text)
    tokens = harness.http.post(f"{MESSAGES}/count_tokens", json=fields).json()["input_tokens"]
    assert error_of(post(harness, MESSAGES, stream=True, **fields), MESSAGES, 400) == {
        "type": "invalid_request_error",
        "message": f"prompt is too long: {tokens} tokens > {CONTEXT - 1} maximum",
    }
    refused = post(harness, RESPONSES, **asking(RESPONSES, text))
    assert error_of(refused, RESPONSES, 400)["code"] == "context_length_exceeded"


@each_path
def test_a_cap_beyond_the_context_is_cut_to_the_room_that_is_left(harness, path):
    fields = asking(path, {"type": "text", "text": "a" * (CONTEXT - 100)})
    caps = {"max_tokens": 10**12, "max_output_tokens": 10**12}
    usage = post(harness, path, ignore_eos=True, **caps, **fields).json()["usage"]
    cached = usage.get("cache_read_input_tokens", 0)
    assert usage["input_tokens"] + cached + usage["output_tokens"] == CONTEXT


@each_path
def test_a_later_system_message_leaves_the_prefix_in_the_cache(harness, path):
    def usage(*messages):
        return post(harness, path, messages=messages, input=messages).json()["usage"]

    opening = {"role": "user", "content": f"{path} " * 20}
    first = usage(opening)
    later = usage(
        opening, {"role": "assistant", "content": "a"}, {"role": "system", "content": "b"}
    )
    cached = later.get("cache_read_input_tokens") or later["input_tokens_details"]["cached_tokens"]
    assert cached > first["input_tokens"] - 16


@each_path
def test_structured_text_fits_its_schema(harness, path):
    text_format = {"type": "json_schema", "name": "n", "schema": {"const": {"a": 1}}}
    fields = {"output_config": {"format": text_format}, "text": {"format": text_format}}
    reply = post(harness, path, **fields).json()
    (part,) = reply["content"] if path == MESSAGES else reply["output"][0]["content"]
    assert json.loads(part["text"]) == {"a": 1}


def test_a_last_message_of_the_assistants_is_continued(harness):
    begun = [QUESTION, {"role": "assistant", "content": "It is"}]
    counted = harness.http.post(f"{MESSAGES}/count_tokens", json={"messages": begun}).json()
    as_chat = {"messages": begun, "continue_final_message": True}
    assert counted["input_tokens"] == harness.http.post("/tokenize", json=as_chat).json()["count"]


def test_a_deferred_tool_is_offered_once_a_result_refers_to_it():
    tools = [
        {"name": name, "input_schema": {}, "defer_loading": name != "search"}
        for name in ("search", "found", "other")
    ]
    reference = {"type": "tool_reference", "tool_name": "found"}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [reference]}
    request = CountTokensBody(tools=tools, **asking(MESSAGES, result)).to_grpc()
    assert [tool.name for tool in request.tools] == ["search", "found"]
    assert "found" in request.messages[0].content


def test_reasoning_comes_back_from_the_opaque_field_alone(harness):
    seed = dictate(harness, f"{'so ' * 8}</think>a")
    tool = {"name": "f", "input_schema": {}}

    def prompt_tokens(path, history, **fields):
        usage = post(harness, path, messages=history, input=history, **fields).json()["usage"]
        return usage["input_tokens"] + usage.get("cache_read_input_tokens", 0)

    fields = {"seed": seed, "tools": [tool], "thinking": {"type": "adaptive"}}
    shown = post(harness, MESSAGES, **fields).json()["content"]
    fields["thinking"]["display"] = "omitted"
    omitted = post(harness, MESSAGES, **fields).json()["content"]
    assert shown[0]["thinking"] and not omitted[0]["thinking"]
    histories = [
        [QUESTION, {"role": "assistant", "content": c}, QUESTION] for c in (shown, omitted)
    ]
    (expected,) = {prompt_tokens(MESSAGES, history, **fields) for history in histories}

    fields = {"seed": seed, "tools": [tool | {"type": "function"}], "reasoning": {"effort": "low"}}
    reply = post(harness, RESPONSES, include=["reasoning.encrypted_content"], **fields).json()
    reasoning, message = reply["output"]
    history = [QUESTION, reasoning | {"content": None}, message, QUESTION]
    assert prompt_tokens(RESPONSES, history, **fields) == expected


@pytest.mark.parametrize(
    ("path", "keep_alive", "ending"),
    [(MESSAGES, "event: ping", "message_stop"), (RESPONSES, ": keep-alive", "response.completed")],
)
def test_a_waiting_stream_is_kept_alive_and_then_goes_on(harness, path, keep_alive, ending):
    (worker,) = harness.started_workers
    body = LEAST_BODIES[path] | {"stream": True, "seed": dictate(harness, "a")}
    lines = []
    with ExitStack() as holding:
        holding.enter_context(worker.holding_steps())
        with harness.http.stream("POST", path, json=body) as response:
            for line in response.iter_lines():
                lines.append(line)
                if lines.count(keep_alive) == 2:
                    holding.close()
    assert lines[0] == keep_alive
    assert lines[-3] == f"event: {ending}"


def test_a_stream_that_fails_after_a_keep_alive_ends_in_its_dialects_event():
    timeouts = replace(SHORT_TIMEOUTS, keep_alive=0.1)
    with serving(V4_MODEL, timeouts=timeouts, routing=RoutingConfig(stall_timeout=0.5)) as harness:
        with harness.started_workers[0].holding_steps():
            *_, error = named_events(post(harness, MESSAGES, stream=True))
            *_, failed = named_events(post(harness, RESPONSES, stream=True))
        assert error["error"]["type"] == "timeout_error"
        assert "--stall-timeout" in failed["response"]["error"]["message"]
