"""The GPUs that can be planned for by name, and a device's memory as people type it."""

from typing import NamedTuple

from splitserve.errors import UserError
from splitserve.kernels.sizes import GIB, parse_bytes

_TARGETS_WITHOUT_FP8 = ("sm_80", "sm_86")


class Card(NamedTuple):
    """The speeds are the makers' peak figures."""

    name: str
    target: str
    # This is what a process is offered, rounded down. The driver keeps some of the card's memory,
    # so it is less than `nvidia-smi` shows: an H200 offers 139.8 of its 140.4 GiB.
    gib: int
    memory_gb_per_second: int
    # This is for dense products in bfloat16. FP8 is twice as fast.
    teraflops: int
    # A GPU sends this much to the others in its host.
    link_gb_per_second: int

    @property
    def has_fp8(self) -> bool:
        return self.target not in _TARGETS_WITHOUT_FP8


# The first card of each target stands for that target.
CARDS = {
    card.name: card
    for card in [
        Card("A100", "sm_80", 79, 2039, 312, 300),
        Card("A100-40GB", "sm_80", 39, 1555, 312, 300),
        Card("A800", "sm_80", 79, 2039, 312, 200),
        Card("L40S", "sm_89", 44, 864, 362, 32),
        Card("H100", "sm_90", 79, 3350, 989, 450),
        Card("H800", "sm_90", 79, 3350, 989, 200),
        Card("H20", "sm_90", 95, 4000, 148, 450),
        Card("H200", "sm_90", 139, 4800, 989, 450),
        Card("B200", "sm_100", 178, 7700, 2250, 900),
        Card("MI300X", "gfx942", 191, 5300, 1307, 448),
        Card("MI325X", "gfx942", 255, 6000, 1307, 448),
    ]
}


def card_named(text: str) -> Card | None:
    return CARDS.get(text.strip().upper())


def parse_memory(text: str) -> int:
    if card := card_named(text):
        return card.gib * GIB
    if size := parse_bytes(text):
        return size
    raise UserError(
        f"--device-memory {text!r} should be a size with its unit, such as 141GiB, or one of "
        f"{', '.join(CARDS)}."
    )
