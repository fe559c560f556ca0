"""Drafts by prompt lookup: what followed the last few tokens before may follow them again."""

from array import array

_MATCHED_TOKENS = (4, 3, 2)


class PromptLookup:
    """Searches a sequence's bytes, which is quick enough to need no index."""

    def __init__(self) -> None:
        self._bytes = bytearray()

    def draft(self, tokens: list[int], count: int) -> list[int]:
        """`tokens` must extend those of earlier calls."""
        data = self._bytes
        data += array("I", tokens[len(data) // 4 :]).tobytes()
        for length in _MATCHED_TOKENS:
            ending, at = data[-4 * length :], len(data) - 4 * length
            while at > 0 and (at := data.rfind(ending, 0, at + len(ending) - 1)) >= 0:
                if at % 4 == 0:  # a match near the end repeats, as a loop would
                    followers = tokens[at // 4 + length :][:count]
                    return (followers * count)[:count]
        return []
