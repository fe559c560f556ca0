"""Errors that are shown to people as one message, with no traceback."""

from collections.abc import Mapping, Sequence
from typing import Any

_MAX_QUOTED_CHARACTERS = 40


class UserError(Exception):
    """A command cannot go on. The message names the cause and, where there is one, the remedy."""


class InvalidRequestError(Exception):
    """A request can never be served as it stands: INVALID_ARGUMENT, or 400 over HTTP."""


class PromptTooLongError(InvalidRequestError):
    """A prompt leaves no room in the context. Agents then shorten their conversation."""

    def __init__(self, message: str, tokens: int, most: int) -> None:
        super().__init__(message)
        # A very long prompt is not tokenized to its end, so it may have more than this.
        self.tokens = tokens
        self.most = most


def describe_invalid(problems: Sequence[Mapping[str, Any]]) -> str:
    """Words the first of pydantic's findings as "field: what is wrong"."""
    problem = problems[0]
    field = ".".join(str(part)[:_MAX_QUOTED_CHARACTERS] for part in problem["loc"])
    message = str(problem["msg"]).removeprefix("Value error, ")
    given = problem.get("input")
    if isinstance(given, str | int | float) and len(repr(given)) <= _MAX_QUOTED_CHARACTERS:
        message += f", not {given!r}"
    return f"{field}: {message}" if field else message
