"""Finding a port and listening on it, without importing torch."""

import errno
import random
import socket

from polystage.platforms.errors import PolystageError

# Above Ray's workers' ports, and below those that the system hands out. Ray takes dozens of the latter as it starts.
_QUIET_PORTS = range(20_000, 32_000)


def listen(address: str, port: int = 0) -> socket.socket:
    return socket.create_server((address, port), family=socket.AF_INET6 if ":" in address else socket.AF_INET)


def quiet_port(address: str) -> int:
    """A port that is likely to stay free until it is used."""
    for port in random.SystemRandom().sample(_QUIET_PORTS, 100):
        try:
            listen(address, port).close()
            return port
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
    raise PolystageError(f"Found no free port on {address} from {_QUIET_PORTS[0]} to {_QUIET_PORTS[-1]}. Free some.")


def free_port(host: str, port: int) -> int:
    """The user's ``port`` if it is free, or for 0 a quiet one."""
    if not 0 <= port <= 65535:
        raise PolystageError(f"--port must be between 0 and 65535, not {port}.")
    try:
        if not port:
            return quiet_port(host)
        listen(host, port).close()
        return port
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise PolystageError(f"Port {port} on {host} is in use. Choose another with --port.") from None
        raise PolystageError(f"Cannot listen on {host}:{port} ({error.strerror}). Check --host and --port.") from None
