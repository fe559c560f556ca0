"""Makes the token masks of guided decoding, each on a thread, as a grammar can be slow.

A sequence sits steps out while its mask is being made, so it delays no other. Most masks take far
less time than a step, so the engine waits a moment for those, or their sequences would join only
every other step.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from weakref import WeakSet

from splitserve.engine.sequence import Sequence

# A step waits this long for new masks. It does not wait for a sequence whose last mask took longer.
QUICK_MASK_SECONDS = 0.005

_Mask = asyncio.Future[bytes | None]


class MaskMaker:
    def __init__(self, max_threads: int, on_change: Callable[[Sequence], None]) -> None:
        """`on_change` is called when a sequence has got its mask, or its `guide_error`."""
        self._threads = ThreadPoolExecutor(max_threads, thread_name_prefix="mask")
        self._on_change = on_change
        self._pending: dict[Sequence, _Mask] = {}
        self._expected_soon: list[_Mask] = []
        self._slow: WeakSet[Sequence] = WeakSet()

    def start(self, sequence: Sequence) -> None:
        """Starts on the mask for a sequence's next token, if it lacks one."""
        if not sequence.awaits_mask or sequence in self._pending or sequence.guide_error:
            return
        assert sequence.guide
        loop = asyncio.get_running_loop()
        new_tokens = sequence.tokens[max(sequence.mask_position, sequence.prompt_length) :]
        mask = loop.run_in_executor(self._threads, sequence.guide.allowed_after, new_tokens)
        mask.add_done_callback(partial(self._deliver, sequence, loop.time()))
        self._pending[sequence] = mask
        if sequence not in self._slow:
            self._expected_soon.append(mask)

    def cancel(self, sequence: Sequence) -> None:
        if sequence in self._pending:
            self._pending[sequence].cancel()

    async def wait_for_quick_ones(self) -> None:
        """Gives the masks that were started since the last call a moment to arrive."""
        expected = self._expected_soon
        if expected:
            self._expected_soon = []
            await asyncio.wait(expected, timeout=QUICK_MASK_SECONDS)

    def _deliver(self, sequence: Sequence, started_at: float, mask: _Mask) -> None:
        del self._pending[sequence]
        if mask.cancelled():
            return
        if mask.get_loop().time() - started_at > QUICK_MASK_SECONDS:
            self._slow.add(sequence)
        else:
            self._slow.discard(sequence)
        sequence.guide_error = mask.exception()
        if sequence.guide_error is None:
            sequence.mask = mask.result()
            sequence.mask_position = len(sequence.tokens)
        self._on_change(sequence)
