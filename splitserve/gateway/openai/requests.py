"""The request bodies of completions, and what chats have in common with them."""

from abc import abstractmethod
from typing import Annotated, Any, Literal

import pydantic
from pydantic import Field, StrictStr

from splitserve.gateway.bodies import FAIL_FAST, at_most
from splitserve.gateway.errors import ApiError
from splitserve.gateway.fields import Body, Int32, TokenIds, to_json_text
from splitserve.gateway.settings import ANY_OBJECT, Settings, set_json_schema
from splitserve.rpc import limits
from splitserve.rpc.sizes import check_answer_products
from splitserve.v1.router_pb2 import DetokenizeRequest, GenerateRequest


class StreamOptions(Body):
    include_usage: bool = False
    # It is left out of the default that the OpenAPI document gives, which stays as released.
    continuous_usage_stats: bool = Field(default=False, exclude=True)


class JsonSchema(Body):
    value: dict[str, Any] = Field({}, alias="schema")
    strict: bool | None = None


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def add_to(self, request: GenerateRequest) -> None:
        if self.type == "json_object":
            set_json_schema(request, ANY_OBJECT)
        elif self.type == "json_schema":
            if self.json_schema is None:
                raise ApiError(400, "response_format lacks its json_schema.", "response_format")
            set_json_schema(request, to_json_text(self.json_schema.value), self.json_schema.strict)


class GenerationBody(Settings):
    request_id: str = ""
    n: Int32 | None = None
    max_tokens: Int32 | None = None
    max_completion_tokens: Int32 | None = None
    response_format: ResponseFormat | None = None
    prompt_logprobs: Annotated[int, Field(ge=0, le=limits.LOGPROBS.most)] | None = None
    echo: bool = False

    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    @abstractmethod
    def to_grpc(self) -> list[GenerateRequest]:
        """Makes one request for each prompt."""

    def new_request(self) -> GenerateRequest:
        request = super().new_request()
        cap = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        request.MergeFrom(GenerateRequest(n=self.n, max_tokens=cap))
        if self.response_format:
            self.response_format.add_to(request)
        if self.prompt_logprobs is not None:
            request.echo = True
            request.prompt_logprobs = self.prompt_logprobs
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
    suffix: str = ""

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
        settings = self.new_request()
        settings.MergeFrom(
            GenerateRequest(logprobs=self.logprobs, echo=self.echo, suffix=self.suffix)
        )
        if self.echo and self.logprobs is not None:
            # The prompt is scored once, for both `echo` and `prompt_logprobs`.
            settings.prompt_logprobs = max(self.logprobs, self.prompt_logprobs or 0)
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
