"""An escaped grammar matches the JSON form of just the texts that the grammar matches."""

import json
import random

import pytest
from llguidance import LLMatcher, LLTokenizer

from splitserve.errors import InvalidRequestError
from splitserve.text.escaped_grammar import json_escaped

BYTES = LLTokenizer("byte")
CHARACTERS = 'aAn1 "\\\n\t\x01/#狐'
GRAMMARS = [
    'start: "a\\n" | "\\"" | "\\\\" "n" | "\\x01" | "/" | "#"',
    "start: /.+/",
    "start: /a.?/s | /1./",
    "start: /(?s:.)./",
    "start: /a(?s).(?-s:.)?/",
    'start: /[^a"]{1,2}/',
    r"start: /(?P<x>\s|\\)\w?\/?/",
    r"start: /[[:space:]\x22]\PL?/",
    r"start: /a?\n/i",
    'start: "\\t".."1"+',
    "start: LF | BLANK WORD\n%import common.WS -> BLANK\n%import common (LF, WORD)",
    'start: ESCAPED_STRING // This "comment" has /slashes/.\n%import common.ESCAPED_STRING',
    'start: "a" "1"?\n%ignore /\\s+/',
    '?start: line+ -> lines\nline: /[^a\\n]*/i "\\n" | "a"i',
    'start: "a" start? "\\n"',
]


def matches(matcher, text):
    matcher = matcher.deep_copy()
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


@pytest.mark.parametrize("grammar", GRAMMARS)
def test_it_matches_the_escaped_texts_and_only_valid_json(grammar):
    plain = LLMatcher(BYTES, grammar, log_level=0)
    escaped = LLMatcher(BYTES, json_escaped(grammar), log_level=0)
    source = random.Random(grammar)
    matched = 0
    for _ in range(600):
        text = "".join(source.choices(CHARACTERS, k=source.randint(1, 3)))
        is_match = matches(plain, text)
        matched += is_match
        assert matches(escaped, json.dumps(text, ensure_ascii=False)[1:-1]) == is_match, text
        if matches(escaped, text):
            assert matches(plain, json.loads(f'"{text}"')), text
    assert matched


def test_an_embedded_schema_is_refused():
    with pytest.raises(InvalidRequestError, match="%json"):
        json_escaped("start: %json {}")
