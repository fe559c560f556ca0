"""Guided decoding by token ids alone: `allowed_token_ids` and `bad_words`."""

from collections import defaultdict, deque
from collections.abc import Sequence

import numpy as np

from splitserve.engine.sampling_params import Guide
from splitserve.errors import InvalidRequestError
from splitserve.rpc.validation import check_token_ids
from splitserve.v1.decode_pb2 import Guidance


class TokenRules:
    """The tokens that a request allows, which all its answers share."""

    def __init__(self, guidance: Guidance, vocab_size: int) -> None:
        self._allowed = np.ones(vocab_size, np.uint8)
        if guidance.allowed_tokens:
            mask = np.frombuffer(guidance.allowed_tokens, np.uint8)
            self._allowed = np.unpackbits(mask, count=vocab_size, bitorder="little")
        # The keys are banned sequences without their last token.
        self._banned_after: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for sequence in guidance.banned_sequences:
            check_token_ids(sequence.ids, vocab_size, "banned_sequences")
            self._banned_after[tuple(sequence.ids[:-1])] += sequence.ids[-1:]
        self.longest_context = max(map(len, self._banned_after), default=0)

    def allowed_after(self, latest: tuple[int, ...], others: bytes | None) -> bytes:
        """A bitmask of the tokens that both these rules and another mask allow."""
        allowed = self._allowed.copy()
        for start in range(len(latest) + 1):
            allowed[self._banned_after.get(latest[start:], [])] = 0
        if others is not None:
            mask = np.frombuffer(others, np.uint8)
            allowed &= np.unpackbits(mask, count=len(allowed), bitorder="little")
        if not allowed.any():
            raise InvalidRequestError(
                "allowed_token_ids and bad_words leave no token with which the answer may go on."
            )
        return np.packbits(allowed, bitorder="little").tobytes()


class TokenFilter:
    """The guide of one answer. It narrows what another guide allows, if there is one."""

    def __init__(self, rules: TokenRules, inner: Guide | None) -> None:
        self._rules = rules
        self._inner = inner
        self._latest: deque[int] = deque(maxlen=rules.longest_context)

    def allowed_after(self, new_tokens: Sequence[int]) -> bytes:
        self._latest.extend(new_tokens)
        others = self._inner.allowed_after(new_tokens) if self._inner else None
        return self._rules.allowed_after(tuple(self._latest), others)
