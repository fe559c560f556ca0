"""These tests run under Triton's interpreter in `make test`, and on a GPU in `make gpu-check`."""

import pytest
import torch
from triton.runtime import interpreter

from splitserve.kernels.gpu.local import IS_INTERPRETED

if not (IS_INTERPRETED or torch.cuda.is_available()):
    pytest.exit("torch sees no GPU. TRITON_INTERPRET=1 rehearses the check on the CPU.", 1)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def interpreter_knows_amds_fp8(monkeypatch):
    """The interpreter has the arithmetic of e4m3fnuz, and lacks only the type's name."""
    patch = interpreter._patch_lang_core

    def patch_further(language, scope):
        patch(language, scope)
        original_to_ir = language.dtype.to_ir

        def to_ir(dtype, builder):
            return dtype if dtype.name == "fp8e4b8" else original_to_ir(dtype, builder)

        scope.set_attr(language.dtype, "to_ir", to_ir)

    monkeypatch.setattr(interpreter, "_patch_lang_core", patch_further)
