"""DSML, in which DeepSeek-V3.2 and V4 write a call's arguments: one tag for each parameter."""

from collections.abc import Iterator
from typing import Literal

from splitserve.text.call_reader import CallDelta
from splitserve.text.parameter_tags import ParameterTags, is_json, to_json
from splitserve.text.scanner import Scanner, take_joined

MARK = "｜DSML｜"
VALUE_END = f"</{MARK}parameter>"
NAME_BEGIN = f'<{MARK}parameter name="'
# These may follow a parameter's name, and each says whether its value is a string.
TAG_ENDS = {'">': False, '" string="false">': False, '" string="true">': True}


TAGS = ParameterTags(
    name_begin=NAME_BEGIN,
    string_tag_ends=tuple(tag_end for tag_end, is_string in TAG_ENDS.items() if is_string),
    json_tag_ends=tuple(tag_end for tag_end, is_string in TAG_ENDS.items() if not is_string),
    value_end=VALUE_END,
    separator="\n",
    marks=(MARK,),
    unsafe_characters=MARK[0],
)


# A reader has seen only spaces, or is between parameters, in a tag's name or its end, in a string
# parameter, in a JSON one, or passing text unchanged.
_State = Literal["start", "between", "name", "tag_end", "string", "json", "verbatim"]


class ParameterReader:
    """Turns one call's parameters into a JSON object as they arrive.

    Strings pass at once. Other values wait until they are whole, and are quoted if they are not
    JSON. A call that has a JSON object in place of tags passes as it is.
    """

    # The parser reads the name itself, before these arguments.
    has_name = True

    def __init__(self) -> None:
        self._scanner = Scanner()
        # This text has been read, but cannot be given out yet.
        self._held: list[str] = []
        self._name: list[str] = []
        self._state: _State = "start"
        self._has_opened_object = False

    def push(self, text: str) -> Iterator[CallDelta]:
        self._scanner.unread += text
        while True:
            state = self._state
            yield from self._read()
            if self._state == state:
                return

    def rest(self, is_whole: bool) -> Iterator[CallDelta]:
        """Ends the call. One that was cut off stays open, so no client takes it for a whole one."""
        if self._state in ("name", "tag_end"):
            self._held += [NAME_BEGIN, *self._name]
        if self._state in ("start", "name", "tag_end"):
            self._state = "between"
        self._held.append(self._scanner.read_all())
        if self._state == "json" and not is_whole:
            self._state = "verbatim"
        if self._state == "verbatim":
            self._held = [take_joined(self._held).rstrip()]
        yield from self._release()
        if is_whole and self._state != "verbatim":
            yield from self._end_value()
            yield CallDelta("arguments", "}" if self._has_opened_object else "{}")

    def _read(self) -> Iterator[CallDelta]:
        """Reads until the state changes, or until more text is needed."""
        match self._state:
            case "start":
                self._read_start()
            case "between":
                self._read_until_tag()
            case "name":
                self._read_name()
            case "tag_end":
                yield from self._read_tag_end()
            case "string" | "json":
                yield from self._read_value()
            case "verbatim":
                yield from self._read_verbatim()

    def _read_start(self) -> None:
        self._held.append(self._scanner.read_spaces())
        if self._scanner.unread.startswith("{"):
            self._held.clear()
            self._state = "verbatim"
        elif self._scanner.unread:
            self._state = "between"

    def _read_until_tag(self) -> None:
        text, marker = self._scanner.read_until([NAME_BEGIN])
        self._held.append(text)
        if marker:
            self._state = "name"

    def _read_name(self) -> None:
        name, quote, after = self._scanner.read_all().partition('"')
        self._name.append(name)
        if quote:
            self._scanner.unread = quote + after
            self._state = "tag_end"

    def _read_tag_end(self) -> Iterator[CallDelta]:
        unread = self._scanner.unread
        for tag_end, is_string in TAG_ENDS.items():
            if unread.startswith(tag_end):
                self._scanner.unread = unread.removeprefix(tag_end)
                yield from self._begin_value(take_joined(self._name), is_string)
                return
        if not any(tag_end.startswith(unread) for tag_end in TAG_ENDS):
            # This was no tag, but a real one may have begun in its name.
            self._held.append(NAME_BEGIN)
            self._scanner.unread = take_joined(self._name) + unread
            self._state = "between"

    def _read_value(self) -> Iterator[CallDelta]:
        text, marker = self._scanner.read_until([VALUE_END])
        self._held.append(text)
        if marker or self._state == "string":
            yield from self._release()
        if marker:
            yield from self._end_value()

    def _read_verbatim(self) -> Iterator[CallDelta]:
        """Spaces wait until more text follows, as those at the end are no part of the JSON."""
        text = self._scanner.read_all()
        stripped = text.rstrip()
        if stripped:
            self._held.append(stripped)
            yield from self._release()
        self._held.append(text.removeprefix(stripped))

    def _begin_value(self, name: str, is_string: bool) -> Iterator[CallDelta]:
        self._state = "between"
        yield from self._release()
        self._state = "string" if is_string else "json"
        separator = ", " if self._has_opened_object else "{"
        quote = '"' if is_string else ""
        yield CallDelta("arguments", f"{separator}{to_json(name)}: {quote}")
        self._has_opened_object = True

    def _end_value(self) -> Iterator[CallDelta]:
        if self._state == "string":
            yield CallDelta("arguments", '"')
        self._state = "between"

    def _release(self) -> Iterator[CallDelta]:
        """Gives out the held text, as belonging to the present state."""
        text = take_joined(self._held)
        if self._state == "json":
            yield CallDelta("arguments", text.strip() if is_json(text) else to_json(text))
        elif self._state == "between":
            if text.strip():
                yield CallDelta("stray", text)
        elif text:
            # A piece of a string is escaped as JSON, but has no quotes of its own.
            yield CallDelta("arguments", to_json(text)[1:-1] if self._state == "string" else text)
