"""How byte-level vocabularies spell bytes: a printable one as itself, and the others as the characters from 256 on."""

_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_CHARACTERS = {byte: chr(byte) for byte in _PRINTABLE}
_CHARACTERS |= {byte: chr(256 + at) for at, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}
_BYTES = {character: bytes([byte]) for byte, character in _CHARACTERS.items()}


def spelled(data: bytes) -> str:
    return data.decode("latin-1").translate(_CHARACTERS)


def bytes_of(name: str) -> bytes:
    return b"".join(_BYTES.get(each) or each.encode() for each in name)
