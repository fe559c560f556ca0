"""What a CUDA graph does, for the kernels under Triton's interpreter."""

from functools import partial

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class GraphStandIn(TorchDispatchMode):
    """Stands in for a CUDA graph: it repeats operations on the same memory, and runs no Python."""

    def __init__(self, launcher):
        """The launcher must have all its variants and have run none, as call sites keep theirs."""
        super().__init__()
        launcher.variants = {
            variant: partial(self._launch, run) for variant, run in launcher.variants.items()
        }
        # During a capture, each entry is a call, and the tensors that its results go to.
        self._entries = None
        # The interpreter's own use of torch is not recorded.
        self._is_in_kernel = False

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        call = partial(operation, *arguments, **(keywords or {}))
        result = call()
        if self._is_in_kernel:
            return result
        results = tree_leaves(result)
        assert all(torch.is_tensor(each) for each in results), "the host read data"
        is_view = (
            operation.is_view and results[0].untyped_storage() is arguments[0].untyped_storage()
        )
        if not is_view and "empty" not in operation.name():
            self._entries.append((call, results))
        return result

    def capture(self, work):
        entries = []
        self._entries = entries
        with self:
            work()
        self._entries = None

        def replay():
            for call, results in entries:
                for old, new in zip(results, tree_leaves(call()), strict=False):
                    old.copy_(new)

        return replay

    def _launch(self, run, grid, arguments):
        self._is_in_kernel = True
        run(grid, arguments)
        self._is_in_kernel = False
        if self._entries is not None:
            self._entries.append((partial(run, grid, arguments), []))
