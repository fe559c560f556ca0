"""Gives sequences the rows of a table, in which something is kept for them from step to step."""

from collections import OrderedDict
from collections.abc import Hashable, Sequence


class RowCache:
    """Nobody says when a sequence has left: the row that was used longest ago is taken over.

    Whatever a row holds can be rebuilt from its sequence's next chunk, so losing one is harmless.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._rows: OrderedDict[Hashable, int] = OrderedDict()

    def assign(self, admissions: Sequence[int | None]) -> tuple[list[int], set[int]]:
        """Returns each admission's row, and the rows that changed hands. None is always new."""
        rows = self._rows
        keys = [object() if admission is None else admission for admission in admissions]
        assert len(keys) <= self.capacity or len(set(keys)) <= self.capacity
        newcomers = []
        for key in keys:
            if key in rows:
                rows.move_to_end(key)
            else:
                newcomers.append(key)
        for key in dict.fromkeys(newcomers):
            rows[key] = len(rows) if len(rows) < self.capacity else rows.popitem(last=False)[1]
        return [rows[key] for key in keys], {rows[key] for key in newcomers}
