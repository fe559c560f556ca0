"""The sizes of the expert exchange's buffers, which the planner budgets and the ranks allocate."""

from dataclasses import dataclass

from splitserve.kernels.sizes import ceil_div
from splitserve.layout import Layout

# A slot is an int32 and a gate's weight is a float32. Activations are padded to whole words.
WORD_BYTES = 4


@dataclass(frozen=True)
class ExchangeSize:
    """The buffers suffice for the worst routing, so no token is ever dropped."""

    layout: Layout
    # This is the size of one token's activations.
    activation_bytes: int
    top_k: int
    # These are a replica's most rows in any step, and in a step that only decodes.
    step_tokens: int
    decode_rows: int

    @property
    def row_bytes(self) -> int:
        """A row has a slot and a weight for each of a token's choices, and its activations."""
        return WORD_BYTES * (2 * self.top_k + ceil_div(self.activation_bytes, WORD_BYTES))

    @property
    def sent_rows(self) -> int:
        layout = self.layout
        ranks_per_token = min(self.top_k, layout.ep) * layout.expert_slices
        exact_rows = ceil_div(self.step_tokens, layout.tp) * ranks_per_token
        return max(exact_rows, self._padded_rows)

    @property
    def received_rows(self) -> int:
        return max(self.layout.dp * self.step_tokens, self._padded_rows)

    @property
    def nbytes(self) -> int:
        """The rows that are sent and received, and a result for each received one."""
        rows = self.sent_rows + self.received_rows
        return rows * self.row_bytes + self.received_rows * self.activation_bytes

    @property
    def _padded_rows(self) -> int:
        """A decode step sends every rank the same number of rows, whatever the routing."""
        return self.layout.stage_ranks * ceil_div(self.decode_rows, self.layout.tp)
