"""The requests of limits.py: the largest legal one of each kind, and one past each limit.

Each is a function of the amount that its limit counts. The tests send those past a limit too.
"""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

import grpc
import httpx

from splitserve.rpc import limits
from splitserve.rpc.limits import Limit
from splitserve.v1.router_pb2 import GenerateRequest

CONTEXT = 1 << 17
VOCABULARY = 1 << 15
EOS = 1
# The checkpoint has one token for this text, so that a prompt of megabytes fits its context.
LONG_TOKEN = "=" * 128
LONG_TOKEN_ID = 2

_GENERATE = "/splitserve.v1.Router/Generate"
_HTTP_STATUS = {grpc.StatusCode.INVALID_ARGUMENT: 400}
_QUESTION = {"role": "user", "content": "fox"}


class Request(NamedTuple):
    path: str
    body: bytes
    # An HTTP request also gets a header of this length.
    padding: int = 0

    def send(self, http: httpx.Client, router: grpc.Channel) -> tuple[int, str]:
        """Returns the HTTP status, or the one that stands for gRPC's, and the text of any error."""
        if self.path == _GENERATE:
            try:
                for _ in router.unary_stream(self.path)(self.body):
                    pass
            except grpc.RpcError as error:
                return _HTTP_STATUS.get(error.code(), 500), error.details() or ""
            return 200, ""
        response = http.post(
            self.path, content=self.body, headers={"x-padding": "a" * self.padding}
        )
        if response.is_error:
            return response.status_code, response.text
        # A stream that fails has begun with a 200.
        ending = response.content[-1000:].decode(errors="replace")
        return (500, ending) if 'data: {"error"' in ending else (200, "")


class Kind(NamedTuple):
    name: str
    limit: Limit
    make: Callable[[int], Request]
    # This is the amount of the largest request that the checkpoint can serve, if that is below the
    # limit. It is 0 if another kind's request stands for it.
    largest: int | None = None


def post(path: str, **body: Any) -> Request:
    return Request(path, json.dumps(body, separators=(",", ":")).encode())


def completion(prompt: Any = "fox", **fields: Any) -> Request:
    return post("/v1/completions", **{"prompt": prompt, "max_tokens": 2, "temperature": 0} | fields)


def chat(messages: list[Any] | None = None, **fields: Any) -> Request:
    body = {"messages": messages or [_QUESTION], "max_tokens": 2, "temperature": 0} | fields
    return post("/v1/chat/completions", **body)


def generate(**fields: Any) -> Request:
    request = GenerateRequest(**{"max_tokens": 2, "temperature": 0} | fields)
    return Request(_GENERATE, request.SerializeToString())


def token_ids(count: int) -> list[int]:
    # Python keeps only one copy of each number up to 256, which would flatter the memory.
    return [300 + index % 97 for index in range(count)]


