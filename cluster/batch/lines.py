"""Reading a batch's input, a line at a time, however it was saved."""

import hashlib
import io
import json
from collections.abc import Generator
from pathlib import Path
from typing import NamedTuple

from polystage.cluster.core.json_limits import MOST_BODY
from polystage.platforms.errors import PolystageError

_BLANK = " \t\r\n\ufeff\xa0\x1a"  # files that were joined have a mark at each seam


class Line(NamedTuple):
    number: int  # as an editor counts
    ordinal: int  # among those that are not blank, from 1
    data: bytes  # in UTF-8, if it was text at all. It is cut off a little beyond the limit of a body

    def digest(self, salt: str) -> int:
        return int.from_bytes(hashlib.sha256(salt.encode(errors="replace") + b"\n" + self.data).digest()[:12], "big")


def read_lines(path: Path) -> Generator[Line, None, None]:
    try:
        if path.exists() and not path.is_file():
            raise PolystageError(f"{path} is not a regular file. Save the requests to one: it is read twice.")
        with path.open("rb") as raw:
            encoding = json.detect_encoding(raw.peek(4)[:4])
            text = io.TextIOWrapper(raw, encoding, "surrogateescape" if encoding.startswith("utf-8") else "replace")
            number = ordinal = 0
            while line := text.readline(MOST_BODY + 2):
                rest = line
                while rest and not rest.endswith("\n"):
                    rest = text.readline(1 << 20)
                number += 1
                if line := line.strip(_BLANK):
                    yield Line(number, ordinal := ordinal + 1, line.encode(errors="surrogateescape"))
    except OSError as error:
        raise PolystageError(f"Cannot read {path}: {error.strerror}.") from None
