"""The tools of the Responses API, which the model sees as one flat list of functions."""

from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

from splitserve.gateway.bodies import FAIL_FAST, at_most
from splitserve.gateway.errors import ApiError
from splitserve.gateway.fields import Body, by_type, to_json_text
from splitserve.gateway.settings import keep_only_tools
from splitserve.rpc import limits
from splitserve.v1.router_pb2 import GenerateRequest, TextFormat, Tool

# The router holds the argument of this name to a tool's format.
INPUT_ARGUMENT = "input"


class FunctionTool(Body):
    type: Literal["function"]
    name: str
    description: str = ""
    parameters: dict[str, Any] = {}
    strict: bool = False

    def to_grpc(self, name: str) -> Tool:
        parameters = to_json_text(self.parameters)
        return Tool(
            name=name, description=self.description, parameters_json=parameters, strict=self.strict
        )


class InputFormat(Body):
    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class CustomTool(Body):
    """Models are trained on functions, so the text that this tool takes is one's only argument."""

    type: Literal["custom"]
    name: str
    description: str = ""
    format: InputFormat = InputFormat()

    def to_grpc(self, name: str) -> Tool:
        argument = {"type": "string"}
        input_format = None
        if self.format.type == "grammar":
            syntax = self.format.syntax
            definition = self.format.definition
            if not definition:
                raise ApiError(400, f"The format of {name[:128]} lacks its definition.", "tools")
            argument["description"] = f"Text that matches this ({syntax}):\n{definition}"
            is_regex = syntax == "regex"
            input_format = (
                TextFormat(regex=definition) if is_regex else TextFormat(grammar=definition)
            )
        parameters = {
            "type": "object",
            "properties": {INPUT_ARGUMENT: argument},
            "required": [INPUT_ARGUMENT],
            "additionalProperties": False,
        }
        return Tool(
            name=name,
            description=self.description,
            parameters_json=to_json_text(parameters),
            strict=True,
            input_format=input_format,
        )


PlainTool = Annotated[
    FunctionTool | CustomTool, Field(discriminator="type"), by_type(FunctionTool, CustomTool)
]


class NamespaceTool(Body):
    type: Literal["namespace"]
    name: str
    description: str = ""
    tools: Annotated[list[PlainTool], FAIL_FAST, at_most(limits.TOOLS)]


AnyTool = Annotated[
    FunctionTool | CustomTool | NamespaceTool,
    Field(discriminator="type"),
    by_type(FunctionTool, CustomTool, NamespaceTool),
]
Tools = Annotated[list[AnyTool], FAIL_FAST, at_most(limits.TOOLS)]


class NamedTool(Body):
    type: Literal["function", "custom"]
    name: Annotated[str, Field(min_length=1)]
    namespace: str | None = None


class AllowedTools(Body):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[
        list[Annotated[NamedTool, by_type(NamedTool)]], FAIL_FAST, at_most(limits.TOOLS)
    ]


ToolChoice = Annotated[
    Literal["auto", "none", "required"] | NamedTool | AllowedTools, by_type(NamedTool, AllowedTools)
]


class Declared(NamedTuple):
    tool: FunctionTool | CustomTool
    namespace: str | None


def flat_name(name: str, namespace: str | None) -> str:
    """The name by which the model knows a tool, as in DeepSeek's own API."""
    return f"{namespace}__{name}" if namespace else name


def by_flat_name(tools: Iterable[AnyTool]) -> dict[str, Declared]:
    """A tool that is declared again replaces the earlier one."""
    declared: dict[str, Declared] = {}
    for entry in _flatten(tools):
        name = flat_name(entry.tool.name, entry.namespace)
        if declared.get(name, entry).namespace != entry.namespace:
            raise ApiError(
                400, f"Two tools would both be called {name[:128]}. Rename one.", "tools"
            )
        declared[name] = entry
        limits.TOOLS.check(len(declared))
    return declared


def _flatten(tools: Iterable[AnyTool]) -> Iterator[Declared]:
    for tool in tools:
        if isinstance(tool, NamespaceTool):
            yield from (Declared(member, tool.name) for member in tool.tools)
        else:
            yield Declared(tool, None)


def add_tools(request: GenerateRequest, declared: dict[str, Declared], choice: ToolChoice) -> None:
    request.tools.extend(entry.tool.to_grpc(name) for name, entry in declared.items())
    if isinstance(choice, AllowedTools):
        request.tool_choice = choice.mode
        keep_only_tools(request, {flat_name(each.name, each.namespace) for each in choice.tools})
    elif isinstance(choice, NamedTool):
        request.tool_choice = "required"
        request.required_tool = flat_name(choice.name, choice.namespace)
    else:
        request.tool_choice = choice
