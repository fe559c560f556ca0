"""What both sides of a hand-off, and both parts of a resumed answer, must agree on."""

from collections.abc import Mapping

PROTOCOL_VERSION = "1"

_MAX_SHOWN = 60


def first_difference(ours: Mapping[str, str], theirs: Mapping[str, str]) -> str | None:
    """Names a field that differs. Weights come last, as a changed shape changes them too."""
    fields = sorted({*ours, *theirs} - {"weights"})
    for field in [*fields, "weights"]:
        if ours.get(field) != theirs.get(field):
            return (
                f"{field} ({_shortened(theirs.get(field))} against {_shortened(ours.get(field))})"
            )
    return None


def are_other_weights(fingerprint: str, other: str) -> bool:
    """An empty fingerprint comes from a peer that sends none, and contradicts no other."""
    return bool(fingerprint and other and fingerprint != other)


def _shortened(value: str | None) -> str:
    if value is None:
        return "unset"
    return value if len(value) <= _MAX_SHOWN else f"{value[: _MAX_SHOWN - 3]}..."
