"""The request bodies. Types are checked here; the router checks ranges, for gRPC clients too."""

import codecs
import json
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field, StrictInt, StrictStr

from splitserve.errors import describe_invalid
from splitserve.gateway.errors import ApiError
from splitserve.v1.router_pb2 import ChatMessage, GenerateRequest

Int32 = Annotated[int, Field(ge=-(2**31), lt=2**31)]
TokenId = Annotated[StrictInt, Field(ge=0, lt=2**31)]

# Features that would change the answer, with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "functions": ([],),
    "response_format": ({"type": "text"},),
    "structured_outputs": (),
    "guided_json": (),
    "guided_regex": (),
    "guided_choice": (),
    "guided_grammar": (),
    "echo": (False,),
    "prompt_logprobs": (),
    "suffix": ("",),
    "best_of": (1,),
    "use_beam_search": (False,),
    "continue_final_message": (False,),
    "add_generation_prompt": (True,),
    "include_stop_str_in_output": (False,),
    "truncate_prompt_tokens": (),
    "allowed_token_ids": (),
    "bad_words": ([],),
    "chat_template": (),
    "tool_calls": ([],),
}


class Body(pydantic.BaseModel):
    """Null means absent, and unknown fields are ignored."""

    @pydantic.model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        fields = {name: value for name, value in fields.items() if value is not None}
        for name in fields.keys() & _UNSUPPORTED.keys():
            if fields[name] not in _UNSUPPORTED[name]:
                raise ValueError(f"{name} is not supported")
        return fields


class StreamOptions(Body):
    include_usage: bool = False


class GenerationBody(Body):
    """Fields that the router takes under the same name stay unset if the client left them so."""

    model: str = ""
    request_id: str = ""
    cache_salt: str = ""
    n: Int32 | None = None
    max_tokens: Int32 | None = None
    max_completion_tokens: Int32 | None = None
    min_tokens: Int32 = 0
    stop: list[str] = []
    stop_token_ids: list[TokenId] = []
    ignore_eos: bool = False
    temperature: float | None = None
    top_k: Int32 = 0
    top_p: float | None = None
    min_p: float = 0
    presence_penalty: float = 0
    frequency_penalty: float = 0
    repetition_penalty: float | None = None
    logit_bias: dict[Int32, float] = {}
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    skip_special_tokens: bool | None = None

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False

    @pydantic.field_validator("stop", mode="before")
    @classmethod
    def _one_or_many(cls, stop: Any) -> Any:
        return ([stop] if stop else []) if isinstance(stop, str) else stop

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            return cls.model_validate_json(body.removeprefix(codecs.BOM_UTF8))
        except pydantic.ValidationError as error:
            problems = error.errors()
            param = str(problems[0]["loc"][0]) if problems[0]["loc"] else None
            raise ApiError(400, f"{describe_invalid(problems)}.", param) from None

    def to_grpc(self) -> GenerateRequest:
        shared = GenerationBody.model_fields.keys() & GenerateRequest.DESCRIPTOR.fields_by_name
        request = GenerateRequest(**{name: getattr(self, name) for name in shared})
        if self.max_completion_tokens is not None:
            request.max_tokens = self.max_completion_tokens
        return request


class TextPart(Body):
    type: Literal["text"]
    text: str


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: list[TextPart] = []
    name: str | None = None

    @pydantic.field_validator("content", mode="before")
    @classmethod
    def _as_parts(cls, content: Any) -> Any:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    @pydantic.model_validator(mode="after")
    def _has_content(self) -> Self:
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError(f"a {self.role} message needs content")
        return self

    def to_grpc(self) -> ChatMessage:
        role = "system" if self.role == "developer" else self.role
        return ChatMessage(
            role=role, content="\n".join(p.text for p in self.content), name=self.name
        )


class ChatBody(GenerationBody):
    messages: Annotated[list[Message], Field(min_length=1)]
    logprobs: bool = False
    top_logprobs: Int32 = 0
    chat_template_kwargs: dict[str, Any] = {}

    def to_grpc(self) -> GenerateRequest:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
        request = super().to_grpc()
        request.messages.extend(message.to_grpc() for message in self.messages)
        request.chat_template_kwargs_json = json.dumps(self.chat_template_kwargs)
        if self.logprobs:
            request.logprobs = self.top_logprobs
        return request


class CompletionBody(GenerationBody):
    prompt: StrictStr | list[TokenId]
    max_tokens: Int32 | None = 16  # as in OpenAI's API
    logprobs: Int32 | None = None

    @pydantic.field_validator("prompt", mode="wrap")
    @classmethod
    def _one_prompt(cls, prompt: Any, check: pydantic.ValidatorFunctionWrapHandler) -> Any:
        if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list):
            prompt = prompt[0]
        try:
            return check(prompt)
        except pydantic.ValidationError:
            raise ValueError("should be one string or one list of token ids") from None

    def to_grpc(self) -> GenerateRequest:
        request = super().to_grpc()
        if isinstance(self.prompt, str):
            request.prompt = self.prompt
        elif self.prompt:
            request.prompt_token_ids.extend(self.prompt)
        else:
            raise ApiError(400, "The prompt is empty.", "prompt")
        if self.logprobs is not None:
            request.logprobs = self.logprobs
        return request
