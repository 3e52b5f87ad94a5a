"""Joining the ranks of one replica: process groups for tensors, and sockets on which rank 0 sends each step."""

import contextlib
import datetime
import hashlib
import os
import queue
import secrets
import socket
import threading
from collections.abc import Callable, Iterator
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import Any

import torch
import torch.distributed as dist

from polystage.actors.protocol import wire
from polystage.actors.protocol.messages import Assignment, Rendezvous
from polystage.platforms.base import Platform
from polystage.platforms.collectives import BufferedLink, Group, Link, Mesh
from polystage.platforms.errors import PolystageError
from polystage.platforms.network import connect_store, host_store, interface_of, time_out_reads
from polystage.platforms.ports import listen

# The supervisor notices a dead or stuck rank long before this. HCCL needs it to exceed its own time-outs.
_TIMEOUT = datetime.timedelta(hours=2, minutes=5)
_HANDSHAKE = 60  # seconds of silence, after which a caller that has yet to prove itself is dropped


class Peers:
    """A rank's connections to the rest of its replica. A lone rank has none."""

    def __init__(self, assignment: Assignment, platform: Platform, device: torch.device) -> None:
        self._stage, self._platform, self._device = assignment.stage, platform, device
        self.rank = assignment.rank
        self._connections: list[Connection] = []
        self._groups: dict[tuple[int, ...], Group] = {(self.rank,): Group()}  # by their ranks
        self._sends_block = False

    def join(self, address: str, announce: Callable[[Rendezvous], None], discover: Callable[[], Rendezvous]) -> Mesh:
        """Rank 0 announces where to meet, and the others discover it. ``address`` is this node's."""
        size = len(self._stage.ranks)
        if size == 1:
            return Mesh()
        for name, value in self._platform.collective_environment(address, interface_of(address)).items():
            os.environ.setdefault(name, value)
        store = self._host(address, announce) if self.rank == 0 else self._connect(discover())
        dist.init_process_group(self._platform.backend, store=store, rank=self.rank, world_size=size, timeout=_TIMEOUT)
        mesh = self._mesh()
        self._probe(mesh)
        return mesh

    def broadcast(self, message: Any) -> None:
        if self._connections:
            data = wire.encode(message)
            for connection in self._connections:
                connection.send_bytes(data)

    def commands(self) -> Iterator[Any]:
        read: Callable[[], bytes] = self._connections[0].recv_bytes
        # A stage that is blocked in a send waits for rank 0, which must then not be waiting to write it a large step.
        read = _read_ahead(read) if self._sends_block else read
        while True:
            yield wire.decode(read())

    def _host(self, address: str, announce: Callable[[Rendezvous], None]) -> dist.Store:
        # Both listen on this node's address alone, at ports that the system picks.
        store, key = host_store(address, 0, _TIMEOUT), secrets.token_bytes(32)
        with listen(address) as listener:
            announce(Rendezvous(address, store.port, listener.getsockname()[1], key))
            self._connections = _admit(listener, key, len(self._stage.ranks) - 1)
        return _private(store, key)

    def _connect(self, where: Rendezvous) -> dist.Store:
        try:
            dialled = socket.create_connection((where.address, where.step_port))
        except OSError as error:
            raise PolystageError(
                f"It cannot reach rank 0 at {where.address}:{where.step_port} ({error.strerror}). "
                "Ranks need every port open between their nodes."
            ) from None
        self._connections = [_authenticated(dialled, where.key, answer_challenge, deliver_challenge)]
        return _private(connect_store(where.address, where.store_port, _TIMEOUT), where.key)

    def _mesh(self) -> Mesh:
        """Every rank must create every group, in the same order."""
        stage, parallel = self._stage, self._stage.parallel
        tensor = self._group(parallel.groups("tensor"))
        if stage.kind == "chunk":
            return Mesh(tensor, sequence=self._group(parallel.groups("sequence")))
        data, experts = self._group(parallel.groups("data")), Group()
        if parallel.expert_parallel:
            experts = self._group(parallel.groups("data", "tensor"))
        self._sends_block = parallel.pipeline > 1 and self._platform.backend != "gloo"
        kind, capacity = (Link, parallel.pipeline - 1) if self._sends_block else (BufferedLink, None)
        upstream = downstream = None
        for ring in parallel.groups("pipeline") if parallel.pipeline > 1 else []:
            for sender, receiver in zip(ring, ring[1:] + ring[:1], strict=True):
                link = kind(dist.new_group([sender, receiver], _TIMEOUT), sender)
                upstream = link if self.rank == receiver else upstream
                downstream = link if self.rank == sender else downstream
        layers, part = range(*stage.ranks[self.rank].layers), parallel.coordinates(self.rank).pipeline
        ends = part == 0, part == parallel.pipeline - 1
        return Mesh(
            tensor, parallel.expert_parallel, layers, *ends, upstream, downstream, Group(), capacity, data, experts
        )

    def _group(self, sets: list[list[int]]) -> Group:
        """A group for each of these sets of ranks, unless they have one already. Returns this rank's."""
        mine = tuple(next(members for members in sets if self.rank in members))
        if mine not in self._groups:
            for members in sets:
                handle = dist.group.WORLD if len(sets) == 1 else dist.new_group(members, _TIMEOUT)
                if self.rank in members:
                    one_host = len({self._stage.ranks[each].node for each in members}) == 1
                    self._groups[mine] = self._platform.group(handle, one_host=one_host)
        return self._groups[mine]

    def _probe(self, mesh: Mesh) -> None:
        """Use every path once, before any weight is loaded."""
        group, dtype = mesh.tensor, getattr(torch, self._stage.dtype)
        sound = all(each.probe(dtype, self._device) for each in self._groups.values())
        mine = torch.full((8,), group.rank + 1.0).to(dtype).to(self._device)
        if mesh.upstream and mesh.downstream:
            if mesh.first:
                mesh.downstream.send(mine)
            arrived = mesh.upstream.receive((8,), dtype, self._device)
            if not mesh.first:
                mesh.downstream.send(arrived)
            sound &= float(arrived.cpu()[0]) == group.rank + 1
        if not sound:
            raise PolystageError(
                f"A test collective over {self._platform.backend} gave a wrong result. Run polystage doctor."
            )


