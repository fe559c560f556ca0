"""How a cluster divides the model over its ranks."""

import re
from dataclasses import dataclass
from typing import Self

from splitserve.errors import UserError

_TERM = re.compile(r"\s*(dp|tp|pp|ep)\s*=\s*([1-9][0-9]{0,5})\s*")


@dataclass(frozen=True)
class Layout:
    dp: int = 1
    tp: int = 1
    pp: int = 1
    ep: int = 1

    @classmethod
    def parse(cls, text: str) -> Self:
        sizes: dict[str, int] = {}
        for term in text.lower().split(","):
            if not (match := _TERM.fullmatch(term)) or match[1] in sizes:
                raise UserError(
                    f"{text!r} is not a layout. Give each of dp, tp, pp and ep at most once, "
                    "with a positive size, as in tp=1."
                )
            sizes[match[1]] = int(match[2])
        if max(sizes.values()) > 1:
            raise UserError(
                f"Layout {text!r} needs several ranks, which is not supported: use tp=1."
            )
        return cls(**sizes)

    def __str__(self) -> str:
        return f"tp={self.tp}"
