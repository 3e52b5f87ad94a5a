"""Ranks as real processes, joining while strangers call at rank 0's ports."""

import contextlib
import datetime
import ipaddress
import multiprocessing
import random
import socket
import struct
from types import SimpleNamespace

import psutil
import pytest
import torch

from polystage.actors.worker.rendezvous import Peers
from polystage.platforms.network import connect_store
from polystage.platforms.parallel_config import ParallelConfig
from polystage.platforms.registry import get_platform

PATIENCE = 45  # less than rank 0 gives a silent caller
JUNK = [b"", b"\0", b"\0\0\0\x20half", b"\xff" * 12, b"GET / HTTP/1.1\r\n\r\n", random.Random(0).randbytes(4000)]


def join(rank, pipe):
    ranks = [SimpleNamespace(node=f"host-{each}", layers=(0, 1)) for each in range(2)]
    stage = SimpleNamespace(ranks=ranks, kind="token", dtype="float32", parallel=ParallelConfig(tensor=2))
    peers = Peers(SimpleNamespace(stage=stage, rank=rank), get_platform("cpu"), torch.device("cpu"))
    pipe.send("up")
    mesh = peers.join("127.0.0.1", pipe.send, pipe.recv)
    while True:
        if rank == 0:
            peers.broadcast("a step")
        pipe.send((next(peers.commands()) if rank else None, mesh.tensor.all_reduce(torch.tensor([rank + 1.0])).item()))
        pipe.recv()


def heard(pipe, patience=PATIENCE):
    assert pipe.poll(patience), "a rank is stuck"
    return pipe.recv()


def listening(process):
    found = [each.laddr for each in psutil.Process(process.pid).net_connections() if each.status == "LISTEN"]
    return {(str(getattr(ipaddress.ip_address(ip), "ipv4_mapped", None) or ip), port) for ip, port in found}


def pester(addresses, stack):
    """Each gets a connection that is reset, and others that say some junk or nothing and stay open."""
    for address in addresses:
        with socket.create_connection(address) as scan:
            scan.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        for junk in JUNK:
            stack.enter_context(socket.create_connection(address)).sendall(junk)


@pytest.fixture
def ranks():
    context, made = multiprocessing.get_context("spawn"), []
    for rank in range(2):
        ours, theirs = context.Pipe()
        made.append((context.Process(target=join, args=(rank, theirs)), ours))
        made[-1][0].start()
    yield made
    for process, _ in made:
        process.kill()
        process.join()


def test_strangers_neither_hold_up_nor_join_a_group_which_listens_on_its_own_address_only(ranks):
    (first, to_first), (second, to_second) = ranks
    assert heard(to_first, 300) == heard(to_second, 300) == "up"
    where = heard(to_first)
    assert listening(first) == {("127.0.0.1", where.step_port), ("127.0.0.1", where.store_port)}
    with contextlib.ExitStack() as stack:
        pester(listening(first), stack)
        # As another job's rank 1 would, if it were sent to this port: it leaves its address under torch's usual key.
        store = connect_store(where.address, where.store_port, datetime.timedelta(seconds=PATIENCE))
        store.set("0//cpu//0/1", "elsewhere")
        to_second.send(where)
        assert (heard(to_first), heard(to_second)) == ((None, 3), ("a step", 3))
        assert store.get("0//cpu//0/1") == b"elsewhere"

        still_open = listening(first) | listening(second)
        assert {ip for ip, _ in still_open} == {"127.0.0.1"} and ("127.0.0.1", where.step_port) not in still_open
        pester(still_open, stack)
        for _, pipe in ranks:
            pipe.send("again")
        assert (heard(to_first), heard(to_second)) == ((None, 3), ("a step", 3))
