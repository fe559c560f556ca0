"""The request bodies. Types are checked here; the router checks ranges, for gRPC clients too.

The OpenAPI document publishes the name, docstring and fields of every body that a route takes.
"""

import json
from abc import abstractmethod
from typing import Annotated, Any, Literal

import pydantic
from pydantic import Field, StrictInt, StrictStr

from splitserve.gateway.bodies import FAIL_FAST, at_most
from splitserve.gateway.errors import ApiError
from splitserve.rpc import limits
from splitserve.rpc.sizes import check_answer_products
from splitserve.v1.router_pb2 import DetokenizeRequest, GenerateRequest

Int32 = Annotated[int, Field(ge=-(2**31), lt=2**31)]
Int64 = Annotated[int, Field(ge=-(2**63), lt=2**63)]
TokenId = Annotated[StrictInt, Field(ge=0, lt=2**31)]
TokenIds = Annotated[list[TokenId], FAIL_FAST]

# These features would change the answer, so they are refused and not ignored. Each is listed with
# the values that ask for nothing, which are accepted.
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
    def _drop_nulls_and_refuse_unsupported(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        fields = {name: value for name, value in fields.items() if value is not None}
        for name in fields.keys() & _UNSUPPORTED.keys():
            if fields[name] not in _UNSUPPORTED[name]:
                raise ValueError(f"{name} is not supported")
        return fields


class StreamOptions(Body):
    include_usage: bool = False


class JsonSchema(Body):
    value: dict[str, Any] = Field({}, alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def as_schema(self) -> str:
        """The JSON Schema that the answer must fit, or "" if it is free."""
        if self.type == "text":
            return ""
        if self.type == "json_object":
            return '{"type": "object"}'
        if self.json_schema is None:
            raise ApiError(400, "response_format lacks its json_schema.", "response_format")
        return to_json_text(self.json_schema.value)


def to_json_text(value: dict[str, Any]) -> str:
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
    stop: Annotated[str | list[str], at_most(limits.STOPS)] = []
    stop_token_ids: Annotated[TokenIds, at_most(limits.STOP_TOKENS)] = []
    ignore_eos: bool = False
    temperature: float | None = None
    top_k: Int32 | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float = 0
    frequency_penalty: float = 0
    repetition_penalty: float | None = None
    logit_bias: Annotated[dict[Int32, float], FAIL_FAST, at_most(limits.LOGIT_BIASES)] = {}
    seed: Int64 | None = None
    priority: Int64 = 0
    skip_special_tokens: bool | None = None
    add_special_tokens: bool | None = None
    response_format: ResponseFormat | None = None

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False

    @pydantic.field_validator("stop", mode="before")
    @classmethod
    def _stop_as_list(cls, stop: Any) -> Any:
        if not isinstance(stop, str):
            return stop
        return [stop] if stop else []

    @abstractmethod
    def to_grpc(self) -> list[GenerateRequest]:
        """Makes one request for each prompt."""

    def _shared_settings(self) -> GenerateRequest:
        """Makes a request that has everything in this class, and no prompt."""
        names = GenerationBody.model_fields.keys() & GenerateRequest.DESCRIPTOR.fields_by_name
        request = GenerateRequest(**{name: getattr(self, name) for name in names})
        # The response gives each prompt's request an id of its own.
        request.ClearField("request_id")
        if self.max_completion_tokens is not None:
            request.max_tokens = self.max_completion_tokens
        request.json_schema = self.response_format.as_schema() if self.response_format else ""
        return request


class CompletionBody(GenerationBody):
    prompt: (
        StrictStr
        | TokenIds
        | Annotated[list[StrictStr], FAIL_FAST]
        | Annotated[list[TokenIds], FAIL_FAST]
    )
    # This is the default of OpenAI's API.
    max_tokens: Int32 | None = 16
    logprobs: Int32 | None = None
    echo: bool = False

    @pydantic.field_validator("prompt", mode="wrap")
    @classmethod
    def _explain_prompt_forms(
        cls, prompt: Any, check: pydantic.ValidatorFunctionWrapHandler
    ) -> Any:
        if isinstance(prompt, list) and prompt:
            _check_prompt_counts(prompt)
        try:
            return check(prompt)
        except pydantic.ValidationError:
            raise ValueError("should be a string, token ids, or a list of either") from None

    def to_grpc(self) -> list[GenerateRequest]:
        prompts = self._prompts()
        settings = self._shared_settings()
        settings.MergeFrom(GenerateRequest(logprobs=self.logprobs, echo=self.echo))
        if len(prompts) > 1:
            _check_prompt_list(prompts, settings)
        requests = []
        for prompt in prompts:
            if prompt == []:
                raise ApiError(400, "The prompt is empty.", "prompt")
            request = GenerateRequest()
            if isinstance(prompt, str):
                request.prompt = prompt
            else:
                request.prompt_token_ids.extend(prompt)
            request.MergeFrom(settings)
            requests.append(request)
        return requests

    def _prompts(self) -> list[str | list[int]]:
        given: Any = self.prompt
        is_one_prompt = isinstance(given, str) or not given or isinstance(given[0], int)
        return [given] if is_one_prompt else list(given)


def _check_prompt_counts(prompt: list[Any]) -> None:
    """The list has not been validated yet."""
    if isinstance(prompt[0], str | list):
        limits.ALL_ANSWERS.check(len(prompt))
        limits.TOKEN_IDS.check(sum(len(each) for each in prompt if isinstance(each, list)))
    else:
        limits.TOKEN_IDS.check(len(prompt))


def _check_prompt_list(prompts: list[str | list[int]], settings: GenerateRequest) -> None:
    """Each prompt goes to a router by itself, so only the gateway can limit their sums."""
    answers = settings.n or 1
    tokens = sum(len(prompt) for prompt in prompts if isinstance(prompt, list))
    text_bytes = sum(len(prompt.encode()) for prompt in prompts if isinstance(prompt, str))
    check_answer_products(settings, tokens, answers, len(prompts))
    limits.PROMPT_LIST_BYTES.check(text_bytes)
    limits.ALL_PROMPT_BYTES.check(text_bytes * answers)
    limits.ALL_SETTINGS_BYTES.check(settings.ByteSize() * len(prompts))


class DetokenizeBody(Body):
    model: str = ""
    tokens: Annotated[TokenIds, at_most(limits.TOKEN_IDS)]

    def to_grpc(self) -> DetokenizeRequest:
        return DetokenizeRequest(token_ids=self.tokens, model=self.model)
