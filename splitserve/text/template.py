"""Renders chat templates, in a sandbox as they come with the checkpoint."""

import json
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import CallBlock, Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from splitserve.errors import InvalidRequestError, UserError
from splitserve.text.control_markers import BREAK

# transformers defines these in every rendering, and templates test them with `is none`.
_DEFAULT_VARIABLES = {"add_generation_prompt": True, "tools": None, "documents": None}


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training. Here it only writes them."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> Node:
        tag = next(parser.stream)
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return CallBlock(self.call_method("_write"), [], [], body, lineno=tag.lineno)

    def _write(self, caller: Callable[[], str]) -> str:
        return caller()


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        # Templates are written against these settings and helpers of transformers.
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _raise_exception
        environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
        try:
            self._template = environment.from_string(source) if source else None
        except jinja2.TemplateSyntaxError as error:
            raise UserError(
                f"The chat template is not valid Jinja at line {error.lineno}: {error.message}"
            ) from None
        self.source = source
        self._special_tokens = dict(special_tokens)

    def render(self, messages: list[dict[str, Any]], variables: Mapping[str, Any]) -> str:
        if self._template is None:
            raise InvalidRequestError(
                "This model has no chat template. Send a plain prompt, or start the server "
                "with --chat-template."
            )
        context = {**self._special_tokens, **_DEFAULT_VARIABLES, **variables}
        try:
            return self._template.render(context | {"messages": messages})
        except Exception as error:
            # A template is a program, and may fail in any way.
            cause = str(error).replace(BREAK, "")
            raise InvalidRequestError(f"The chat template refused the messages: {cause}") from None


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
