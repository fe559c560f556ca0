"""The syntax of calls whose arguments are one tag for each parameter, and not a JSON object."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple


class ParameterTags(NamedTuple):
    """A parameter is: name_begin NAME tag_end VALUE value_end. A string's VALUE has no quotes."""

    name_begin: str
    # Each of these tag ends says whether a string follows. The last of each kind is the proper one.
    string_tag_ends: tuple[str, ...]
    json_tag_ends: tuple[str, ...]
    value_end: str
    # This stands between parameters, and around them all.
    separator: str
    # A bare string cannot hold any of these. The first is part of `value_end`, and may be a token.
    marks: tuple[str, ...]
    # One with a limit on its length cannot hold any of these characters either.
    unsafe_characters: str

    def value_begin(self, name: str, is_string: bool) -> str:
        tag_ends = self.string_tag_ends if is_string else self.json_tag_ends
        return self.name_begin + name + tag_ends[-1]

    def write(self, arguments: Mapping[str, Any]) -> str:
        parameters = []
        for name, value in arguments.items():
            is_string = isinstance(value, str)
            text = value if is_string else to_json(value)
            parameters.append(self.value_begin(name, is_string) + text + self.value_end)
        return self.separator + self.separator.join(parameters) + self.separator


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def is_json(text: str) -> bool:
    try:
        # Python accepts NaN and Infinity, which are not JSON. `int` raises ValueError for them.
        json.loads(text, parse_constant=int)
    except (ValueError, RecursionError):
        return False
    return True
