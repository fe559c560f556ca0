"""Rewrites a Lark grammar so that it matches its texts as they stand inside a JSON string.

Most models write a tool's arguments as JSON, where a newline is a backslash and an n. So each
literal is escaped, and each part of a regex that matches one character also matches its escape.
"""

import json
import re
from functools import cache, lru_cache

from llguidance import LLMatcher, LLTokenizer

from splitserve.errors import InvalidRequestError
from splitserve.text.lark_syntax import LARK_PIECE, as_one_terminal
from splitserve.text.text_format import quoted

_REGEX_PIECE = re.compile(
    r"""(?P<group>\((?:\?P?<\w+>|\?(?P<flags>[a-zA-Z-]*)(?P<scope>[:)]))?)
    | (?P<other>[)|*+?^$] | \{[\d,]+\} | \\[Az])
    | \[\^?\]?(?:\[:\^?\w+:\]|\\.|[^\]\\])*\]
    | \\[pPxuU]\{[^}]*\} | \\x.. | \\u.... | \\U........ | \\[pP]. | \\. | .""",
    re.VERBOSE | re.DOTALL,
)
# These are the terminals of Lark's common library that match a character which JSON escapes.
_COMMON_TERMINALS = {
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(\r?\n)+",
    "WS": r"[ \t\f\r\n]+",
    "WS_INLINE": r"[ \t]+",
    "ESCAPED_STRING": r'"([^"\\]|\\.)*"',
    "SH_COMMENT": r"#[^\n]*",
    "CPP_COMMENT": r"\/\/[^\n]*",
    "SQL_COMMENT": r"--[^\n]*",
}
_ESCAPED_CHARACTERS = ['"', "\\", *map(chr, range(32))]
_UNESCAPED = r'[^"\\\x00-\x1f]'


def json_escaped(lark: str) -> str:
    """The grammar must be one that llguidance takes."""
    escaped = LARK_PIECE.sub(_escape_piece, lark)
    # Every escape begins with a backslash, which blurs where one terminal ends and the next begins.
    return as_one_terminal(escaped) or escaped


def _escape_piece(piece: re.Match[str]) -> str:
    if piece["directive"] in ("%json", "%regex"):
        raise InvalidRequestError(f"A tool's grammar cannot have {piece['directive']}.")
    if piece["first"]:
        first = ord(_text_of(piece["first"]))
        last = ord(_text_of(piece["last"]))
        return f"/{_escape_regex(f'[{_code_point(first)}-{_code_point(last)}]')}/"
    if piece["literal"]:
        return quoted(quoted(_text_of(piece["literal"]))[1:-1]) + piece["any_case"]
    if piece["regex"]:
        return f"/{_escape_regex(piece['regex'], 's' in piece['flags'])}/{piece['flags']}"
    if piece["name"]:
        return _import(piece["name"], piece["alias"] or piece["name"])
    if piece["names"]:
        return "\n".join(_import(name, name) for name in re.findall(r"\w+", piece["names"]))
    return piece[0]


def _text_of(literal: str) -> str:
    """A literal is as in JSON, but may also have an escape such as \\x41."""
    as_json = re.sub(r"\\(?:x|(.))", lambda escape: escape[0] if escape[1] else r"\u00", literal)
    return str(json.loads(as_json, strict=False))


def _code_point(code: int) -> str:
    return f"\\x{{{code:x}}}"


def _import(name: str, alias: str) -> str:
    if name in _COMMON_TERMINALS:
        return f"{alias}: /{_escape_regex(_COMMON_TERMINALS[name])}/"
    return f"%import common.{name} -> {alias}"


def _escape_regex(regex: str, dot_matches_newline: bool = False) -> str:
    # Each open group has an entry, which says whether a dot in it matches a newline.
    scopes = [dot_matches_newline]
    pieces = []
    for piece in _REGEX_PIECE.finditer(regex):
        text = piece[0]
        if piece["group"]:
            turned_on, _, turned_off = (piece["flags"] or "").partition("-")
            matches_newline = "s" in turned_on or (scopes[-1] and "s" not in turned_off)
            # Flags that open no group of their own apply to the rest of the present one.
            if piece["scope"] == ")":
                scopes.pop()
            scopes.append(matches_newline)
        elif text == ")" and len(scopes) > 1:
            scopes.pop()
        elif text == ".":
            text = _escape_atom(r"[\s\S]" if scopes[-1] else r"[^\n]")
        elif not piece["other"]:
            text = _escape_atom(text)
        pieces.append(text)
    return "".join(pieces)


@lru_cache(4096)
def _escape_atom(atom: str) -> str:
    """An atom matches one character. llguidance says which, as no other library has its syntax."""
    if len(atom) == 1 and atom not in _ESCAPED_CHARACTERS:
        return atom
    matcher = LLMatcher(_byte_tokenizer(), f"start: /{atom}/", log_level=0)
    matched = [each for each in _ESCAPED_CHARACTERS if matcher.validate_tokens([ord(each)])]
    if not matched:
        return atom
    escapes = "|".join(re.escape(quoted(character)[1:-1]) for character in matched)
    return f"(?:[{atom}&&{_UNESCAPED}]|(?-i:{escapes}))"


@cache
def _byte_tokenizer() -> LLTokenizer:
    return LLTokenizer("byte")
