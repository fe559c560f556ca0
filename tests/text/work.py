"""Counts the work that the product's code does, so that tests of its growth need no clock."""

import sys
from pathlib import Path

import splitserve

_PRODUCT = str(Path(splitserve.__file__).parent)


def work_of(function, *arguments, folder=_PRODUCT, steps_only=False):
    """Counts the lines that run in `folder`, and the size of what each call there had in hand.

    One line can copy or search a whole string, or have a library decode a whole list. So each
    call also counts the strings and lists in its variables, and the strings of its object.
    """
    total = 0

    def trace(frame, event, _):
        nonlocal total
        total += 1
        if event == "return" and not steps_only:
            total += _size_in_hand(frame.f_locals)
        return trace

    def trace_call(frame, *_):
        return trace if frame.f_code.co_filename.startswith(folder) else None

    outer_trace = sys.gettrace()
    sys.settrace(trace_call)
    try:
        function(*arguments)
    finally:
        sys.settrace(outer_trace)
    return total


def _size_in_hand(variables):
    fields = getattr(variables.get("self"), "__dict__", {})
    sizes = [len(value) for value in variables.values() if isinstance(value, str | list)]
    sizes += [len(value) for value in fields.values() if isinstance(value, str)]
    return sum(sizes)


def is_linear(work_for, repeats):
    """Whether a third stretch of repeats costs no more than the second, with a tenth to spare.

    The first stretch is left out, as it includes the start and the end. Of work that is wholly
    quadratic, the third stretch costs two thirds more than the second.
    """
    first, second, third = (work_for(repeats * stretches) for stretches in (1, 2, 3))
    return third - second <= 1.1 * (second - first)
