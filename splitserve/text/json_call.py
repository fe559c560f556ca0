"""Reads a call that is one JSON object, such as {"name": "go", "arguments": {"to": "Rome"}}."""

import json
import re
from collections.abc import Iterator

from splitserve.text.call_reader import CallDelta
from splitserve.text.scanner import take_joined

_HEAD = re.compile(r'\s*\{\s*"name"\s*:\s*"([^"\\]+)"\s*,\s*"arguments"\s*:\s*(?=\{)')
# A head is looked for only in this much of a call, so that the work stays linear.
_MAX_HEAD_CHARACTERS = 256


class JsonCallReader:
    """Passes the arguments on as they arrive if they follow the name, which is the usual order.

    Any other call is read when it is whole.
    """

    def __init__(self) -> None:
        self.has_name = False
        # This is the text before the arguments have begun, or after they have ended.
        self._held: list[str] = []
        self._head = ""
        self._depth = 0
        self._is_in_string = False
        self._is_escaped = False

    def push(self, text: str) -> Iterator[CallDelta]:
        if self._depth:
            yield from self._read_arguments(text)
            return
        self._held.append(text)
        if self.has_name or len(self._head) == _MAX_HEAD_CHARACTERS:
            return
        self._head = (self._head + text)[:_MAX_HEAD_CHARACTERS]
        if head := _HEAD.match(self._head):
            self.has_name = True
            yield CallDelta("name", head[1])
            yield from self._read_arguments(take_joined(self._held)[head.end() :])

    def rest(self, is_whole: bool) -> Iterator[CallDelta]:
        """The braces show whether the object is whole, so the closing tag adds nothing."""
        text = take_joined(self._held)
        if self.has_name:
            text = text.lstrip().removeprefix("}")
        elif call := _parse_whole(text):
            self.has_name = True
            yield from call
            return
        if text.strip():
            yield CallDelta("stray", text)

    def _read_arguments(self, text: str) -> Iterator[CallDelta]:
        end = self._find_end(text)
        if text[:end]:
            yield CallDelta("arguments", text[:end])
        if text[end:]:
            self._held.append(text[end:])

    def _find_end(self, text: str) -> int:
        """The index after the brace that closes the arguments, or else the text's length."""
        for index, character in enumerate(text):
            if self._is_escaped:
                self._is_escaped = False
            elif character == '"':
                self._is_in_string = not self._is_in_string
            elif self._is_in_string:
                self._is_escaped = character == "\\"
            elif character == "{":
                self._depth += 1
            elif character == "}":
                self._depth -= 1
                if not self._depth:
                    return index + 1
        return len(text)


def _parse_whole(text: str) -> list[CallDelta]:
    """The result is empty if the text is no call."""
    try:
        call = json.loads(text)
        # Encoding fails on half a surrogate pair, which no reply could carry.
        json.dumps(call, ensure_ascii=False).encode()
    except (ValueError, RecursionError):
        return []
    if not (isinstance(call, dict) and isinstance(call.get("name"), str)):
        return []
    arguments = call.get("arguments", call.get("parameters", {}))
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    return [CallDelta("name", call["name"]), CallDelta("arguments", arguments)]
