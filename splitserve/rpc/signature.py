"""What both sides of a hand-off must agree on."""

from collections.abc import Mapping

PROTOCOL_VERSION = "1"


def first_difference(ours: Mapping[str, str], theirs: Mapping[str, str]) -> str | None:
    """Names a field that differs. Weights come last, as a changed shape changes them too."""
    for field in sorted({*ours, *theirs}, key=lambda field: (field == "weights", field)):
        if ours.get(field) != theirs.get(field):
            return f"{field} ({_short(theirs.get(field))} against {_short(ours.get(field))})"
    return None


def _short(value: str | None) -> str:
    return "unset" if value is None else value if len(value) <= 60 else f"{value[:57]}..."
