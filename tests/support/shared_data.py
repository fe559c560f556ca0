"""Published configs and templates, which lie beside the repository and may be missing."""

from pathlib import Path

import pytest

SHARED_DATA = Path(__file__).parents[3] / "shared/data"


def shared_file(name):
    """The path of a file or folder under ../shared/data. Without it, the test is skipped."""
    path = SHARED_DATA / name
    if not path.exists():
        pytest.skip(f"needs ../shared/data/{name}")
    return path
