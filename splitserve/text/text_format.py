"""The formats of plain text that a request may ask for: a regex, a grammar or a few choices."""

import json
from collections.abc import Iterable
from typing import NamedTuple, Self

from llguidance import LLMatcher, regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from splitserve.errors import InvalidRequestError

_MAX_ERROR_CHARACTERS = 300


class TextFormat(NamedTuple):
    """`field` names, for an error message, the part of the request that a format came from."""

    # This is a whole grammar in llguidance's Lark syntax.
    lark: str

    @classmethod
    def of_regex(cls, regex: str, field: str) -> Self:
        # As in JavaScript, \d is an ASCII digit.
        return cls(_checked(f"start: /{regex_to_lark(regex, 'd')}/", field))

    @classmethod
    def of_choices(cls, choices: Iterable[str], field: str) -> Self:
        return cls(_checked(f"start: CHOICE\nCHOICE: {' | '.join(map(quoted, choices))}", field))

    @classmethod
    def of_grammar(cls, grammar: str, field: str) -> Self:
        """The grammar is in Lark's syntax or in GBNF."""
        try:
            lark = any_to_lark(grammar)
        except Exception as error:
            # The converter raises nothing narrower.
            raise InvalidRequestError(
                f"{field} is neither Lark, with a rule named start, nor GBNF: "
                f"{summarise_error(str(error))}"
            ) from None
        return cls(_checked(lark, field))


def _checked(lark: str, field: str) -> str:
    if error := grammar_error(lark):
        raise InvalidRequestError(f"{field} cannot be enforced: {error}")
    return lark


def grammar_error(lark: str) -> str:
    """Why llguidance refuses a grammar, or an empty string if it takes it."""
    return summarise_error(LLMatcher.validate_grammar(LLMatcher.grammar_from_lark(lark)))


def summarise_error(error: str) -> str:
    """llguidance's errors can be long. Their first line gives the cause, except of a bad regex."""
    first_line, *others = error.split("\n")
    causes = [line.removeprefix("error:") for line in others if line.startswith("error:")]
    return "".join([first_line, *causes[:1]])[:_MAX_ERROR_CHARACTERS]


def quoted(text: str) -> str:
    """A literal in Lark's syntax."""
    return json.dumps(text, ensure_ascii=False)
