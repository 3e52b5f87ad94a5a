"""Listening and talking on the network that Ray knows a node by, and on no other."""

import datetime

import psutil
import torch.distributed as dist

from polystage.platforms.errors import PolystageError
from polystage.platforms.ports import listen


def interface_of(address: str) -> str:
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == address for entry in entries):
            return name
    if address.startswith("127."):
        return interface_of("127.0.0.1")
    raise PolystageError(f"No network interface has this node's address, {address}. Start Ray with --node-ip-address.")


def host_store(address: str, port: int, timeout: datetime.timedelta) -> dist.TCPStore:
    """A process group's store. Left to itself, torch would listen on every interface."""
    server = listen(address, port)
    port = server.getsockname()[1]
    # Older releases of torch take a socket only without libuv.
    return dist.TCPStore(address, port, None, True, timeout, False, master_listen_fd=server.detach(), use_libuv=False)


def visit_store(address: str, port: int, timeout: datetime.timedelta) -> dist.TCPStore:
    return dist.TCPStore(address, port, None, False, timeout, use_libuv=False)
