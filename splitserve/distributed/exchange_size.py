"""The sizes of the expert exchange's buffers, which the planner budgets and the ranks allocate."""

from dataclasses import dataclass

from splitserve.distributed.exchange_route import Route, cheapest_route
from splitserve.kernels.formats.fp8 import FP8_BLOCK
from splitserve.kernels.sizes import ceil_div
from splitserve.layout import Layout

# A group, a slot, a gate's weight and a scale each take a word.
WORD_BYTES = 4
_WORDS_PER_CHOICE = 3
# Rows start at multiples of this, so that a GPU can copy them with its widest loads.
_ALIGNMENT = 16


@dataclass(frozen=True)
class RowLayout:
    """A token travels as one row of bytes: its activations, any scales, and then its choices."""

    value_bytes: int
    spans: int
    top_k: int

    @property
    def first_word(self) -> int:
        return ceil_div(self.value_bytes, WORD_BYTES)

    @property
    def nbytes(self) -> int:
        words = self.first_word + self.spans + _WORDS_PER_CHOICE * self.top_k
        return ceil_div(WORD_BYTES * words, _ALIGNMENT) * _ALIGNMENT


@dataclass(frozen=True)
class ExchangeSize:
    """The buffers suffice for the worst routing, so no token is ever dropped."""

    layout: Layout
    hidden_size: int
    # This is the size of one number of the activations.
    element_bytes: int
    top_k: int
    # These are a replica's most rows in any step, and in a step that only decodes or is replayed.
    step_tokens: int
    decode_rows: int

    def route(self, tokens: int) -> Route:
        """The fixed shapes for a step in which no replica has more than this many tokens."""
        return cheapest_route(self.layout, self.top_k, ceil_div(tokens, self.layout.tp))

    def row(self, in_fp8: bool) -> RowLayout:
        if in_fp8:
            return RowLayout(self.hidden_size, ceil_div(self.hidden_size, FP8_BLOCK), self.top_k)
        return RowLayout(self.result_bytes, 0, self.top_k)

    @property
    def row_bytes(self) -> int:
        return max(self.row(in_fp8).nbytes for in_fp8 in (False, True))

    @property
    def result_bytes(self) -> int:
        return self.hidden_size * self.element_bytes

    @property
    def fixed_rows(self) -> int:
        """No hop of a fixed route has more rows."""
        return self.route(self.decode_rows).cost

    @property
    def pass_rows(self) -> int:
        """The experts take this many rows at once, so that their workspace is bounded."""
        return max(self.step_tokens, self.fixed_rows)

    @property
    def sent_rows(self) -> int:
        layout = self.layout
        ranks_per_token = min(self.top_k, layout.ep) * layout.expert_slices
        return max(ceil_div(self.step_tokens, layout.tp) * ranks_per_token, self.fixed_rows)

    @property
    def received_rows(self) -> int:
        return max(self.layout.dp * self.step_tokens, self.fixed_rows)

    @property
    def nbytes(self) -> int:
        """The rows that are sent and received, and a result for each received one."""
        rows = self.sent_rows + self.received_rows
        return rows * self.row_bytes + self.received_rows * self.result_bytes
