"""How far `--quantization` narrows each kind of matrix."""

from enum import Enum, auto

from splitserve.config import Quantisation
from splitserve.kernels.formats.integer import INT4_FORMAT, INT8_FORMAT, IntFormat


class Precision(Enum):
    # Most matrices take the format that was asked for.
    USUAL = auto()
    # The head's errors go straight into the logits, so it keeps 8 bits.
    HEAD = auto()
    # MLA's up-projections keep 8 bits, in square groups, because they are used both ways round.
    LATENT = auto()
    # Small matrices that choose, such as gates, are never quantised.
    WIDE = auto()

    def format_under(self, quantisation: Quantisation | None) -> IntFormat | None:
        """The format that is made of such a matrix. None leaves it as the checkpoint has it."""
        if quantisation is None or self is Precision.WIDE:
            return None
        return INT4_FORMAT if quantisation == "int4" and self is Precision.USUAL else INT8_FORMAT
