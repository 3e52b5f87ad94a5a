"""Joining the ranks of one replica: process groups for tensors, and sockets on which its drivers send each step."""

import contextlib
import datetime
import hashlib
import json
import os
import queue
import secrets
import socket
import threading
from collections.abc import Callable, Iterator
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection
from typing import Any

import torch
import torch.distributed as dist

from polystage.actors.protocol import wire
from polystage.actors.protocol.messages import Assignment, Rendezvous
from polystage.actors.protocol.state import driver_ranks
from polystage.actors.worker import handshake
from polystage.engine.dp_coordinator import Coordinator, children_of, parent_of
from polystage.platforms.base import Platform
from polystage.platforms.collectives import BufferedLink, Group, Link, Mesh
from polystage.platforms.errors import PolystageError
from polystage.platforms.network import connect_store, host_store, interface_of
from polystage.platforms.ports import listen

# The supervisor notices a dead or stuck rank long before this. HCCL needs it to exceed its own time-outs.
_TIMEOUT = datetime.timedelta(hours=2, minutes=5)


class Peers:
    """A rank's connections to the rest of its replica. A lone rank has none."""

    def __init__(self, assignment: Assignment, platform: Platform, device: torch.device) -> None:
        self._stage, self._platform, self._device = assignment.stage, platform, device
        self.rank = assignment.rank
        self.drives = self.rank in driver_ranks(self._stage)  # it runs an engine, whose other ranks follow it
        self.coordinator: Coordinator | None = None  # a driver's, if the replica has others
        self._data_rank = self._stage.parallel.coordinates(self.rank).data
        self._connections: list[Connection] = []  # to a driver's followers, or to a follower's driver
        self._groups: dict[tuple[int, ...], Group] = {(self.rank,): Group()}  # by their ranks
        self._sends_block = False

    def join(self, address: str, announce: Callable[[Rendezvous], None], discover: Callable[[], Rendezvous]) -> Mesh:
        """Rank 0 announces where to meet, and the others discover it. ``address`` is this node's."""
        size = len(self._stage.ranks)
        if size == 1:
            return Mesh()
        for name, value in self._platform.collective_environment(address, interface_of(address)).items():
            os.environ.setdefault(name, value)
        store = self._host(address, announce) if self.rank == 0 else self._connect(address, discover())
        dist.init_process_group(self._platform.backend, store=store, rank=self.rank, world_size=size, timeout=_TIMEOUT)
        mesh = self._mesh()
        self._probe(mesh)
        return mesh

    def another_experts_group(self) -> Any:
        """A new process group of the ranks that share this one's experts. Every rank must call it."""
        parallel = self._stage.parallel
        handles = [dist.new_group(members, _TIMEOUT) for members in parallel.groups("data", "tensor")]
        return handles[parallel.coordinates(self.rank).pipeline]

    def broadcast(self, message: Any) -> None:
        if self._connections:
            data = wire.encode(message)
            for connection in self._connections:
                connection.send_bytes(data)

    def commands(self) -> Iterator[Any]:
        read: Callable[[], bytes] = self._connections[0].recv_bytes
        # A stage that is blocked in a send waits for its driver, which must not be waiting to write it a large step.
        read = _read_ahead(read) if self._sends_block else read
        while True:
            yield wire.decode(read())

    def _host(self, address: str, announce: Callable[[Rendezvous], None]) -> dist.Store:
        # Both listen on this node's address alone, at ports that the system picks.
        store, key = host_store(address, 0, _TIMEOUT), secrets.token_bytes(32)
        with listen(address) as listener:
            announce(Rendezvous(address, store.port, listener.getsockname()[1], key))
            self._admit(listener, key, parent=None)
        return _private(store, key)

    def _connect(self, address: str, where: Rendezvous) -> dist.Store:
        """A follower calls its driver. A driver calls its parent among the drivers, and then says where it listens."""
        _reach(0, where.address, where.store_port).close()  # the store's own client would try for hours
        store = _private(connect_store(where.address, where.store_port, _TIMEOUT), where.key)
        called = driver_ranks(self._stage)[parent_of(self._data_rank) if self.drives else self._data_rank]
        host, port = json.loads(store.get(f"listener/{called}")) if called else (where.address, where.step_port)
        connection = handshake.dial(_reach(called, host, port), where.key)
        connection.send_bytes(wire.encode(self.drives))
        if not self.drives:
            self._connections = [connection]
            return store
        with listen(address) as listener:
            store.set(f"listener/{self.rank}", json.dumps([address, listener.getsockname()[1]]))
            self._admit(listener, where.key, parent=connection)
        return store

    def _admit(self, listener: socket.socket, key: bytes, parent: Connection | None) -> None:
        parallel, children = self._stage.parallel, list[Connection]()
        followers = parallel.world_size // parallel.data - 1
        for caller in _callers(listener, key, followers + len(children_of(self._data_rank, parallel.data))):
            (children if wire.decode(caller.recv_bytes()) else self._connections).append(caller)
        if parallel.data > 1:
            self.coordinator = Coordinator(self._data_rank, parent, children)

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
        return Mesh(
            tensor=tensor,
            layers=layers,
            first=part == 0,
            last=part == parallel.pipeline - 1,
            upstream=upstream,
            downstream=downstream,
            capacity=capacity,
            data=data,
            experts=experts,
            eplb=parallel.eplb,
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


def _reach(rank: int, address: str, port: int) -> socket.socket:
    try:
        return socket.create_connection((address, port))
    except OSError as error:
        raise PolystageError(
            f"It cannot reach rank {rank} at {address}:{port} ({error.strerror}). "
            "Ranks need every port open between their nodes."
        ) from None


def _callers(listener: socket.socket, key: bytes, count: int) -> list[Connection]:
    """The first ``count`` callers that know the key. Each is challenged on its own thread, so none holds up another."""
    peers: list[Connection] = []

    def challenge(caller: socket.socket) -> None:
        with contextlib.suppress(AuthenticationError, EOFError, OSError):  # a stranger, or a port scan
            peers.append(handshake.accept(caller, key))

    listener.settimeout(0.02)
    while len(peers) < count:
        with contextlib.suppress(TimeoutError, ConnectionError):
            threading.Thread(target=challenge, args=(listener.accept()[0],), daemon=True).start()
    return peers


def _private(store: dist.Store, key: bytes) -> dist.Store:
    """Whatever else finds the store, such as another job's ranks, reads and writes other keys than this group's."""
    return dist.PrefixStore(hashlib.sha256(key).hexdigest()[:32], store)
