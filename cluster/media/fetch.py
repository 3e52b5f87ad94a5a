"""The bytes behind a URL in a request. Whoever sends one must not reach what only the server can."""

import asyncio
import base64
import binascii
import functools
import ipaddress
import socket
import stat
import urllib.parse
from pathlib import Path

import aiohttp

from polystage.cluster.core.errors import InvalidRequest
from polystage.cluster.core.fair_queue import FairPool
from polystage.placement.options import Options
from polystage.placement.plan import size_text

SECONDS = 30.0  # for a whole download, redirects included
_REDIRECTS = 5
# IPv6 addresses that stand for the IPv4 address in their last four bytes.
_TRANSLATED = [ipaddress.ip_network(each) for each in ("::ffff:0:0/96", "64:ff9b::/96")]


class _Refused(Exception):
    pass


class Fetcher:
    def __init__(self, options: Options) -> None:
        self._networks, folder = options.media_networks(), options.allowed_local_media_path
        self._folder = Path(folder).resolve() if folder else None
        self._threads = FairPool(2)  # base64 holds the GIL, so more would only slow the event loop

    def allows(self, address: str) -> bool:
        found = ipaddress.ip_address(address)
        if any(found in each for each in _TRANSLATED):
            found = ipaddress.IPv4Address(found.packed[-4:])
        odd = isinstance(found, ipaddress.IPv6Address) and (found.is_site_local or found.sixtofour)
        public = found.is_global and not (found.is_multicast or found.is_reserved or odd)
        return public or any(found in each for each in self._networks)

    async def fetch(self, url: str, most: int, param: str) -> bytes:
        """At most ``most`` bytes. ``param`` names the URL in a refusal."""
        scheme = url[:6].partition(":")[0].lower()
        try:
            if scheme in ("http", "https"):
                return await asyncio.wait_for(self._download(url, most), SECONDS)
            if scheme in ("data", "file"):
                read = functools.partial(_inline if scheme == "data" else self._local, url, most)
                return await self._threads.run(len(url), read)
            raise _Refused("must be a data, http, https or file URL.")
        except asyncio.TimeoutError:
            why = f"did not arrive within the limit of {SECONDS:g} s. Send it as a data URL."
        except (aiohttp.ClientError, OSError, ValueError) as error:
            why = f"could not be fetched ({type(error).__name__}). Check the URL, or send it as a data URL."
        except _Refused as refusal:
            why = str(refusal)
        raise InvalidRequest(f"{param} {why}", param)

    def _local(self, url: str, most: int) -> bytes:
        if self._folder is None:
            raise _Refused("is a file, and the server allows none. Start it with --allowed-local-media-path.")
        parts = urllib.parse.urlsplit(url)
        try:
            path = Path(urllib.parse.unquote(parts.path)).resolve()
        except RuntimeError:  # a loop of links
            raise OSError from None
        if parts.netloc not in ("", "localhost") or not path.is_relative_to(self._folder):
            raise _Refused("is outside the folder that --allowed-local-media-path allows.")
        if not stat.S_ISREG((found := path.stat()).st_mode):
            raise _Refused("is not a regular file.")
        _check_size(found.st_size, most)
        return path.read_bytes()

    async def _download(self, url: str, most: int) -> bytes:
        # The check is made on the very address that is dialled, so neither a redirect nor a name can get round it.
        connector = aiohttp.TCPConnector(socket_factory=self._socket, happy_eyeballs_delay=None)
        headers = {"Accept-Encoding": "identity", "User-Agent": "polystage"}
        async with (
            aiohttp.ClientSession(connector=connector, headers=headers, auto_decompress=False) as session,
            session.get(url, max_redirects=_REDIRECTS + 1) as reply,
        ):
            if reply.status != 200:
                raise _Refused(f"could not be fetched: its server answered {reply.status}. Check the URL.")
            _check_size(reply.content_length or 0, most)
            data = bytearray()
            async for block in reply.content.iter_any():
                data += block
                _check_size(len(data), most)
            return bytes(data)

    def _socket(self, target: aiohttp.AddrInfoType) -> socket.socket:
        family, kind, protocol, _, address = target
        if not self.allows(str(address[0])):
            raise _Refused("leads to a private address. Send it as a data URL, or see --allowed-media-networks.")
        return socket.socket(family, kind, protocol)


def data_url(data: bytes) -> str:
    return f"data:application/octet-stream;base64,{base64.b64encode(data).decode()}"


def _inline(url: str, most: int) -> bytes:
    head, _, payload = url.partition(",")
    if not head.lower().endswith(";base64"):
        raise _Refused("must be in base64, as in data:image/png;base64,...")
    payload = "".join(urllib.parse.unquote(payload).split()).rstrip("=")
    _check_size(len(payload) * 3 // 4, most)
    try:
        return base64.b64decode(payload + "=" * (-len(payload) % 4), altchars="-_", validate=True)
    except (binascii.Error, ValueError):
        raise _Refused("is not valid base64. Encode it again.") from None


def _check_size(size: int, most: int) -> None:
    if size > most:
        raise _Refused(f"is larger than the limit of {size_text(most)}. Send a smaller one.")
