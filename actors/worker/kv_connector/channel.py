"""Authenticated sockets on which every read and write has a deadline, and every message a length and a checksum."""

import contextlib
import math
import secrets
import select
import socket
import struct
import threading
import time
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from polystage.actors.protocol import wire
from polystage.actors.worker import handshake
from polystage.engine.request import KVEndpoint
from polystage.platforms.ports import listen

_HEADER = struct.Struct("!QI")  # a length and a CRC-32
_LONGEST_MESSAGE = 64 << 20
_BEATS = 5  # in a time-out


class Channel:
    """Any error leaves it unusable. Only ``cut`` may be called while another thread uses it."""

    def __init__(self, raw: socket.socket, timeout: float, prove: Callable[..., Any], secret: bytes) -> None:
        self._socket, self._timeout, self._closing = raw, timeout, threading.Lock()
        try:
            raw.settimeout(None)
            prove(raw.dup(), secret, math.ceil(timeout)).close()
            self.time_out(timeout)
        except BaseException:
            raw.close()
            raise

    @classmethod
    def dial(cls, endpoint: KVEndpoint, timeout: float) -> "Channel":
        raw = socket.create_connection((endpoint.address, endpoint.port), timeout)
        return cls(raw, timeout, handshake.dial, endpoint.secret)

    def time_out(self, seconds: float) -> None:
        """0 is never. The system keeps this time, so one call moves a whole tensor without the interpreter's lock."""
        whole, micro = divmod(round(seconds * 1e6), 10**6)
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            self._socket.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", whole, micro))

    def send(self, message: Any) -> None:
        data = wire.encode(message)
        self._socket.sendall(_HEADER.pack(len(data), zlib.crc32(data)) + data)

    def receive(self) -> Any:
        length, checksum = self._header()
        if length > _LONGEST_MESSAGE:
            raise ConnectionError("a message is too long")
        self._read(memoryview(data := bytearray(length)), checksum)
        return wire.decode(bytes(data))

    def send_tensor(self, tensor: Tensor) -> None:
        data = np.ascontiguousarray(as_array(tensor)).data.cast("B")
        self._socket.sendall(_HEADER.pack(len(data), zlib.crc32(data)))
        self._socket.sendall(data)

    def receive_tensor(self, tensor: Tensor) -> None:
        """Fill a contiguous one."""
        length, checksum = self._header()
        if length != tensor.nbytes:
            raise ConnectionError(f"a tensor has {length} bytes, not {tensor.nbytes}")
        self._read(as_array(tensor).data.cast("B"), checksum)

    def keep_alive(self, each_beat: Callable[[], None] = lambda: None) -> None:
        """Exchange heartbeats until either end closes. Raises if the other falls silent."""
        poller, interval = select.poll(), self._timeout / _BEATS
        poller.register(self._socket, select.POLLIN)
        heard = sent = time.monotonic()
        while True:
            if poller.poll(1000 * max(0, sent + interval - time.monotonic())):
                if not self._socket.recv(4096):
                    return
                heard = time.monotonic()
            elif time.monotonic() > heard + self._timeout:
                raise TimeoutError(f"it has been silent for {self._timeout:g} s")
            if time.monotonic() >= sent + interval:
                self._socket.sendall(b".")
                sent = time.monotonic()
                each_beat()

    def cut(self) -> None:
        """End whatever both ends are waiting for."""
        with self._closing, contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        with self._closing:
            self._socket.close()

    def _header(self) -> tuple[int, int]:
        self._read(memoryview(header := bytearray(_HEADER.size)))
        return _HEADER.unpack(header)

    def _read(self, target: memoryview, checksum: int | None = None) -> None:
        rest = target
        while rest:
            if not (count := self._socket.recv_into(rest, 0, socket.MSG_WAITALL)):
                raise ConnectionError("the connection was closed")
            rest = rest[count:]
        if checksum is not None and zlib.crc32(target) != checksum:
            raise ConnectionError("a checksum is wrong")


class Listener:
    """On one address, at a port that the system picks. Each caller has a thread, so none holds up another."""

    def __init__(self, address: str, block_size: int, timeout: float, serve: Callable[[Channel], None]) -> None:
        self._socket, self._timeout, self._serve, self._closed = listen(address), timeout, serve, threading.Event()
        self.endpoint = KVEndpoint(address, self._socket.getsockname()[1], secrets.token_bytes(32), block_size)
        in_background(self._accept)

    def close(self) -> None:
        self._closed.set()
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _accept(self) -> None:
        with self._socket:
            while not self._closed.is_set():
                try:
                    in_background(self._answer, self._socket.accept()[0])
                except (OSError, RuntimeError):  # such as too many files or threads, which passes
                    self._closed.wait(0.05)

    def _answer(self, raw: socket.socket) -> None:
        """A caller that is a stranger, or is refused, learns of that as the channel closes."""
        with contextlib.suppress(Exception):
            channel = Channel(raw, self._timeout, handshake.accept, self.endpoint.secret)
            with contextlib.closing(channel):
                self._serve(channel)


def in_background(work: Callable[..., None], *args: Any) -> threading.Thread:
    thread = threading.Thread(target=work, args=args, name="kv-transfer", daemon=True)
    thread.start()
    return thread


def as_array(tensor: Tensor) -> Any:
    """A host tensor's memory as an array of integers. Numpy copies that on one thread, where torch would start many."""
    return tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()]).numpy()


def describe(error: Exception) -> str:
    return "it timed out" if isinstance(error, BlockingIOError) else str(error) or type(error).__name__
