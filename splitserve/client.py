"""A client for the router's gRPC API. Replies are the messages of router.proto.

with Client("127.0.0.1:50051") as client:
    print(client.generate("Hello", max_tokens=8)[0].text)
"""

import json
from collections.abc import AsyncGenerator, Generator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NotRequired, Self, TypedDict, Unpack

import grpc

from splitserve.rpc.messages import join_answers, note_progress
from splitserve.v1.router_pb2 import (
    GenerateReply,
    GenerateRequest,
    Resume,
    StatusReply,
    StatusRequest,
)
from splitserve.v1.router_pb2_grpc import RouterStub

__all__ = [
    "AsyncClient",
    "Client",
    "Error",
    "Message",
    "Options",
    "Prompt",
    "TextFormat",
    "Tool",
    "ToolCall",
]

_CHANNEL_OPTIONS = [
    # One reply may echo a long prompt with its logprobs.
    ("grpc.max_receive_message_length", 256 << 20),
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.enable_http_proxy", 0),
    # Otherwise a router that has moved is looked for at its old address for 30 s.
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
]


class ToolCall(TypedDict):
    id: str
    name: str
    arguments: str


class Message(TypedDict):
    role: str
    content: NotRequired[str]
    name: NotRequired[str]
    reasoning: NotRequired[str]
    tool_calls: NotRequired[Sequence[ToolCall]]
    tool_call_id: NotRequired[str]


class Tool(TypedDict):
    name: str
    description: NotRequired[str]
    parameters: NotRequired[Mapping[str, Any]]
    strict: NotRequired[bool]


class TextFormat(TypedDict, total=False):
    regex: str
    grammar: str
    choices: Sequence[str]


class Options(TypedDict, total=False):
    """GenerateRequest's fields, with JSON as Python values, and a deadline in seconds."""

    timeout: float
    # To go on with a stream that was cut, repeat its request and seed, and give its replies here.
    resume: Sequence[GenerateReply]
    model: str
    request_id: str
    cache_salt: str
    # A lower priority goes first.
    priority: int
    n: int
    max_tokens: int | None
    min_tokens: int
    stop: str | Sequence[str]
    stop_token_ids: Sequence[int]
    ignore_eos: bool
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    presence_penalty: float
    frequency_penalty: float
    repetition_penalty: float
    logit_bias: Mapping[int, float]
    seed: int
    logprobs: int
    echo: bool
    skip_special_tokens: bool
    add_special_tokens: bool
    add_generation_prompt: bool
    continue_final_message: bool
    chat_template_kwargs: Mapping[str, Any]
    thinking_token_budget: int
    json_schema: Mapping[str, Any]
    tools: Sequence[Tool]
    tool_choice: Literal["auto", "none", "required"]
    required_tool: str
    single_tool_call: bool
    text_format: TextFormat
    relax_json_schema: bool
    allowed_token_ids: Sequence[int]
    bad_words: Sequence[str]
    include_stop_str_in_output: bool
    suffix: str
    truncate_prompt_tokens: int
    truncation_side: Literal["left", "right"]
    prompt_logprobs: int
    fit_max_tokens: bool


Prompt = str | Sequence[int] | Sequence[Message]


class Error(Exception):
    """The router refused a call or could not finish it. `code` is the gRPC status."""

    def __init__(self, code: grpc.StatusCode, message: str | None) -> None:
        super().__init__(message or code.name)
        self.code = code


class _BaseClient:
    # This is `grpc` or `grpc.aio`, which make channels by the same calls.
    _grpc: Any

    def __init__(
        self,
        address: str = "127.0.0.1:50051",
        api_key: str | None = None,
        tls: bool | str | Path = False,
    ) -> None:
        """`tls` is true to trust the system's certificates, or names a file of others."""
        if tls:
            certificates = None if tls is True else Path(tls).read_bytes()
            credentials = grpc.ssl_channel_credentials(certificates)
            self._channel = self._grpc.secure_channel(address, credentials, _CHANNEL_OPTIONS)
        else:
            self._channel = self._grpc.insecure_channel(address, _CHANNEL_OPTIONS)
        self._stub: Any = RouterStub(self._channel)
        self._metadata = (("authorization", f"Bearer {api_key}"),) if api_key else ()

    def _call_generate(self, prompt: Prompt, options: Options) -> Any:
        request = _make_request(prompt, options)
        return self._stub.Generate(request, timeout=options.get("timeout"), metadata=self._metadata)

    def _call_status(self, timeout: float) -> Any:
        return self._stub.Status(StatusRequest(), timeout=timeout, metadata=self._metadata)


