"""Listening and talking on the network that Ray knows a node by, and on no other."""

import datetime
import errno
import random
import socket

import psutil
import torch.distributed as dist

from polystage.platforms.errors import PolystageError

# Above Ray's workers' ports, and below those that the system hands out. Ray takes dozens of the latter as it starts.
_QUIET_PORTS = range(20_000, 32_000)


def interface_of(address: str) -> str:
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == address for entry in entries):
            return name
    if address.startswith("127."):
        return interface_of("127.0.0.1")
    raise PolystageError(f"No network interface has this node's address, {address}. Start Ray with --node-ip-address.")


def listen(address: str, port: int = 0) -> socket.socket:
    return socket.create_server((address, port), family=socket.AF_INET6 if ":" in address else socket.AF_INET)


def host_store(address: str, port: int, timeout: datetime.timedelta) -> dist.TCPStore:
    """A process group's store. Left to itself, torch would listen on every interface."""
    server = listen(address, port)
    port = server.getsockname()[1]
    # Older releases of torch take a socket only without libuv.
    return dist.TCPStore(address, port, None, True, timeout, False, master_listen_fd=server.detach(), use_libuv=False)


def visit_store(address: str, port: int, timeout: datetime.timedelta) -> dist.TCPStore:
    return dist.TCPStore(address, port, None, False, timeout, use_libuv=False)


def free_port(host: str, port: int) -> int:
    """``port`` if it is free, or for 0 one that is likely to stay free until it is used."""
    if not 0 <= port <= 65535:
        raise PolystageError(f"--port must be between 0 and 65535, not {port}.")
    for each in [port] if port else random.SystemRandom().sample(_QUIET_PORTS, 100):
        try:
            listen(host, each).close()
            return each
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                cause = f"Cannot listen on {host}:{port} ({error.strerror})."
                raise PolystageError(f"{cause} Check --host and --port.") from None
    raise PolystageError(f"Port {each} on {host} is in use. Choose another with --port.")
