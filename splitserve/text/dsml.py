"""DSML, in which DeepSeek-V3.2 and V4 write a call's arguments: one tag for each parameter."""

import json
import re
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from splitserve.text.stops import start_of_partial

MARK = "｜DSML｜"
VALUE_END = f"</{MARK}parameter>"
_VALUE_BEGIN = re.compile(f'<{MARK}parameter name="([^"]*)"(?: string="(true|false)")?>')


def value_begin(name: str, is_string: bool) -> str:
    return f'<{MARK}parameter name="{name}" string="{json.dumps(is_string)}">'


def write(arguments: dict[str, Any]) -> str:
    return "\n".join(
        value_begin(name, isinstance(value, str))
        + (value if isinstance(value, str) else _to_json(value))
        + VALUE_END
        for name, value in arguments.items()
    )


class Output(NamedTuple):
    text: str
    is_stray: bool = False  # it stood outside any parameter, so it is no part of the JSON


class ParameterReader:
    """Turns one call's parameters into a JSON object as they arrive.

    Strings pass at once. Other values wait until they are whole, and are quoted if they are not
    JSON. A call that has a JSON object in place of tags passes as it is.
    """

    def __init__(self) -> None:
        self._held = ""
        self._within: Literal["gap", "string", "value", "object"] = "gap"
        self._has_begun = False

    def push(self, text: str) -> Iterator[Output]:
        self._held += text
        if not self._has_begun and self._held.lstrip().startswith("{"):
            self._held, self._within, self._has_begun = self._held.lstrip(), "object", True
        while self._within != "object":
            if self._within == "gap" and (tag := _VALUE_BEGIN.search(self._held)):
                yield from self._release(tag.start(), skip=len(tag[0]))
                self._within = "string" if tag[2] == "true" else "value"
                quote = '"' * (self._within == "string")
                yield Output(f"{', ' if self._has_begun else '{'}{_to_json(tag[1])}: {quote}")
                self._has_begun = True
            elif self._within != "gap" and (at := self._held.find(VALUE_END)) >= 0:
                yield from self._release(at, skip=len(VALUE_END))
                yield from self._end_value()
            else:
                break
        if self._within == "string":
            yield from self._release(start_of_partial(self._held, VALUE_END))
        elif self._within == "object":
            yield from self._release(len(self._held.rstrip()))

    def rest(self, is_whole: bool) -> Iterator[Output]:
        """A call that was cut off stays open, so that no client takes it for a whole one."""
        if self._within == "value" and not is_whole:
            self._within = "object"
        if self._within == "object":
            self._held = self._held.rstrip()
        yield from self._release(len(self._held))
        if is_whole and self._within != "object":
            yield from self._end_value()
            yield Output("}" if self._has_begun else "{}")

    def _end_value(self) -> Iterator[Output]:
        if self._within == "string":
            yield Output('"')
        self._within = "gap"

    def _release(self, length: int, skip: int = 0) -> Iterator[Output]:
        text, self._held = self._held[:length], self._held[length + skip :]
        if self._within == "value":
            yield Output(text.strip() if _is_json(text) else _to_json(text))
        elif self._within == "gap":
            if text.strip():
                yield Output(text, is_stray=True)
        elif text:
            yield Output(_to_json(text)[1:-1] if self._within == "string" else text)


def _to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _is_json(text: str) -> bool:
    try:
        json.loads(text, parse_constant=int)  # which refuses NaN and Infinity
    except (ValueError, RecursionError):
        return False
    return True
