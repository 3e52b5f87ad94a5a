"""The handshake by which both ends of a socket between ranks prove that they know a key."""

import os
import socket
from collections.abc import Callable
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge

from polystage.platforms.network import time_out_reads

_SILENCE = 60  # seconds, after which a peer that has yet to prove itself is dropped


def accept(raw: socket.socket, key: bytes, silence: int = _SILENCE) -> Connection:
    """At the end that listened. ``raw`` is closed, whatever comes of it."""
    return _authenticated(raw, key, silence, deliver_challenge, answer_challenge)


def dial(raw: socket.socket, key: bytes, silence: int = _SILENCE) -> Connection:
    """The same at the end that called."""
    return _authenticated(raw, key, silence, answer_challenge, deliver_challenge)


def _authenticated(
    raw: socket.socket, key: bytes, silence: int, *proofs: Callable[[Connection, bytes], None]
) -> Connection:
    with raw:
        raw.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection = Connection(os.dup(raw.fileno()))
        time_out_reads(raw, silence)
        try:
            for prove in proofs:
                prove(connection, key)
        except BaseException:
            connection.close()
            raise
        time_out_reads(raw, 0)
    return connection
