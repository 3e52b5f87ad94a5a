"""Authentication by API key, and the origins that browsers may call from."""

import hashlib
import hmac
import ipaddress
import json
import os
import re
import secrets
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from polystage.platforms.errors import PolystageError
from polystage.platforms.folders import state_folder

KEY_VARIABLES = ("POLYSTAGE_API_KEY", "VLLM_API_KEY")
_KEY_FILE = "api-key.v1"  # one line, so that a shell can read it. The name carries the format's version


class ApiKeys(NamedTuple):
    """The keys that a server takes. With none, it is open."""

    keys: Sequence[str] = ()
    file: Path | None = None  # where the key is kept, if it was generated


def api_keys(given: str | Sequence[str] | None, host: str, no_api_key: bool, state_dir: str | None) -> ApiKeys:
    """Those ``given``, or the environment's, or a generated one if other machines can reach ``host``."""
    given = key_from_environment() if given is None else given
    keys = [given] if isinstance(given, str) else given or []
    if keys and no_api_key:
        raise PolystageError(f"--no-api-key contradicts the key in --api-key or {KEY_VARIABLES[0]}. Leave out one.")
    if keys or no_api_key or _is_loopback(host):
        return ApiKeys([_checked(each, "The API key", "Give another.") for each in keys])
    file = Path(state_dir or state_folder()).absolute() / _KEY_FILE
    return ApiKeys([_checked(_stored_key(file), f"The API key in {file}", "Delete it, and a new one is made.")], file)


def key_from_environment() -> str | None:
    """A secret that was made from a file often ends in a line break."""
    return next((os.environ[name].strip() for name in KEY_VARIABLES if name in os.environ), None)


@dataclass(frozen=True)
class Access:
    """It holds no key, only digests, so it can travel through Ray and appear in its logs."""

    digests: tuple[bytes, ...] = ()
    origins: tuple[str, ...] = ()  # whose pages may call
    generated: bool = False  # whether the server made its own key

    @classmethod
    def of(cls, keys: ApiKeys, origins: str | Sequence[str] | None = None) -> "Access":
        digests = tuple(hashlib.sha256(each.encode()).digest() for each in keys.keys)
        return cls(digests, allowed_origins(origins or ()), generated=bool(keys.file))

    @property
    def refusal(self) -> str:
        """Whoever deployed a Serve config has seen no terminal, so this says where a generated key is."""
        where = f" The server keeps it in {_KEY_FILE} in its state folder." if self.generated else ""
        return f"The API key is missing or wrong. Send it as Authorization: Bearer KEY.{where}"

    def is_authorized(self, headers: Mapping[str, str]) -> bool:
        scheme, _, key = headers.get("authorization", "").partition(" ")
        digest = hashlib.sha256(key.strip().encode()).digest()
        matches = [hmac.compare_digest(digest, each) for each in self.digests]
        return not self.digests or (any(matches) and scheme.lower() == "bearer")

    def is_forbidden_origin(self, headers: Mapping[str, str]) -> bool:
        """Whether a browser sent this for a page that may not call. It posts a form without asking CORS first."""
        foreign = headers.get("sec-fetch-site") in ("cross-site", "same-site")
        return foreign and not self.digests and not {"*", headers.get("origin")} & set(self.origins)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _checked(key: str, name: str, remedy: str) -> str:
    """An empty one is most likely a variable that was not set, and must not open the server."""
    if not re.fullmatch(r"[!-~]+", key):
        raise PolystageError(f"{name} is empty, or is not printable ASCII without spaces. {remedy}")
    return key


def _stored_key(file: Path) -> str:
    """The file is created atomically, readable only by its owner. Servers that start together share one key."""
    try:
        if not file.exists():
            file.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            with tempfile.NamedTemporaryFile("w", dir=file.parent) as draft, suppress(FileExistsError):
                print(f"sk-{secrets.token_urlsafe(32)}", file=draft, flush=True)
                os.fsync(draft.fileno())
                os.link(draft.name, file)
        return file.read_text("utf-8-sig", errors="replace").strip()
    except OSError as error:
        raise PolystageError(
            f"Cannot keep an API key in {file}: {error.strerror}. Set {KEY_VARIABLES[0]}, or move --state-dir."
        ) from None


def allowed_origins(given: str | Sequence[str]) -> tuple[str, ...]:
    try:
        listed = given if not isinstance(given, str) else json.loads(given) if given[0] == "[" else given.split(",")
    except ValueError:
        listed = [given]
    found = tuple(str(each).strip().rstrip("/") for each in listed)
    for each in found:
        if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/\s*]+", each):
            raise PolystageError(f"--allowed-origins has {each}. Give origins such as https://chat.example.com, or *.")
    return found
