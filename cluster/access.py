"""Who may call a server."""

import hashlib
import hmac
import ipaddress
import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from polystage.platforms.errors import PolystageError

KEY_VARIABLES = ("POLYSTAGE_API_KEY", "VLLM_API_KEY")


@dataclass(frozen=True)
class Access:
    """It holds no key, only digests, so it can travel through Ray and appear in its logs."""

    digests: tuple[bytes, ...] = ()
    origins: tuple[str, ...] = ()  # whose pages may call

    @classmethod
    def of(cls, keys: str | Sequence[str] | None = None, origins: str | Sequence[str] | None = None) -> "Access":
        """Without ``keys``, the environment's is taken."""
        keys = key_from_environment() if keys is None else keys
        keys = [keys] if isinstance(keys, str) else keys or []
        # An empty one is most likely a variable that was not set, and must not open the server.
        if not all(re.fullmatch(r"[!-~]+", each) for each in keys):
            raise PolystageError("The API key is empty, or is not printable ASCII without spaces. Give another.")
        return cls(tuple(hashlib.sha256(each.encode()).digest() for each in keys), _origins(origins or ()))

    def admits(self, headers: Mapping[str, str]) -> bool:
        scheme, _, key = headers.get("authorization", "").partition(" ")
        digest = hashlib.sha256(key.strip().encode()).digest()
        matches = [hmac.compare_digest(digest, each) for each in self.digests]
        return not self.digests or (any(matches) and scheme.lower() == "bearer")

    def warning(self, host: str) -> str | None:
        try:
            local = ipaddress.ip_address(host).is_loopback
        except ValueError:
            local = host == "localhost"
        if local or self.digests:
            return None
        return f"Anyone who can reach {host} can use this server. Set {KEY_VARIABLES[0]}, or give --api-key."


def key_from_environment() -> str | None:
    """A secret that was made from a file often ends in a line break."""
    return next((os.environ[name].strip() for name in KEY_VARIABLES if name in os.environ), None)


def _origins(given: str | Sequence[str]) -> tuple[str, ...]:
    try:
        listed = given if not isinstance(given, str) else json.loads(given) if given[0] == "[" else given.split(",")
    except ValueError:
        listed = [given]
    found = tuple(str(each).strip().rstrip("/") for each in listed)
    for each in found:
        if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/\s*]+", each):
            raise PolystageError(f"--allowed-origins has {each}. Give origins such as https://chat.example.com, or *.")
    return found