def _make_request(prompt: Prompt, options: Options) -> GenerateRequest:
    fields: dict[str, Any] = dict(options)
    fields.pop("timeout", None)
    fields["resume"] = _progress(options.get("resume", ()))
    if isinstance(prompt, str):
        fields["prompt"] = prompt
    elif prompt and isinstance(prompt[0], dict):
        fields["messages"] = prompt
    else:
        fields["prompt_token_ids"] = prompt
    if isinstance(fields.get("stop"), str):
        fields["stop"] = [fields["stop"]]
    if "json_schema" in fields:
        fields["json_schema"] = json.dumps(fields["json_schema"])
    fields["chat_template_kwargs_json"] = json.dumps(fields.pop("chat_template_kwargs", {}))
    fields["tools"] = [
        {
            "name": tool["name"],
            "description": tool.get("description"),
            "parameters_json": json.dumps(tool.get("parameters", {})),
            "strict": tool.get("strict"),
        }
        for tool in options.get("tools", ())
    ]
    return GenerateRequest(**fields)


def _progress(replies: Sequence[GenerateReply]) -> Resume | None:
    if not replies:
        return None
    # Each call that was cut began with a reply that names the model.
    progress = Resume(failovers=sum(1 for reply in replies if reply.model))
    for reply in replies:
        note_progress(reply, progress)
    return progress


def _raise_unless_whole(error: grpc.RpcError, last_reply: GenerateReply) -> None:
    """A router can be lost after the reply that has the usage, which leaves nothing to resume."""
    if not last_reply.HasField("usage"):
        raise Error(error.code(), error.details()) from None


def _whole_answers(new_replies: list[GenerateReply], options: Options) -> list[GenerateReply]:
    replies = [*options.get("resume", ()), *new_replies]
    answers = join_answers(replies)
    for answer in answers:
        answer.fingerprint = replies[0].fingerprint
        answer.usage.CopyFrom(replies[-1].usage)
        answer.trace.CopyFrom(replies[-1].trace)
    return answers


class Client(_BaseClient):
    """A client whose calls block."""

    _grpc = grpc

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._channel.close()

    def stream(
        self, prompt: Prompt, **options: Unpack[Options]
    ) -> Generator[GenerateReply, None, None]:
        """Yields replies as they come. Closing the generator cancels the request."""
        call = self._call_generate(prompt, options)
        reply = GenerateReply()
        try:
            for reply in call:
                yield reply
        except grpc.RpcError as error:
            _raise_unless_whole(error, reply)
        finally:
            call.cancel()

    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> list[GenerateReply]:
        """Returns the `n` whole answers. Each has the usage of them all."""
        return _whole_answers(list(self.stream(prompt, **options)), options)

    def status(self, timeout: float = 10) -> StatusReply:
        try:
            reply: StatusReply = self._call_status(timeout)
        except grpc.RpcError as error:
            raise Error(error.code(), error.details()) from None
        return reply


class AsyncClient(_BaseClient):
    """Client's calls, for asyncio. Create it inside the event loop."""

    _grpc = grpc.aio

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._channel.close()

    async def stream(
        self, prompt: Prompt, **options: Unpack[Options]
    ) -> AsyncGenerator[GenerateReply]:
        call = self._call_generate(prompt, options)
        reply = GenerateReply()
        try:
            async for reply in call:
                yield reply
        except grpc.RpcError as error:
            _raise_unless_whole(error, reply)
        finally:
            call.cancel()

    async def generate(self, prompt: Prompt, **options: Unpack[Options]) -> list[GenerateReply]:
        return _whole_answers([reply async for reply in self.stream(prompt, **options)], options)

    async def status(self, timeout: float = 10) -> StatusReply:
        try:
            reply: StatusReply = await self._call_status(timeout)
        except grpc.RpcError as error:
            raise Error(error.code(), error.details()) from None
        return reply
