"""The interface of expert parallelism's exchange.

Dispatch sends tokens to the ranks that hold their experts, and combine brings the results back. It
is needed only with DP attention, where each replica has tokens of its own.
"""

from typing import Protocol

from torch import Tensor

from splitserve.distributed.step_shape import StepShape
from splitserve.kernels.activations import Activations
from splitserve.kernels.expert_map import Choices


class LocalExperts(Protocol):
    def __call__(
        self, out: Tensor, x: Activations, slots: Tensor, weights: Tensor, expected_choices: int
    ) -> None:
        """`Kernels.add_experts`, with the weights of this rank's experts."""


class ExpertExchange(Protocol):
    """All of a stage's ranks must make the same calls, whether or not they have tokens."""

    @property
    def nbytes(self) -> int:
        """The memory that it holds."""

    def add_experts(
        self,
        out: Tensor,
        x: Activations,
        choices: Choices,
        shape: StepShape,
        experts: LocalExperts,
        is_replayed: bool,
    ) -> None:
        """Dispatches the tokens, runs `experts` on what arrives, and adds the results to `out`.

        Each tensor-parallel rank does so for its share of the rows. `Quantised` rows travel in FP8.
        A step that `is_replayed` gets shapes that do not depend on the routing, and never waits for
        the device. It alone may overflow.
        """

    def can_overflow(self, tokens: int) -> bool:
        """Whether a replayed step of this size may leave out tokens."""

    def has_overflowed(self) -> bool:
        """Whether any rank has left out a token since the last call. It waits for the device.

        If so, the step's results are wrong, and all ranks must run it again without replaying.
        """
