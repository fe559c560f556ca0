"""The HTTP and gRPC APIs, wherever the answer does not depend on what the model computes."""

import json

import grpc
import pytest
from google.protobuf import json_format
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from splitserve.v1.router_pb2 import GenerateRequest
from splitserve.v1.router_pb2_grpc import RouterStub
from tests.support.checkpoints import BOS
from tests.support.client import of_each_choice, random_prompt, token_ids
from tests.support.cluster import run

HELLO = [{"role": "user", "content": "the quick brown fox"}]


def text_of(events):
    return "".join(event["choices"][0]["text"] for event in events)


def test_models_and_health(served, sdk):
    (model,) = sdk.models.list()
    assert (model.id, model.max_model_len) == ("tiny", 2048)
    assert served.http.get("/health").status_code == 200


def test_streamed_chat_equals_plain_chat(sdk):
    request = {
        "model": "tiny",
        "messages": HELLO,
        "max_completion_tokens": 30,
        "seed": 1,
        "n": 2,
        "logprobs": True,
        "top_logprobs": 2,
        "extra_body": {"ignore_eos": True},
    }
    plain = sdk.chat.completions.create(**request)
    *chunks, last = sdk.chat.completions.create(
        **request, stream=True, stream_options={"include_usage": True}
    )
    for choice in plain.choices:
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(part.delta.content for part in parts) == choice.message.content
        assert [part.delta.role for part in parts] == ["assistant"] + [None] * (len(parts) - 1)
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + ["length"]
        streamed = [entry.bytes for part in parts for entry in part.logprobs.content]
        assert streamed == [entry.bytes for entry in choice.logprobs.content]
        assert [len(entry.top_logprobs) for entry in choice.logprobs.content] == [2] * 30
    assert (last.choices, last.usage.completion_tokens) == ([], 60)
    assert last.splitserve["decode_worker"] == plain.splitserve["decode_worker"]


def test_a_streams_events_are_framed_by_blank_lines(served):
    *events, done, rest = served.post([5], stream=True).text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    assert sum(len(token_ids(json.loads(event.removeprefix("data: ")))) for event in events) == 6


def test_a_stop_string_is_held_back_and_ends_the_work(served):
    letters = {served.tokenizer.token_to_id(letter): 100 for letter in "abc"}
    body = {"prompt": [5], "max_tokens": 60, "temperature": 5, "seed": 3, "logit_bias": letters}
    text = served.complete(**body)["choices"][0]["text"]
    stop = text[20:26]
    computed_before = served.counter("decode", "computed_tokens")

    events = served.events(**body | {"stop": [stop, "never"], "max_tokens": 2000})
    assert text_of(events) == text[: text.index(stop)]
    assert events[-1]["choices"][0]["finish_reason"] == "stop"
    served.wait_until_clean()
    assert served.counter("decode", "computed_tokens") - computed_before < 2000

    # What was held back as the start of a stop string is sent when the answer ends.
    assert served.complete(**body, stop=text[-3:] + "!")["choices"][0]["text"] == text


def test_a_character_of_several_tokens_is_sent_whole(served):
    first, second = served.tokenizer.encode("é", add_special_tokens=False).ids
    sampling = {"logit_bias": {first: 100, second: 100}, "temperature": 100, "top_k": 2, "seed": 0}
    events = served.events([5], max_tokens=40, **sampling)
    tokens = [token for event in events for token in token_ids(event)]
    assert text_of(events) == served.tokenizer.decode(tokens)
    assert "é" in text_of(events)


def test_grpc_gives_the_same_text_and_proper_codes(served):
    body = {"prompt": "Hello", "max_tokens": 8, "temperature": 0, "ignore_eos": True}
    with grpc.insecure_channel(served.router) as channel:
        router = RouterStub(channel)
        replies = list(router.Generate(json_format.ParseDict(body, GenerateRequest())))
        with pytest.raises(grpc.RpcError) as refusal:
            list(router.Generate(GenerateRequest()))
    expected = served.complete(**body)["choices"][0]["text"]
    assert "".join(reply.text for reply in replies) == expected
    assert replies[-1].usage.completion_tokens == 8
    assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_the_router_offers_health_and_reflection(served):
    with grpc.insecure_channel(served.router) as channel:
        services = ProtoReflectionDescriptorDatabase(channel).get_services()
        health = HealthStub(channel).Check(HealthCheckRequest(service="splitserve.v1.Router"))
    assert health.status == HealthCheckResponse.SERVING
    assert "splitserve.v1.Router" in services


