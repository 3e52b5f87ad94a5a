"""Sending an open file, or the range of it that a player asks for."""

import asyncio
import os
import re
from collections.abc import AsyncGenerator, Mapping
from typing import IO

from fastapi.responses import Response

from polystage.cluster.http.streams import Stream

_BLOCK = 1 << 18
_RANGE = re.compile(r"bytes=([0-9]{0,18})-([0-9]{0,18})")


def download(file: IO[bytes], kind: str, name: str, version: str, asked: Mapping[str, str]) -> Response:
    """It closes the file. ``asked`` are the request's headers. Several ranges at once get the whole, as HTTP allows."""
    size, tag = os.fstat(file.fileno()).st_size, f'"{version}"'
    headers = {"Accept-Ranges": "bytes", "ETag": tag, "Content-Disposition": f'inline; filename="{name}"'}
    match, wanted = _RANGE.fullmatch(asked.get("range", "").strip()), range(size)
    if ranged := bool(match and any(match.groups()) and asked.get("if-range", tag) == tag):
        assert match
        first, last = match.groups()
        wanted = wanted[int(first) : int(last) + 1 if last else None] if first else wanted[max(0, size - int(last)) :]
        if not wanted:
            file.close()
            return Response(status_code=416, headers={"Content-Range": f"bytes */{size}"})
        headers["Content-Range"] = f"bytes {wanted[0]}-{wanted[-1]}/{size}"
    reply = Stream(_blocks(file, wanted), kind, headers | {"Content-Length": str(len(wanted))})
    reply.status_code = 206 if ranged else 200
    return reply


async def _blocks(file: IO[bytes], wanted: range) -> AsyncGenerator[bytes, None]:
    with file:
        for start in wanted[::_BLOCK]:
            yield await asyncio.to_thread(os.pread, file.fileno(), min(_BLOCK, wanted.stop - start), start)
