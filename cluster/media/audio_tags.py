"""Taking the tags out of a bare stream of frames, such as an MP3 file. FFmpeg skips only those at its very ends."""

import re

_MOST_TAGS = 256
# The headers of ID3v2 and APE, the latter's footer being alike. Frames of sound all but never spell either.
_TAG = re.compile(
    rb"ID3[\x02-\x04]\x00(?P<id3_flags>.)(?P<id3_size>[\x00-\x7f]{4})"
    rb"|APETAGEX.{4}(?P<ape_size>.{4}).{7}(?P<ape_flags>.)\x00{8}",
    re.DOTALL,
)
_HAS_FOOTER, _IS_HEADER = 0x10, 0x20


def without_tags(data: bytes) -> bytes:
    """They may hold pictures, which are often larger than the sound."""
    parts: list[bytes] = []
    at = 0
    while len(parts) < _MOST_TAGS and (tag := _TAG.search(data, at)):
        start, end = tag.span()
        if tag["id3_size"]:
            end += sum(byte << 7 * place for place, byte in enumerate(reversed(tag["id3_size"])))
            end += 10 if tag["id3_flags"][0] & _HAS_FOOTER else 0
        elif tag["ape_flags"][0] & _IS_HEADER:
            end += int.from_bytes(tag["ape_size"], "little")
        else:
            start = max(at, end - int.from_bytes(tag["ape_size"], "little"))
        parts.append(data[at:start])
        at = end
    return b"".join([*parts, data[at:]])
