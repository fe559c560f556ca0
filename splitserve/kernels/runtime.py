"""How a backend runs steps, apart from their arithmetic: memory, graphs, sampling and waiting."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from splitserve.kernels.memory import allocate_huge_pages

Work = Callable[[], None]
# This takes float32 scores [rows, vocabulary], each row's temperature, min-p, top-k and top-p, and
# each row's seed and position. It returns the chosen tokens.
SamplingKernel = Callable[[Tensor, Tensor, Tensor], Tensor]
# This takes float32 logits [rows, vocabulary], and returns them with biases, penalties and bans.
# Its other arguments are:
# - int32 marks and float32 biases, both [sequences, vocabulary];
# - int64 requests [rows, 2 + n]: a row's sequence, whether stop tokens are banned, and n generated
#   tokens that the marks lack. A sequence or a token of -1 is none;
# - float32 penalties [rows, 3]: for repetition, presence and frequency.
PenaltyKernel = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]
# A token's mark is the sum of these. The last is added each time that the token was generated.
IN_PROMPT = 1
IS_STOP = 2
GENERATED = 4


@dataclass(frozen=True)
class SharedWeights:
    """Where ranks that would pack the same weights can share them."""

    folder: Path
    # The folder may hold this many bytes.
    limit: int
    # This is equal only for ranks that read the same matrices and treat them alike.
    identity: str
    planned_bytes: int


class Runtime:
    """The defaults here are those of kernels that have finished their work when they return."""

    # Calls only queue work, so one thread starts steps while another waits for them.
    is_asynchronous = False
    # A collective returns before its peers have joined it.
    queues_collectives = False
    # The kernels borrow the cores of the host's other workers while those are idle.
    shares_cores = False
    # Without these, logits are sampled on the host.
    sampling_kernel: SamplingKernel | None = None
    penalty_kernel: PenaltyKernel | None = None

    def __init__(self, device: torch.device) -> None:
        self.device = device

    @property
    def late_compiles(self) -> int:
        """The kernels that had to be compiled after `finish_loading`."""
        return 0

    def allocate(self, size: int) -> Tensor:
        """Zeroed bytes for the cache. On the host, a page takes no memory until it is used."""
        if self.device.type == "cpu":
            return allocate_huge_pages(size)
        return torch.zeros(size, dtype=torch.uint8, device=self.device)

    def allocate_pinned(self, size: int) -> Tensor:
        """Bytes on the host, which the device can copy to and from directly."""
        return allocate_huge_pages(size)

    def capture(self, work: Work) -> Work:
        """Returns something that repeats the work, on the same memory and with less overhead."""
        return work

    def loading_weights(self, shared: SharedWeights | None) -> AbstractContextManager[object]:
        """Surrounds all the calls of `pack` for a model, which must come in a fixed order."""
        return nullcontext()

    def enter_thread(self) -> None:
        """Each thread that uses the kernels calls this first."""

    def running_step(self) -> AbstractContextManager[object]:
        """Surrounds each step."""
        return nullcontext()

    def beside_steps(self) -> AbstractContextManager[object]:
        """Surrounds work that need not wait for the queued steps."""
        return nullcontext()

    def fence(self) -> Callable[[], None]:
        """Returns a function that waits for all the work queued so far."""
        return lambda: None

    def finish_loading(self) -> None:
        """Called once, when the rank is about to serve."""
