"""The request bodies. Types are checked here; the router checks ranges, for gRPC clients too."""

import codecs
import json
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field, StrictInt, StrictStr

from splitserve.errors import describe_invalid
from splitserve.gateway.errors import ApiError
from splitserve.v1.router_pb2 import GenerateRequest

Int32 = Annotated[int, Field(ge=-(2**31), lt=2**31)]
TokenId = Annotated[StrictInt, Field(ge=0, lt=2**31)]

MAX_BODY_BYTES = 32 << 20
MAX_PROMPTS = 512

# Features that would change the answer, with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "functions": ([],),
    "function_call": ("none",),
    "audio": (),
    "modalities": (["text"],),
    "prediction": (),
    "web_search_options": (),
    "structured_outputs": (),
    "guided_json": (),
    "guided_regex": (),
    "guided_choice": (),
    "guided_grammar": (),
    "prompt_logprobs": (),
    "prompt_embeds": (),
    "suffix": ("",),
    "best_of": (1,),
    "use_beam_search": (False,),
    "include_stop_str_in_output": (False,),
    "truncate_prompt_tokens": (),
    "allowed_token_ids": (),
    "bad_words": ([],),
    "logits_processors": ([],),
    "chat_template": (),
    "documents": ([],),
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

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            return cls.model_validate_json(body.removeprefix(codecs.BOM_UTF8))
        except pydantic.ValidationError as error:
            problems = error.errors()
            param = str(problems[0]["loc"][0]) if problems[0]["loc"] else None
            raise ApiError(400, f"{describe_invalid(problems)}.", param) from None


class StreamOptions(Body):
    include_usage: bool = False


class JsonSchema(Body):
    value: dict[str, Any] = Field({}, alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def as_schema(self) -> str:
        if self.type != "json_schema":
            return '{"type": "object"}' if self.type == "json_object" else ""
        if self.json_schema is None:
            raise ApiError(400, "response_format lacks its json_schema.", "response_format")
        return to_text(self.json_schema.value)


def to_text(value: dict[str, Any]) -> str:
    return json.dumps(value, ensure_ascii=False)


class GenerationBody(Body):
    """Fields that the router takes under the same name stay unset if the client left them so."""

    model: str = ""
    request_id: str = ""
    cache_salt: str = ""
    n: Int32 | None = None
    max_tokens: Int32 | None = None
    max_completion_tokens: Int32 | None = None
    min_tokens: Int32 = 0
    stop: str | list[str] = []
    stop_token_ids: list[TokenId] = []
    ignore_eos: bool = False
    temperature: float | None = None
    top_k: Int32 | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float = 0
    frequency_penalty: float = 0
    repetition_penalty: float | None = None
    logit_bias: dict[Int32, float] = {}
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    skip_special_tokens: bool | None = None
    add_special_tokens: bool | None = None
    response_format: ResponseFormat | None = None

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False

    @pydantic.field_validator("stop", mode="before")
    @classmethod
    def _one_or_many(cls, stop: Any) -> Any:
        return ([stop] if stop else []) if isinstance(stop, str) else stop

    def to_grpc(self) -> list[GenerateRequest]:
        """One request for each prompt."""
        shared = GenerationBody.model_fields.keys() & GenerateRequest.DESCRIPTOR.fields_by_name
        request = GenerateRequest(**{name: getattr(self, name) for name in shared})
        if self.max_completion_tokens is not None:
            request.max_tokens = self.max_completion_tokens
        request.json_schema = self.response_format.as_schema() if self.response_format else ""
        return [request]


class CompletionBody(GenerationBody):
    prompt: StrictStr | list[TokenId] | list[StrictStr] | list[list[TokenId]]
    max_tokens: Int32 | None = 16  # as in OpenAI's API
    logprobs: Int32 | None = None
    echo: bool = False

    @pydantic.field_validator("prompt", mode="wrap")
    @classmethod
    def _explained(cls, prompt: Any, check: pydantic.ValidatorFunctionWrapHandler) -> Any:
        try:
            return check(prompt)
        except pydantic.ValidationError:
            raise ValueError("should be a string, token ids, or a list of either") from None

    def to_grpc(self) -> list[GenerateRequest]:
        given: Any = self.prompt
        is_list = isinstance(given, list) and given and not isinstance(given[0], int)
        prompts, (shared,) = given if is_list else [given], super().to_grpc()
        if len(prompts) > 1 and len(prompts) * (self.n or 1) > MAX_PROMPTS:
            raise ApiError(400, f"The prompts times n must be at most {MAX_PROMPTS}.", "prompt")
        if len(prompts) * shared.ByteSize() > MAX_BODY_BYTES:
            raise ApiError(400, "The settings are too large to repeat for each prompt.", "prompt")
        requests = []
        for prompt in prompts:
            if prompt == []:
                raise ApiError(400, "The prompt is empty.", "prompt")
            own = {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt}
            requests.append(GenerateRequest(**own, logprobs=self.logprobs, echo=self.echo))
            requests[-1].MergeFrom(shared)
        return requests


class DetokenizeBody(Body):
    model: str = ""
    tokens: list[TokenId]
