"""Scans a grammar in Lark's syntax, and makes one terminal of it where that is possible."""

import re

from splitserve.text.text_format import grammar_error

_STRING = r'"(?:[^"\\\n]|\\.)*"'
# This finds the pieces of a grammar that llguidance takes. Between them is only punctuation.
LARK_PIECE = re.compile(
    rf"""(?P<ignored>(?://|\#)[^\n]* | %llguidance\s*\{{\s*\}} | ->[ \t]*\w+)
    | (?P<first>{_STRING})[ \t]*\.\.[ \t]*(?P<last>{_STRING})
    | (?P<literal>{_STRING})(?P<any_case>i?)
    | /(?P<regex>(?:[^/\\]|\\.)+)/(?P<flags>[imslux]*)
    | %import[ \t]+common(?:\.(?P<name>\w+)(?:[ \t]*->[ \t]*(?P<alias>\w+))?
                           |[ \t]*\((?P<names>[\w,\s]*)\))
    | (?P<directive>%\w+)
    | (?:^[ \t]*[?!]+)?\b(?P<rule>_?[a-z][\w-]*)""",
    re.VERBOSE | re.MULTILINE,
)


def as_one_terminal(lark: str, wrapper: str = "{}") -> str | None:
    """The same language as a grammar of one terminal, or None if it needs rules, as to recurse.

    llguidance's lexer never goes back, so it misses the end of a terminal that could also go on
    with the same byte. One terminal has no such ends within it. `wrapper` is the body of that
    terminal, with {} where the grammar's text goes.
    """
    if any(piece["directive"] for piece in LARK_PIECE.finditer(lark)):
        return None
    terminals = LARK_PIECE.sub(_rule_as_terminal, lark)
    whole = f"start: WHOLE_TEXT\nWHOLE_TEXT: {wrapper.replace('{}', 'RULE_START')}\n{terminals}"
    return None if grammar_error(whole) else whole


def _rule_as_terminal(piece: re.Match[str]) -> str:
    if piece["rule"]:
        return f"RULE_{piece['rule'].upper().replace('-', '_')}"
    return "" if piece["ignored"] else piece[0]
