"""Reads a call as GLM writes it: go<arg_key>to</arg_key><arg_value>Rome</arg_value>.

Nothing in it says whether a value is a string or JSON, so the tool's schema must.
"""

import json
from collections.abc import Iterator, Mapping
from typing import Literal

from splitserve.text.call_reader import CallDelta
from splitserve.text.parameter_schema import BARE_STRING, Schema, kinds_of, kinds_of_parameter
from splitserve.text.parameter_tags import ParameterTags, is_json, to_json
from splitserve.text.scanner import Scanner, take_joined

KEY_BEGIN = "<arg_key>"
KEY_END = "</arg_key>"
VALUE_BEGIN = "<arg_value>"
VALUE_END = "</arg_value>"
CALL_END = "</tool_call>"

TAGS = ParameterTags(
    name_begin=KEY_BEGIN,
    string_tag_ends=(KEY_END + VALUE_BEGIN,),
    json_tag_ends=(KEY_END + VALUE_BEGIN,),
    value_end=VALUE_END,
    separator="",
    marks=(VALUE_END, CALL_END),
    unsafe_characters='<"',
)

# A call that has a JSON object in place of tags passes verbatim. One with no name is stray text.
_State = Literal["name", "key", "value", "between", "verbatim", "stray"]
_MARKERS: dict[_State, tuple[str, ...]] = {
    "name": (KEY_BEGIN, "{"),
    "key": (VALUE_BEGIN,),
    "value": (VALUE_END,),
    "between": (KEY_BEGIN,),
    "verbatim": (),
    "stray": (),
}


class GlmCallReader:
    """A value that can only be a string passes as it arrives. Any other waits until it is whole."""

    def __init__(self, schemas: Mapping[str, Schema]) -> None:
        self.has_name = False
        self._schemas = schemas
        self._schema: Schema = {}
        self._scanner = Scanner()
        # This text has been read, but cannot be given out yet.
        self._held: list[str] = []
        self._state: _State = "name"
        self._has_opened_object = False
        # These are the kinds that the present value may be of.
        self._kinds: set[str] = set()

    def push(self, text: str) -> Iterator[CallDelta]:
        self._scanner.unread += text
        while True:
            before, marker = self._scanner.read_until(_MARKERS[self._state])
            self._held.append(before)
            if not marker:
                break
            yield from self._end_state(marker)
        if self._state == "verbatim" or (self._state == "value" and self._is_string):
            yield from self._pass_on()

    def rest(self, is_whole: bool) -> Iterator[CallDelta]:
        """Ends the call. One that was cut off stays open, so no client takes it for a whole one."""
        self._held.append(self._scanner.read_all())
        if is_whole and self._state in ("name", "value"):
            yield from self._end_state(marker="")
        if self._state in ("value", "verbatim"):
            yield from self._pass_on()
            return
        yield from self._release_stray()
        if is_whole and self.has_name:
            yield CallDelta("arguments", "}" if self._has_opened_object else "{}")

    @property
    def _is_string(self) -> bool:
        return self._kinds == {BARE_STRING}

    def _end_state(self, marker: str) -> Iterator[CallDelta]:
        match self._state:
            case "name":
                yield from self._end_name(marker)
            case "key":
                yield self._begin_value()
            case "value":
                yield from self._end_value()
            case "between":
                yield from self._release_stray()
                self._state = "key"

    def _end_name(self, marker: str) -> Iterator[CallDelta]:
        written = take_joined(self._held)
        if len(written.split()) != 1:
            self._held = [written, marker]
            self._state = "stray"
            return
        name = written.strip()
        self.has_name = True
        self._schema = self._schemas.get(name, {})
        yield CallDelta("name", name)
        if marker == "{":
            self._held.append(marker)
            self._state = "verbatim"
        else:
            self._state = "key"

    def _begin_value(self) -> CallDelta:
        key = take_joined(self._held).rstrip().removesuffix(KEY_END)
        self._kinds = kinds_of_parameter(self._schema, key)
        self._state = "value"
        separator = ", " if self._has_opened_object else "{"
        self._has_opened_object = True
        quote = '"' if self._is_string else ""
        return CallDelta("arguments", f"{separator}{to_json(key)}: {quote}")

    def _end_value(self) -> Iterator[CallDelta]:
        if self._is_string:
            yield from self._pass_on()
            yield CallDelta("arguments", '"')
        else:
            text = take_joined(self._held)
            fits = is_json(text) and kinds_of(json.loads(text)) & self._kinds
            yield CallDelta("arguments", text.strip() if fits else to_json(text))
        self._state = "between"

    def _pass_on(self) -> Iterator[CallDelta]:
        if text := take_joined(self._held):
            # A piece of a string is escaped as JSON, but has no quotes of its own.
            yield CallDelta("arguments", to_json(text)[1:-1] if self._is_string else text)

    def _release_stray(self) -> Iterator[CallDelta]:
        text = take_joined(self._held)
        if text.strip():
            yield CallDelta("stray", text)
