"""The fields that every dialect takes under vLLM's names: sampling, formats and reasoning."""

from typing import Annotated, Any, Literal

import pydantic
from pydantic import AliasChoices, Field

from splitserve.gateway import unsupported
from splitserve.gateway.bodies import FAIL_FAST, at_most
from splitserve.gateway.errors import ApiError
from splitserve.gateway.fields import Body, Int32, Int64, TokenIds, to_json_text
from splitserve.rpc import limits
from splitserve.v1.router_pb2 import GenerateRequest

ANY_OBJECT = '{"type": "object"}'

# vLLM's older names and SGLang's stand for these fields of `structured_outputs`.
_FORMAT_ALIASES = {
    "guided_json": "json",
    "guided_regex": "regex",
    "guided_choice": "choice",
    "guided_grammar": "grammar",
    "json_schema": "json",
    "regex": "regex",
    "ebnf": "grammar",
}
_ONE_FORMAT = "Give only one format, in response_format or in structured_outputs"

Text = Annotated[str, Field(min_length=1)]


class StructuredOutputs(Body):
    unsupported = unsupported.STRUCTURED_OUTPUTS

    json_schema: dict[str, Any] | Text | None = Field(None, alias="json")
    json_object: bool = False
    regex: Text | None = None
    choice: Annotated[list[str], FAIL_FAST, Field(min_length=1)] | None = None
    grammar: Text | None = None

    @pydantic.model_validator(mode="after")
    def _has_one_format(self) -> "StructuredOutputs":
        formats = [
            self.json_schema,
            self.json_object or None,
            self.regex,
            self.choice,
            self.grammar,
        ]
        if sum(given is not None for given in formats) > 1:
            raise ValueError(_ONE_FORMAT)
        return self

    def add_to(self, request: GenerateRequest) -> None:
        if isinstance(self.json_schema, dict):
            request.json_schema = to_json_text(self.json_schema)
        elif self.json_schema or self.json_object:
            request.json_schema = self.json_schema or ANY_OBJECT
        elif self.regex:
            request.text_format.regex = self.regex
        elif self.grammar:
            request.text_format.grammar = self.grammar
        elif self.choice:
            request.text_format.choices.extend(self.choice)


class ThinkingSwitch(Body):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Int32 | None = None

    @property
    def is_on(self) -> bool:
        return self.type != "disabled"

    def add_budget_to(self, request: GenerateRequest) -> None:
        if self.budget_tokens is not None:
            request.thinking_token_budget = self.budget_tokens


class Settings(Body):
    """Fields that the router takes under the same name stay unset if the client left them so."""

    unsupported = unsupported.EVERY_API

    model: str = ""
    cache_salt: str = Field("", validation_alias=AliasChoices("cache_salt", "extra_key"))
    min_tokens: Int32 = 0
    stop: Annotated[str | list[str], at_most(limits.STOPS)] = []
    stop_token_ids: Annotated[TokenIds, at_most(limits.STOP_TOKENS)] = []
    include_stop_str_in_output: bool = Field(
        False, validation_alias=AliasChoices("include_stop_str_in_output", "no_stop_trim")
    )
    ignore_eos: bool = False
    temperature: float | None = None
    top_k: Int32 | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float = 0
    frequency_penalty: float = 0
    repetition_penalty: float | None = None
    logit_bias: Annotated[dict[Int32, float], FAIL_FAST, at_most(limits.LOGIT_BIASES)] = {}
    allowed_token_ids: (
        Annotated[TokenIds, Field(min_length=1), at_most(limits.ALLOWED_TOKENS)] | None
    ) = None
    bad_words: Annotated[list[str], FAIL_FAST, at_most(limits.BAD_WORDS)] = []
    seed: Int64 | None = None
    priority: Int64 = 0
    skip_special_tokens: bool | None = None
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: Int32 | None = None
    truncation_side: Literal["left", "right"] | None = None
    thinking_token_budget: Int32 | None = Field(
        None, validation_alias=AliasChoices("thinking_token_budget", "thinking_budget")
    )
    structured_outputs: StructuredOutputs | None = None
    stream: bool = False

    @pydantic.model_validator(mode="before")
    @classmethod
    def _gather_format_aliases(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        formats = [
            {name: fields[alias]}
            for alias, name in _FORMAT_ALIASES.items()
            if fields.get(alias) not in (None, "")
        ]
        if not formats:
            return fields
        if len(formats) > 1 or fields.get("structured_outputs"):
            raise ValueError(_ONE_FORMAT)
        return fields | {"structured_outputs": formats[0]}

    @pydantic.field_validator("stop", mode="before")
    @classmethod
    def _stop_as_list(cls, stop: Any) -> Any:
        if not isinstance(stop, str):
            return stop
        return [stop] if stop else []

    def new_request(self) -> GenerateRequest:
        """Makes a request that has everything in this class, and no prompt."""
        request = GenerateRequest(**{name: getattr(self, name) for name in _ROUTERS_FIELDS})
        if self.structured_outputs:
            self.structured_outputs.add_to(request)
        return request


_ROUTERS_FIELDS = Settings.model_fields.keys() & GenerateRequest.DESCRIPTOR.fields_by_name


def set_json_schema(request: GenerateRequest, schema: str, strict: bool | None = None) -> None:
    """Only a client that says that its schema is not strict gets it relaxed."""
    if request.json_schema or request.HasField("text_format"):
        raise ApiError(400, f"{_ONE_FORMAT}.", "structured_outputs")
    request.json_schema = schema
    request.relax_json_schema = strict is False


def set_reasoning(
    request: GenerateRequest, thinks: bool | None, effort: str | None, variables: dict[str, Any]
) -> None:
    """The client's own template `variables` count first, then `thinks`, and then the effort."""
    asked: dict[str, Any] = {}
    if effort:
        asked["reasoning_effort"] = effort
        thinks = effort != "none" if thinks is None else thinks
    if thinks is not None and not variables.keys() & {"thinking", "enable_thinking"}:
        asked["thinking"] = thinks
        if not thinks:
            # R1's template has no switch, so its reasoning is closed as soon as it opens.
            request.thinking_token_budget = 0
    request.chat_template_kwargs_json = to_json_text(asked | variables)


def set_token_cap(request: GenerateRequest, cap: int | None) -> None:
    """Agents send one large cap however long the conversation has grown, so it is cut to fit."""
    request.fit_max_tokens = True
    if cap is not None:
        request.max_tokens = min(cap, limits.ALL_ANSWER_TOKENS.most)


def keep_only_tools(request: GenerateRequest, names: set[str]) -> None:
    if unknown := names - {tool.name for tool in request.tools}:
        message = f"tool_choice allows {min(unknown)[:128]}, which is not in tools."
        raise ApiError(400, message, "tool_choice")
    for index in reversed(range(len(request.tools))):
        if request.tools[index].name not in names:
            del request.tools[index]
