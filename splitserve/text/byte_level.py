"""Byte-level vocabularies spell printable bytes as themselves and the rest from U+0100 up."""

_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNPRINTABLE = [byte for byte in range(256) if byte not in _PRINTABLE]
_FIRST_STAND_IN = 0x100

CHARACTER_OF = {byte: chr(byte) for byte in _PRINTABLE}
CHARACTER_OF |= {byte: chr(_FIRST_STAND_IN + index) for index, byte in enumerate(_UNPRINTABLE)}
BYTE_OF = {character: byte for byte, character in CHARACTER_OF.items()}
