"""Sending an open file, or the ranges of it that a player asks for."""

from typing import IO

from starlette.responses import FileResponse
from starlette.types import Receive, Scope, Send

from polystage.cluster.http.streams import AbortableResponse


class Download(AbortableResponse, FileResponse):
    """It reads by way of the descriptor, so a file that has been deleted still arrives whole. It closes the file."""

    chunk_size = 1 << 18

    def __init__(self, file: IO[bytes], media_type: str, name: str, version: str) -> None:
        headers = {"Cache-Control": "no-cache", "ETag": f'"{version}"'}
        path = f"/proc/self/fd/{file.fileno()}"
        FileResponse.__init__(
            self, path, headers=headers, media_type=media_type, filename=name, content_disposition_type="inline"
        )
        self._file = file

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._file:
            await super().__call__(scope, receive, send)
