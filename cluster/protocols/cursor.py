"""The ids of a stream's events. Each holds all that any ingress needs to resume the stream after that event."""

import base64
import hashlib
import json
import random
import re
import secrets
import struct
import time
import zlib

from polystage.cluster.core.errors import InvalidRequest
from polystage.cluster.protocols.endpoint import RawRequest
from polystage.cluster.tasks.position import Position, stream_gone

MOST_POSITIONS = 128
_VERSION = 1
# An id is these in URL-safe base64: a head, a position for each choice, and a CRC of the request's body and of those.
_HEAD = struct.Struct("<B16sIQI?")  # version, secret, created, seed, origin, whether the usage has been sent
_POSITION = struct.Struct("<II?I")  # as ``Position``. Past 4 GiB of audio the length wraps, and the stream is gone
_CHECK = 4  # bytes
_LONGEST = 2 * (_HEAD.size + MOST_POSITIONS * _POSITION.size)  # characters


class Cursor:
    """Where a stream has got to. Whoever has one of its ids and its request's body can read it, so never log one."""

    def __init__(self, post: RawRequest, seed: int | None, seeds: random.Random) -> None:
        """At the request's ``Last-Event-ID``, or else at the start. ``seed`` is the request's own, if it has one."""
        self._body = hashlib.sha256(json.dumps([post.url, post.json], sort_keys=True).encode()).digest()
        self._body_check = zlib.crc32(self._body)
        self.resumed = bool(post.last_event_id)
        if self.resumed:
            self._data = self._decode(post.last_event_id)
        else:
            seed = seeds.getrandbits(63) if seed is None else seed % 2**64
            self._data = bytearray(_HEAD.pack(_VERSION, secrets.token_bytes(16), int(time.time()), seed, 0, False))
        _, self._secret, self.created, self.seed, self._origin, self.usage_sent = _HEAD.unpack_from(self._data)
        self.positions = list(map(Position._make, _POSITION.iter_unpack(self._data[_HEAD.size :])))

    def bind(self, origin: int, choices: int) -> None:
        """``origin`` is a CRC of what the answers are computed from. Raises if a resumed stream had another."""
        if not self.resumed:
            self._origin, self.positions = origin, [Position()] * choices
            self._data += bytes(choices * _POSITION.size)
            self._pack_head()
        elif choices != len(self.positions):
            raise _malformed()
        elif origin != self._origin:
            raise stream_gone("the model, or the prompt that the request makes, has changed since it began")

    def derive(self, purpose: str) -> str:
        """A name that is the same after a resume, and gives away neither the secret nor any other name."""
        return hashlib.blake2b(self._body + purpose.encode(), key=self._secret, digest_size=16).hexdigest()

    def advance(self, choice: int, more: list[int] | bytes, finished: bool = False, cached: int = 0) -> None:
        position = self.positions[choice] = self.positions[choice].after(more, finished, cached)
        _POSITION.pack_into(self._data, _HEAD.size + choice * _POSITION.size, position.length % 2**32, *position[1:])

    def mark_usage_sent(self) -> None:
        self.usage_sent = True
        self._pack_head()

    @property
    def id(self) -> str:
        return _encode(self._data + self._check(self._data))

    def _pack_head(self) -> None:
        _HEAD.pack_into(self._data, 0, _VERSION, self._secret, self.created, self.seed, self._origin, self.usage_sent)

    def _check(self, data: bytearray) -> bytes:
        return zlib.crc32(data, self._body_check).to_bytes(_CHECK, "little")

    def _decode(self, text: str) -> bytearray:
        if len(text) > _LONGEST or len(text) % 4 == 1 or not re.fullmatch(r"[\w-]+", text, re.ASCII):
            raise _malformed()
        whole = bytearray(base64.urlsafe_b64decode(text + "=="))
        data = whole[:-_CHECK]
        choices, spare = divmod(len(data) - _HEAD.size, _POSITION.size)
        if spare or not 0 < choices <= MOST_POSITIONS or data[0] != _VERSION or _encode(whole) != text:
            raise _malformed()
        if whole[-_CHECK:] != self._check(data):
            message = "Last-Event-ID belongs to a different request, or was altered."
            raise InvalidRequest(f"{message} Send it unchanged, with the body that began its stream.", "Last-Event-ID")
        return data


def refuse_last_event_id(post: RawRequest) -> None:
    """For a reply that has no event ids."""
    if post.last_event_id:
        message = "Last-Event-ID resumes a stream of events with ids, and this request does not ask for one."
        raise InvalidRequest(f"{message} Send the body that began the stream, or leave it out.", "Last-Event-ID")


def _encode(data: bytearray) -> str:
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


def _malformed() -> InvalidRequest:
    message = "Last-Event-ID is not the id of an event. Send the value of the last whole event's id line."
    return InvalidRequest(message, "Last-Event-ID")