def test_the_chat_command(served, sdk):
    def answer(messages):
        reply = sdk.chat.completions.create(
            model="tiny", messages=messages, temperature=0, max_tokens=5
        )
        return reply.choices[0].message.content

    def as_captured(text):
        return text.replace("\r\n", "\n").replace("\r", "\n")

    flags = ["--router", served.router, "--max-tokens=5", "--temperature=0"]
    first = answer(HELLO)
    second = answer([*HELLO, {"role": "assistant", "content": first}, *HELLO])
    line = HELLO[0]["content"]
    assert run("chat", line, *flags).stdout == as_captured(f"{first}\n")
    conversation = run("chat", *flags, input=f"{line}\n\n{line}\n")
    assert conversation.stdout == as_captured(f"{first}\n{second}\n")


def test_the_status_command(served):
    served.wait_until_clean()
    status = served.status()
    assert json.loads(run("status", "--json", "--url", served.url).stdout) == status
    table = run("status", "--url", served.url).stdout
    assert all(worker["id"] in table for worker in status["workers"])


def test_echo_puts_the_prompt_before_the_text(sdk):
    fields = {"model": "tiny", "prompt": "狐 fox", "max_tokens": 4, "temperature": 0}
    plain = sdk.completions.create(**fields, echo=False)
    echoed = sdk.completions.create(**fields, echo=True)
    assert echoed.choices[0].text == "狐 fox" + plain.choices[0].text


def test_echoed_offsets_point_into_the_text_though_a_bos_was_added(served):
    (choice,) = served.complete("the quick fox", echo=True, max_tokens=0)["choices"]
    bos, *others = zip(choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"], strict=True)
    assert bos == ("<bos>", 0)
    assert all(choice["text"].startswith(token, offset) for token, offset in others)


@pytest.mark.parametrize("prompts", [["fox", "the dog", "fox"], [[5, 6], [7]]], ids=str)
def test_a_list_of_prompts_gives_each_ones_answers_in_order(served, prompts):
    fields = {"n": 2, "seed": 1, "temperature": 1}
    alone = [served.complete(prompt, **fields) for prompt in prompts]
    texts = [text for reply in alone for text in of_each_choice(reply, "text")]
    total_tokens = sum(reply["usage"]["total_tokens"] for reply in alone)
    for reply in (served.complete(prompts, **fields), served.stream(prompts, **fields)):
        assert of_each_choice(reply, "index") == list(range(2 * len(prompts)))
        assert of_each_choice(reply, "text") == texts
        assert reply["usage"]["total_tokens"] == total_tokens
    assert served.post([[5], [400]]).status_code == 400
    served.wait_until_clean()


def test_tokenize_gives_the_prompt_that_is_served_and_detokenize_undoes_it(served, sdk):
    def post(path, **body):
        return served.http.post(path, json=body).json()

    text = "Лиса 狐 🦊 ثعلب\r\n"
    tokens = post("/tokenize", prompt=text, add_special_tokens=False)["tokens"]
    assert post("/detokenize", tokens=tokens) == {"prompt": text}
    assert post("/tokenize", prompt=text)["tokens"] == [BOS, *tokens]
    chat = sdk.chat.completions.create(model="tiny", messages=HELLO, max_tokens=1)
    assert post("/tokenize", messages=HELLO)["count"] == chat.usage.prompt_tokens
    assert "from 0 to 399" in post("/detokenize", tokens=[400])["error"]["message"]


def test_one_request_id_runs_through_every_services_log_and_cannot_forge_a_line(served):
    response = served.post(random_prompt(60, "id"), request_id="a\nb outcome=x")
    assert response.headers["x-request-id"] == "cmpl-a%0Ab%20outcome%3Dx"
    for service in ("router", "decode", "prefill"):
        served.expect(f"{service}: request=cmpl-a%0Ab%20outcome%3Dx ")
