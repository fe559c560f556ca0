"""Turns text into token ids and back, exactly as tokenizer.json says. No class is guessed."""

import re
from collections.abc import Iterator, Sequence

import tokenizers
from tokenizers import normalizers

from splitserve.errors import UserError
from splitserve.text.byte_level import BYTE_OF
from splitserve.text.control_markers import BREAK, ControlMarkers, control_tokens
from splitserve.text.files import TextFiles
from splitserve.text.windows import WINDOW_CHARACTERS, encode_in_windows

# SentencePiece vocabularies spell a raw byte in this way.
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-F]{2})>")
# The library needs some 50 bytes for each byte of text, so it gets a shorter break. A NUL of the
# text itself is escaped.
_NUL = "\0"
_SHORT_BREAK = "\0\1"
_ESCAPED_NUL = "\0\2"
# Only the batch form of decoding lets other threads run meanwhile, but it is slower to start.
_LONG_DECODE_TOKENS = 1024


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
        is_special = {token.content: token.special for token in added.values()}
        self.control_markers = ControlMarkers(control_tokens(is_special, files.chat_template))
        self._breaking_backend = _breaking_backend(self._backend, self.control_markers)
        decoder = self._backend.decoder
        decoder_json = decoder.__getstate__() if decoder else b""
        self._is_byte_level = b'"ByteLevel"' in decoder_json
        self._has_byte_fallback = b'"ByteFallback"' in decoder_json
        vocabulary = self._backend.get_vocab()
        self.size: int = max(vocabulary.values(), default=0) + 1
        self.longest_token: int = max(map(len, vocabulary), default=1)
        self._bos = self.id_of(files.special_tokens.get("bos_token"))
        self._adds_bos = self._backend.encode("").ids[:1] == [self._bos]
        self.eos_tokens = frozenset(files.eos_token_ids)
        eos = self.id_of(files.special_tokens.get("eos_token"))
        if eos is not None:
            self.eos_tokens |= {eos}

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        """A control marker with a `BREAK` in it is encoded as ordinary text."""
        backend, text = self._backend_for(text)
        # The batch form lets other threads run meanwhile.
        (encoding,) = backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return self._without_extra_bos(encoding.ids, add_special_tokens)

    def encode_in_pieces(self, text: str, add_special_tokens: bool) -> Iterator[list[int]]:
        """Yields what `encode` returns, in little memory however long the text is."""
        if len(text) <= WINDOW_CHARACTERS:
            yield self.encode(text, add_special_tokens)
            return
        backend, text = self._backend_for(text)

        def encode(window: str) -> tokenizers.Encoding:
            return backend.encode_batch([window], add_special_tokens=add_special_tokens)[0]

        pieces = encode_in_windows(text, encode)
        yield self._without_extra_bos(next(pieces), add_special_tokens)
        yield from pieces

    def _without_extra_bos(self, ids: list[int], add_special_tokens: bool) -> list[int]:
        """A text that begins with BOS must not get a second one from the tokenizer."""
        has_added_bos = add_special_tokens and self._adds_bos
        return ids[1:] if has_added_bos and ids[:2] == [self._bos, self._bos] else ids

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        if len(ids) < _LONG_DECODE_TOKENS:
            return str(self._backend.decode(ids, skip_special_tokens))
        (text,) = self._backend.decode_batch([ids], skip_special_tokens)
        return str(text)

    def bytes_after(self, previous: int | None, token: int) -> bytes:
        """The bytes that a token adds to a text. Its spacing may depend on the token before."""
        if self._is_byte_level or self._is_fallback_byte(token):
            return self.token_bytes(token)
        context = [] if previous is None else [previous]
        before = self.decode(context, skip_special_tokens=False)
        return self.decode([*context, token], skip_special_tokens=False)[len(before) :].encode()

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

    def _is_fallback_byte(self, token: int) -> bool:
        piece = self._backend.id_to_token(token) or ""
        return self._has_byte_fallback and _FALLBACK_BYTE.fullmatch(piece) is not None

    def _backend_for(self, text: str) -> tuple[tokenizers.Tokenizer, str]:
        """A text whose breaks keep no marker apart is encoded just as if it had none."""
        if BREAK not in text:
            return self._backend, text
        unbroken = text.replace(BREAK, "")
        if self.control_markers.count(unbroken) == self.control_markers.count(text):
            return self._backend, unbroken
        return self._breaking_backend, text.replace(_NUL, _ESCAPED_NUL).replace(BREAK, _SHORT_BREAK)


def _breaking_backend(
    backend: tokenizers.Tokenizer, markers: ControlMarkers
) -> tokenizers.Tokenizer:
    """A twin that picks out the control tokens before its normalizer drops the breaks.

    The two share their model, which is nearly all of their memory.
    """
    twin = tokenizers.Tokenizer(backend.model)
    steps = [normalizers.Replace(_SHORT_BREAK, ""), normalizers.Replace(_ESCAPED_NUL, _NUL)]
    own_steps = [] if backend.normalizer is None else [backend.normalizer]
    twin.normalizer = normalizers.Sequence([*steps, *own_steps])
    twin.pre_tokenizer = backend.pre_tokenizer
    twin.post_processor = backend.post_processor
    # Added tokens are numbered in the order in which they are added.
    twin.add_tokens(
        [
            tokenizers.AddedToken(
                token.content,
                single_word=token.single_word,
                lstrip=token.lstrip,
                rstrip=token.rstrip,
                normalized=token.normalized and token.content not in markers.texts,
                special=token.special,
            )
            for _, token in sorted(backend.get_added_tokens_decoder().items())
        ]
    )
    return twin