def _share(amount: int, parts: int) -> int:
    """The least that each of some parts must have for all to reach an amount."""
    return -(-amount // parts)


def _text(length: int) -> str:
    return LONG_TOKEN[0] * length


def _prose(length: int) -> str:
    return ("the fox ran " * _share(length, 12))[:length]


def _words(count: int, length: int) -> list[str]:
    return [f"{index} {_prose(length)}"[:length] for index in range(count)]


def _biases(count: int) -> dict[int, float]:
    return dict.fromkeys(range(count), 0.5)


def _schema(size: int) -> dict[str, Any]:
    """Its JSON has this many bytes, nearly all of them in properties."""
    properties = {f"p{index:05}": {"type": "boolean"} for index in range(size // 41 - 3)}
    # The grammar's parser takes only a few hundred properties that may each be left out.
    schema = {"type": "object", "properties": properties, "required": [*properties], "title": ""}
    return schema | {"title": _text(size - len(json.dumps(schema)))}


def _with_schema(schema: dict[str, Any], **fields: Any) -> Request:
    return chat(
        response_format={"type": "json_schema", "json_schema": {"schema": schema}}, **fields
    )


def _nested(depth: int) -> dict[str, Any]:
    return {"a": _nested(depth - 1) if depth > 1 else 1}


def _tools(count: int, description: str = "", **fields: Any) -> Request:
    function = {"description": description, "parameters": {"type": "object"}}
    tools = [{"function": function | {"name": f"tool{index}"}} for index in range(count)]
    return chat(tools=tools, **fields)


def _calls(count: int, arguments: str = "{}") -> list[Any]:
    calls = [{"function": {"name": "f", "arguments": arguments}}] * count
    return [_QUESTION, {"role": "assistant", "tool_calls": calls}, _QUESTION]


def _reasoned(size: int, field: str) -> list[Any]:
    """The emoji makes Python store four bytes for each character."""
    return [_QUESTION, {"role": "assistant", field: "🦊" + _prose(size)}, _QUESTION]


def _resumed(answers: int, tokens: int) -> Request:
    finished = {"token_ids": token_ids(tokens), "is_finished": True}
    earlier = dict.fromkeys(range(1, answers), finished) | {0: {"token_ids": token_ids(tokens)}}
    n = min(answers, limits.ANSWERS.most)
    return generate(prompt="fox", n=n, max_tokens=tokens + 1, resume={"answers": earlier})


def _echo(tokens: int, **fields: Any) -> Request:
    return completion(token_ids(tokens), echo=True, logprobs=20, max_tokens=0, **fields)


def _padded(size: int) -> Request:
    return completion(user="🦊" + _text(size - len(completion(user="🦊").body)))


def _messages(count: int) -> list[Any]:
    return [{"role": "user", "content": ""}] * count


def _parts(count: int) -> Request:
    return chat([{"role": "user", "content": [{"type": "text", "text": ""}] * count}])


def _agents(route: str, messages: list[Any]) -> Request:
    if route == "messages":
        return post("/v1/messages", messages=messages, max_tokens=2)
    return post("/v1/responses", input=messages, max_output_tokens=2)


def _blocks(route: str, count: int) -> Request:
    return _agents(route, [{"role": "user", "content": [{"type": "text", "text": ""}] * count}])


def _quoted_markers(count: int) -> Request:
    return post("/tokenize", messages=[{"role": "user", "content": "<｜tool▁sep｜>" * count}])


def _header(size: int) -> Request:
    return completion()._replace(padding=size)


def _detokenized(size: int) -> Request:
    return post("/detokenize", tokens=[LONG_TOKEN_ID] * _share(size, len(LONG_TOKEN)))


# A request of these kinds has a little more than the amount that is asked for.
_ROOM = 1024

KINDS = [
    Kind("a header", limits.HEAD_BYTES, _header, limits.HEAD_BYTES.most - _ROOM),
    Kind("an ignored text", limits.BODY_BYTES, _padded),
    Kind(
        "ignored numbers",
        limits.JSON_VALUES,
        lambda count: completion(user=token_ids(count)),
        limits.JSON_VALUES.most - _ROOM,
    ),
    Kind(
        "ignored strings",
        limits.JSON_STRINGS,
        lambda count: completion(user=["ab"] * count),
        limits.JSON_STRINGS.most - _ROOM,
    ),
    Kind(
        "ignored objects",
        limits.JSON_CONTAINERS,
        lambda count: completion(user=[{"a": 1}] * count),
        limits.JSON_CONTAINERS.most - _ROOM,
    ),
    Kind(
        "gRPC: bytes",
        limits.GRPC_BYTES,
        lambda size: generate(prompt="fox", request_id=_text(size)),
        limits.GRPC_BYTES.most - _ROOM,
    ),
    Kind("gRPC: fields", limits.GRPC_FIELDS, lambda count: generate(messages=[{}] * 2 * count), 0),
    Kind(
        "text",
        limits.TEXT_BYTES,
        lambda size: chat(_reasoned(size, "reasoning_content")),
        limits.TEXT_BYTES.most - _ROOM,
    ),
    Kind(
        "gRPC: text",
        limits.TEXT_BYTES,
        lambda size: generate(messages=_reasoned(size, "reasoning")),
        limits.TEXT_BYTES.most - _ROOM,
    ),
    Kind(
        "a list of texts",
        limits.PROMPT_LIST_BYTES,
        lambda size: completion([_prose(_share(size, 512))] * 512),
    ),
    Kind(
        "a list of token ids",
        limits.TOKEN_IDS,
        lambda count: completion([token_ids(_share(count, 512))] * 512),
    ),
    Kind(
        "gRPC: token ids",
        limits.TOKEN_IDS,
        lambda count: generate(prompt_token_ids=token_ids(count)),
        CONTEXT - 2,
    ),
    Kind(
        "gRPC: resumed tokens",
        limits.RESUMED_TOKENS,
        lambda count: _resumed(128, _share(count, 128)),
    ),
    Kind("gRPC: resumed answers", limits.RESUMED_ANSWERS, lambda count: _resumed(count, 1), 0),
    Kind("messages", limits.MESSAGES, lambda count: chat(_messages(count))),
    Kind("gRPC: messages", limits.MESSAGES, lambda count: generate(messages=_messages(count))),
    Kind("content parts", limits.CONTENT_PARTS, _parts),
    Kind("tool calls", limits.TOOL_CALLS, lambda count: post("/tokenize", messages=_calls(count))),
    Kind(
        "arguments",
        limits.ARGUMENTS_BYTES,
        lambda size: chat(_calls(1, json.dumps({"a": _text(size - 9)}))),
    ),
    Kind(
        "Messages: messages", limits.MESSAGES, lambda count: _agents("messages", _messages(count))
    ),
    Kind("Responses: items", limits.MESSAGES, lambda count: _agents("responses", _messages(count))),
    Kind("Messages: blocks", limits.CONTENT_PARTS, lambda count: _blocks("messages", count)),
    Kind("Responses: parts", limits.CONTENT_PARTS, lambda count: _blocks("responses", count)),
    Kind("quoted markers", limits.QUOTED_MARKERS, _quoted_markers),
    Kind("/tokenize", limits.TOKENIZED_BYTES, lambda size: post("/tokenize", prompt=_prose(size))),
    Kind(
        "/detokenize: ids",
        limits.TOKEN_IDS,
        lambda count: post("/detokenize", tokens=token_ids(count)),
    ),
    Kind("/detokenize: text", limits.DETOKENIZED_BYTES, _detokenized),
    Kind("tools", limits.TOOLS, lambda count: _tools(count, tool_choice="required"), None),
    Kind(
        "tools' size",
        limits.TOOLS_BYTES,
        lambda size: _tools(1, _text(size)),
        limits.TOOLS_BYTES.most - _ROOM,
    ),
    Kind("a schema", limits.SCHEMA_BYTES, lambda size: _with_schema(_schema(size))),
    Kind("nesting", limits.SCHEMA_DEPTH, lambda depth: chat(chat_template_kwargs=_nested(depth))),
    Kind(
        "cache_salt, n=128",
        limits.LABEL_LENGTH,
        lambda length: completion(cache_salt=_text(length), n=128),
    ),
    Kind(
        "stop strings, n=128",
        limits.STOPS,
        lambda count: completion(stop=[_prose(limits.STOP_LENGTH.most)] * count, n=128),
    ),
    Kind("a stop string", limits.STOP_LENGTH, lambda length: completion(stop=_prose(length)), 0),
    Kind(
        "stop tokens, n=128",
        limits.STOP_TOKENS,
        lambda count: completion(stop_token_ids=token_ids(count), n=128),
    ),
    Kind(
        "logit_bias, n=128",
        limits.LOGIT_BIASES,
        lambda count: completion(logit_bias=_biases(count), n=128, max_tokens=16),
        VOCABULARY,
    ),
    Kind(
        "allowed tokens, n=128",
        limits.ALLOWED_TOKENS,
        lambda count: completion(allowed_token_ids=token_ids(count), n=128),
    ),
    Kind(
        "bad words, n=128",
        limits.BAD_WORDS,
        lambda count: completion(bad_words=_words(count, limits.BAD_WORD_LENGTH.most), n=128),
    ),
    Kind(
        "a bad word", limits.BAD_WORD_LENGTH, lambda size: completion(bad_words=[_prose(size)]), 0
    ),
    Kind(
        "choices",
        limits.TEXT_FORMAT_BYTES,
        lambda size: completion(structured_outputs={"choice": _words(_share(size, 64), 62)}),
    ),
    Kind(
        "logprobs, n=128",
        limits.LOGPROBS,
        lambda count: chat(logprobs=True, top_logprobs=count, n=128, max_tokens=64),
    ),
    Kind("n", limits.ANSWERS, lambda count: completion(n=count), 0),
    Kind(
        "prompts times n",
        limits.ALL_ANSWERS,
        lambda count: completion(["fox"] * _share(count, 128), n=128),
    ),
    Kind(
        "prompt tokens times n",
        limits.ALL_PROMPT_TOKENS,
        lambda count: completion(token_ids(_share(count, 128)), n=128),
    ),
    Kind(
        "texts times n",
        limits.ALL_PROMPT_BYTES,
        lambda size: completion([_text(_share(size, 512))] * 4, n=128),
    ),
    Kind(
        "max_tokens times answers",
        limits.ALL_ANSWER_TOKENS,
        lambda count: completion(
            ["fox"] * 4, n=128, max_tokens=_share(count, 512), logit_bias={EOS: 100}
        ),
    ),
    Kind(
        "echo, streamed",
        limits.ECHO_LOGPROBS,
        lambda count: _echo(_share(count, 21), stream=True),
        limits.ECHO_LOGPROBS.most - 21,
    ),
    Kind(
        "echo times n",
        limits.ALL_ECHO_LOGPROBS,
        lambda count: _echo(_share(count, 21 * 32), n=32),
        limits.ALL_ECHO_LOGPROBS.most - 21 * 32,
    ),
    Kind(
        "a schema times n",
        limits.ALL_GRAMMAR_BYTES,
        lambda size: _with_schema(_schema(_share(size, 128)), n=128),
    ),
    Kind(
        "settings times prompts",
        limits.ALL_SETTINGS_BYTES,
        lambda size: completion(["fox"] * 512, logit_bias=_biases(size // (512 * 13))),
        # A bias takes 13 to 15 bytes.
        limits.ALL_SETTINGS_BYTES.most * 13 // 15,
    ),
    Kind(
        "a whole reply",
        limits.WHOLE_REPLY_BYTES,
        lambda size: completion(_text(_share(size, 128)), echo=True, n=128),
        limits.WHOLE_REPLY_BYTES.most * 97 // 100,
    ),
]
