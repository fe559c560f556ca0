"""Some clients send back only an opaque field of the reasoning, so its text travels in that.

The text is encoded, and not encrypted.
"""

import base64
from contextlib import suppress

_PREFIX = "splitserve-v1."


def pack_reasoning(reasoning: str) -> str:
    return _PREFIX + base64.b64encode(reasoning.encode()).decode()


def unpack_reasoning(packed: str) -> str:
    """What another server has made counts as no reasoning."""
    with suppress(ValueError):
        if packed.startswith(_PREFIX):
            return base64.b64decode(packed.removeprefix(_PREFIX)).decode()
    return ""
