"""DSML, in which DeepSeek-V3.2 and V4 write a call's arguments: one tag for each parameter."""

import json
import re
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from splitserve.text.stops import start_of_partial

MARK = "｜DSML｜"
VALUE_END = f"</{MARK}parameter>"
_VALUE_BEGIN = re.compile(
    f'<{MARK}parameter name="(?P<name>[^"]*)"(?: string="(?P<is_string>true|false)")?>'
)


def value_begin(name: str, is_string: bool) -> str:
    return f'<{MARK}parameter name="{name}" string="{json.dumps(is_string)}">'


def write(arguments: dict[str, Any]) -> str:
    """A string is written bare, and any other value as JSON."""
    parameters = []
    for name, value in arguments.items():
        is_string = isinstance(value, str)
        text = value if is_string else _to_json(value)
        parameters.append(value_begin(name, is_string) + text + VALUE_END)
    return "\n".join(parameters)


class ArgumentsDelta(NamedTuple):
    """The next piece of a call's arguments, as JSON text."""

    text: str
    # Stray text stood outside any parameter, so it is no part of the JSON.
    is_stray: bool = False


# A reader is between parameters, in a string parameter, in a JSON one, or passing text unchanged.
_State = Literal["between", "string", "json", "verbatim"]


class ParameterReader:
    """Turns one call's parameters into a JSON object as they arrive.

    Strings pass at once. Other values wait until they are whole, and are quoted if they are not
    JSON. A call that has a JSON object in place of tags passes as it is.
    """

    def __init__(self) -> None:
        self._held = ""
        self._state: _State = "between"
        self._has_opened_object = False

    def push(self, text: str) -> Iterator[ArgumentsDelta]:
        self._held += text
        if not self._has_opened_object and self._held.lstrip().startswith("{"):
            self._held = self._held.lstrip()
            self._state = "verbatim"
            self._has_opened_object = True
        while self._state != "verbatim":
            if self._state == "between":
                tag = _VALUE_BEGIN.search(self._held)
                if not tag:
                    break
                yield from self._begin_value(tag)
            else:
                end = self._held.find(VALUE_END)
                if end < 0:
                    break
                yield from self._release(end, skip=len(VALUE_END))
                yield from self._end_value()
        if self._state == "string":
            yield from self._release(start_of_partial(self._held, VALUE_END))
        elif self._state == "verbatim":
            yield from self._release(len(self._held.rstrip()))

    def rest(self, is_whole: bool) -> Iterator[ArgumentsDelta]:
        """Ends the call. One that was cut off stays open, so no client takes it for a whole one."""
        if self._state == "json" and not is_whole:
            self._state = "verbatim"
        if self._state == "verbatim":
            self._held = self._held.rstrip()
        yield from self._release(len(self._held))
        if is_whole and self._state != "verbatim":
            yield from self._end_value()
            yield ArgumentsDelta("}" if self._has_opened_object else "{}")

    def _begin_value(self, tag: re.Match[str]) -> Iterator[ArgumentsDelta]:
        yield from self._release(tag.start(), skip=len(tag.group()))
        is_string = tag["is_string"] == "true"
        self._state = "string" if is_string else "json"
        separator = ", " if self._has_opened_object else "{"
        quote = '"' if is_string else ""
        yield ArgumentsDelta(f"{separator}{_to_json(tag['name'])}: {quote}")
        self._has_opened_object = True

    def _end_value(self) -> Iterator[ArgumentsDelta]:
        if self._state == "string":
            yield ArgumentsDelta('"')
        self._state = "between"

    def _release(self, length: int, skip: int = 0) -> Iterator[ArgumentsDelta]:
        """Gives out the first `length` held characters, and drops the `skip` after them."""
        text = self._held[:length]
        self._held = self._held[length + skip :]
        if self._state == "json":
            yield ArgumentsDelta(text.strip() if _is_json(text) else _to_json(text))
        elif self._state == "between":
            if text.strip():
                yield ArgumentsDelta(text, is_stray=True)
        elif text:
            # A piece of a string is escaped as JSON, but has no quotes of its own.
            yield ArgumentsDelta(_to_json(text)[1:-1] if self._state == "string" else text)


def _to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _is_json(text: str) -> bool:
    try:
        # Python accepts NaN and Infinity, which are not JSON. `int` raises ValueError for them.
        json.loads(text, parse_constant=int)
    except (ValueError, RecursionError):
        return False
    return True