def _read_ahead(read: Callable[[], bytes]) -> Callable[[], bytes]:
    """The same messages, and the error that ends them, taken in on a thread as soon as they come."""
    arrived: queue.SimpleQueue[bytes | Exception] = queue.SimpleQueue()

    def drain() -> None:
        try:
            while True:
                arrived.put(read())
        except Exception as error:
            arrived.put(error)

    def take() -> bytes:
        if isinstance(message := arrived.get(), Exception):
            raise message
        return message

    threading.Thread(target=drain, daemon=True).start()
    return take


def _admit(listener: socket.socket, key: bytes, count: int) -> list[Connection]:
    """The first ``count`` callers that know the key. Each is challenged on its own thread, so none holds up another."""
    peers: list[Connection] = []

    def challenge(caller: socket.socket) -> None:
        with contextlib.suppress(AuthenticationError, EOFError, OSError):  # a stranger, or a port scan
            peers.append(_authenticated(caller, key, deliver_challenge, answer_challenge))

    listener.settimeout(0.02)
    while len(peers) < count:
        with contextlib.suppress(TimeoutError, ConnectionError):
            threading.Thread(target=challenge, args=(listener.accept()[0],), daemon=True).start()
    return peers


def _authenticated(raw: socket.socket, key: bytes, *proofs: Callable[[Connection, bytes], None]) -> Connection:
    with raw:
        raw.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection = Connection(os.dup(raw.fileno()))
        time_out_reads(raw, _HANDSHAKE)
        for warm_up in proofs:
            warm_up(connection, key)
        time_out_reads(raw, 0)
    return connection


def _private(store: dist.Store, key: bytes) -> dist.Store:
    """Whatever else finds the store, such as another job's ranks, reads and writes other keys than this group's."""
    return dist.PrefixStore(hashlib.sha256(key).hexdigest()[:32], store)
