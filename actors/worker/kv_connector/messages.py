"""What the ranks of two engines say to each other about a KV transfer, in the order that it happens."""

import hashlib
from array import array
from dataclasses import dataclass

from polystage.engine.kv_transfer import Extent, Location, Part
from polystage.engine.request import EngineConfig, KVEndpoint, Request


class Command:
    """From a driver to all its ranks. It travels with the steps, so every rank obeys it between the same two."""


@dataclass
class Assemble(Command):
    """At start-up: each rank is to call the driver, say who it is, and keep that channel for its reports."""

    driver: KVEndpoint


@dataclass
class Member:
    endpoint: KVEndpoint
    parts: list[Part]  # that it holds, or that it is to be sent


@dataclass
class Open(Command):
    """A decode engine has given a sequence its blocks."""

    transfer: int  # rises, so that a rank can tell a frame that is early from one that is late
    extent: Extent
    location: Location


@dataclass
class Want:
    """From the decode driver to the prefill driver. The transfer lasts as long as this channel does."""

    key: str
    digest: bytes
    transfer: int
    extent: Extent
    limits: EngineConfig
    members: bytes  # a ``Member`` for each rank. It never changes, so it is encoded once and its routes are cached


@dataclass
class Frame:
    """From a prefill rank to a decode rank, on a channel of its own. The entries of each part follow it."""

    transfer: int
    start: int
    stop: int
    cached: int  # positions that the prefill engine found in its prefix cache
    parts: list[Part]


@dataclass
class Export(Command):
    """A prefill engine has computed a chunk."""

    chunk: int
    frame: Frame  # without parts
    extent: Extent
    location: Location
    routes: dict[str, bytes]  # by ``name_of`` each rank: a ``Member`` for each rank that it sends to


@dataclass
class Sent:
    """Every prefill rank reports this of every chunk, once it has let go of it."""

    chunk: int
    error: str | None


@dataclass
class Staged:
    """A decode rank has all its parts of a chunk in host memory."""

    rank: str
    frame: Frame  # without parts
    nbytes: int


@dataclass
class Store(Command):
    """Write every staged chunk into the cache. This covers at least those that have been reported."""


@dataclass
class Close(Command):
    """Nothing more of this transfer may be written."""

    transfer: int


def name_of(endpoint: KVEndpoint) -> str:
    return f"{endpoint.address}:{endpoint.port}"


def digest_of(request: Request) -> bytes:
    """Equal for a request and its copy."""
    images = [(each.start, each.digest) for each in request.embeddings]
    return hashlib.sha256(array("q", request.prompt + request.answer).tobytes() + repr(images).encode()).digest()
