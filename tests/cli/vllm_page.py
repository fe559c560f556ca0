"""Writes the tables of docs/from-vllm.md. After changing one in the source, run:

python -m tests.cli.vllm_page
"""

import re
from pathlib import Path

from splitserve.cli.foreign_flags import ROWS, Converted, Refused, Renamed, Unneeded
from splitserve.gateway import unsupported

PAGE = Path(__file__).parents[2] / "docs/from-vllm.md"


def _code(names):
    return ", ".join(f"`{name}`" for name in names)


def _with_code(text):
    return re.sub(r"(?<![\w-])--[a-z-]+[a-z]( [\d]+| \w+=[\w=,]*\w)?", r"`\g<0>`", text)


def _describe(verdict):
    match verdict:
        case Renamed(to, values):
            changes = [f"`{old}` is `{new}`" for old, new in values.items() if new]
            changes += [f"`{old}` is the default" for old, new in values.items() if not new]
            return f"`{to}`" + (f", where {', '.join(changes)}" if changes else "")
        case Unneeded(reason, _, values, advice) if values:
            return _with_code(f"{reason} Any value but {_code(values)} is refused. {advice}")
    return _with_code(verdict[0])


def _flag_rows(*kinds):
    return [(names, _describe(verdict)) for names, verdict in ROWS if isinstance(verdict, kinds)]


def _field_rows():
    tables = {
        "": unsupported.EVERY_API,
        "In `structured_outputs`. ": unsupported.STRUCTURED_OUTPUTS,
        "In Messages. ": unsupported.MESSAGES,
        "In Responses. ": unsupported.RESPONSES,
    }
    names_by_advice = {}
    for where, table in tables.items():
        for name, entry in table.items():
            names_by_advice.setdefault(where + _with_code(entry.advice), []).append(name)
    return [(names, advice) for advice, names in names_by_advice.items()]


def with_current_tables(page):
    """Each table is found by its heading row."""
    tables = {
        "| Flag | Is read as |": _flag_rows(Renamed, Converted),
        "| Flag | Why it is not needed |": _flag_rows(Unneeded),
        "| Flag | What to do |": _flag_rows(Refused),
        "| Field | What to do |": _field_rows(),
    }
    for heading, rows in tables.items():
        before, after = page.split(f"{heading}\n|---|---|\n")
        body = "".join(f"| {_code(names)} | {text} |\n" for names, text in rows)
        rest = re.sub(r"\A(\|.*\n)*", "", after)
        page = f"{before}{heading}\n|---|---|\n{body}{rest}"
    return page


if __name__ == "__main__":
    PAGE.write_text(with_current_tables(PAGE.read_text()))
