"""Helpers that feed an answer to the parser in different chunks."""

from itertools import groupby

from splitserve.text.parser import AnswerParser


def parse(chunks, thinking, form):
    """Parses a whole answer, and joins neighbouring pieces of the same part."""
    parser = AnswerParser(thinking, form)
    pieces = [piece for chunk in chunks for piece in parser.push(chunk)]
    pieces += parser.rest()
    runs = groupby(pieces, key=lambda piece: piece[0])
    return [(part, "".join(text for _, text in run)) for part, run in runs]


def every_split(text):
    """The text one character at a time, and cut in two at every index."""
    in_two = [[text[:cut], text[cut:]] for cut in range(len(text) + 1)]
    return [list(text), *in_two]
