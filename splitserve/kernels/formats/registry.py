"""The quantised weight formats that splitserve reads from checkpoints."""

from collections.abc import Iterable
from typing import Any

from splitserve.kernels.formats.base import WeightFormat
from splitserve.kernels.formats.fp4 import FP4_FORMAT
from splitserve.kernels.formats.fp8 import FP8_FORMAT
from splitserve.kernels.formats.integer import INT4_FORMAT

QUANTISED_FORMATS: dict[str, WeightFormat] = {
    weight_format.name: weight_format for weight_format in (FP8_FORMAT, FP4_FORMAT, INT4_FORMAT)
}


def config_fields(formats: Iterable[WeightFormat]) -> dict[str, Any]:
    """The `weight_format` and `expert_format` of a model that has matrices in these formats."""
    general = None
    for_experts = None
    for weight_format in formats:
        if weight_format.is_for_experts_only:
            for_experts = weight_format.name
        else:
            general = weight_format.name
    return {"weight_format": general, "expert_format": for_experts or general}
