"""The buffers of the expert exchange. The planner budgets what the ranks allocate."""

from dataclasses import dataclass

from splitserve.kernels.sizes import ceil_div
from splitserve.layout import Layout


@dataclass(frozen=True)
class ExchangeSize:
    """For the worst routing, so that no token is ever dropped."""

    layout: Layout
    activation_bytes: int  # of one token
    top_k: int
    step_tokens: int
    step_streams: int

    @property
    def row_bytes(self) -> int:
        return 8 * self.top_k + 4 * ceil_div(self.activation_bytes, 4)

    @property
    def sent_rows(self) -> int:
        layout = self.layout
        destinations = min(self.top_k, layout.ep) * layout.expert_slices
        exact = ceil_div(self.step_tokens, layout.tp) * destinations
        return max(exact, self._padded_rows)

    @property
    def received_rows(self) -> int:
        return max(self.layout.dp * self.step_tokens, self._padded_rows)

    @property
    def nbytes(self) -> int:
        rows = self.sent_rows + self.received_rows
        return rows * self.row_bytes + self.received_rows * self.activation_bytes

    @property
    def _padded_rows(self) -> int:
        return self.layout.stage_ranks * ceil_div(self.step_streams, self.layout.tp)
