"""Keeps a GPU's pool in the kind of memory that UCX can share. This imports no torch."""

import logging
import os
import re

log = logging.getLogger(__name__)

_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF")
# CUDA IPC cannot open the memory that either of these options gives, so UCX would read it over TCP.
_REPLACEMENTS = {
    r"expandable_segments\s*:\s*True": "expandable_segments:False",
    r"backend\s*:\s*cudaMallocAsync": "backend:native",
}


def use_shareable_allocations() -> None:
    """Turns off the allocator's options that defeat UCX. It must run before torch is imported."""
    for variable in _VARIABLES:
        for pattern, replacement in _REPLACEMENTS.items():
            options = os.environ.get(variable, "")
            if found := re.search(pattern, options):
                os.environ[variable] = re.sub(pattern, replacement, options)
                log.warning(
                    "%s has %s, whose memory UCX cannot read directly, so this worker uses %s.",
                    variable,
                    found[0],
                    replacement,
                )
