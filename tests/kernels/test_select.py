import pytest

from splitserve.errors import UserError
from splitserve.kernels import select


def test_native_kernels_are_the_default():
    assert select.select_kernels("auto", "bfloat16", threads=1).name.startswith("native")


def test_without_them_the_slow_backend_is_used_and_says_so(monkeypatch, caplog):
    monkeypatch.setattr(select, "usable_instruction_sets", lambda: [])
    assert select.select_kernels("auto", "bfloat16", threads=1).name == "reference"
    assert "slow reference backend" in caplog.text
    with pytest.raises(UserError, match="C compiler"):
        select.select_kernels("native", "bfloat16", threads=1)
