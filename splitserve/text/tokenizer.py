"""Turns text into token ids and back, exactly as tokenizer.json says. No class is guessed."""

import re

import tokenizers

from splitserve.errors import UserError
from splitserve.text.byte_level import BYTE_OF
from splitserve.text.files import TextFiles

# SentencePiece vocabularies spell a raw byte in this way.
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-F]{2})>")


class Tokenizer:
    def __init__(self, files: TextFiles) -> None:
        try:
            self._backend = tokenizers.Tokenizer.from_str(files.tokenizer_json)
        except Exception as error:
            # The library raises nothing narrower.
            raise UserError(f"tokenizer.json is damaged: {error}.") from None
        self._backend.no_truncation()
        self._backend.no_padding()
        added = self._backend.get_added_tokens_decoder()
        self._added = {token_id: token.content for token_id, token in added.items()}
        self.special_tokens = frozenset(
            token_id for token_id, token in added.items() if token.special
        )
        self._is_byte_level = isinstance(self._backend.decoder, tokenizers.decoders.ByteLevel)
        vocabulary = self._backend.get_vocab()
        self.size: int = max(vocabulary.values(), default=0) + 1
        self.longest_token: int = max(map(len, vocabulary), default=1)
        self._bos = self.id_of(files.special_tokens.get("bos_token"))
        self.eos_tokens = frozenset(files.eos_token_ids)
        eos = self.id_of(files.special_tokens.get("eos_token"))
        if eos is not None:
            self.eos_tokens |= {eos}

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # The batch form lets other threads run meanwhile.
        (encoding,) = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        ids: list[int] = encoding.ids
        # A text that begins with BOS must not get a second one from the tokenizer.
        has_extra_bos = ids[:2] == [self._bos, self._bos] and encoding.special_tokens_mask[0]
        return ids[1:] if add_special_tokens and has_extra_bos else ids

    def decode(self, ids: list[int], skip_special_tokens: bool = True) -> str:
        text: str = self._backend.decode(ids, skip_special_tokens=skip_special_tokens)
        return text

    def token_bytes(self, token: int) -> bytes:
        """One token's own bytes, which may be part of a character."""
        if token in self._added:
            return str(self._added[token]).encode()
        piece: str = self._backend.id_to_token(token) or ""
        if self._is_byte_level:
            return b"".join(
                bytes([BYTE_OF[char]]) if char in BYTE_OF else char.encode() for char in piece
            )
        fallback = _FALLBACK_BYTE.fullmatch(piece)
        if fallback:
            return bytes.fromhex(fallback[1])
        return piece.replace("▁", " ").encode()

    def id_of(self, token: str | None) -> int | None:
        return self._backend.token_to_id(token) if token else None
