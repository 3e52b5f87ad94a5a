"""Binding process groups' stores to the network interface that Ray knows a node by, and to no other."""

import datetime
import socket
import struct

import psutil
import torch.distributed as dist

from polystage.platforms.errors import PolystageError
from polystage.platforms.ports import listen

_MID_MESSAGE = 3  # seconds that a store waits for the rest of a message. A rank sends each whole


def interface_of(address: str) -> str:
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == address for entry in entries):
            return name
    if address.startswith("127."):
        return interface_of("127.0.0.1")
    raise PolystageError(f"No network interface has this node's address, {address}. Start Ray with --node-ip-address.")


def time_out_reads(connection: socket.socket, seconds: int) -> None:
    """Unlike ``settimeout``, this also holds for code that reads the bare descriptor. 0 is never."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", seconds, 0))


def host_store(address: str, port: int, timeout: datetime.timedelta) -> dist.TCPStore:
    """A process group's store. Left to itself, torch would listen on every interface."""
    server = listen(address, port)
    port = server.getsockname()[1]
    # One thread reads all of its connections, which inherit this. Otherwise a stranger's single byte would stop it.
    time_out_reads(server, _MID_MESSAGE)
    # Older releases of torch take a socket only without libuv.
    return dist.TCPStore(address, port, None, True, timeout, False, master_listen_fd=server.detach(), use_libuv=False)


def connect_store(address: str, port: int, timeout: datetime.timedelta) -> dist.TCPStore:
    return dist.TCPStore(address, port, None, False, timeout, use_libuv=False)
