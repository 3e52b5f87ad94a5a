"""Deployments with prefill and decode on separate replicas, and harming their transfers."""

import contextlib
from typing import NamedTuple

import psutil
import yaml

from tests.support.faults import held_at_gate, order
from tests.support.processes import until
from tests.support.streams import Stream


def deployment_file(folder, model, prefill, decode, **settings):
    """``prefill`` and ``decode`` are the keys of those stages, and ``settings`` the model's."""
    item = {"model": str(model), **{key: value for key, value in settings.items() if value is not None}}
    item["stages"] = ({} if prefill is None else {"prefill": prefill}) | {"language": decode}
    (path := folder / "deployment.yaml").write_text(yaml.safe_dump({"version": 2, "models": [item]}, sort_keys=False))
    return path


class Transfers(NamedTuple):
    count: int
    failures: int
    tokens: int

    def since(self, earlier):
        return Transfers(*(now - before for now, before in zip(self, earlier, strict=True)))


def transfers(server):
    """What its decode engines have received, by its metrics."""
    found = {each.name: each.value for each in server.metrics()}
    names = ("polystage_kv_transfers", "polystage_kv_transfer_failures", "polystage_kv_transfer_tokens")
    return Transfers(*(int(found[f"{name}_total"]) for name in names))


def processes(server, stage):
    return [psutil.Process(rank["pid"]) for rank in server.ranks(stage)]


@contextlib.contextmanager
def in_mid_transfer(server, folder, position, **request):
    """A stream whose prompt has partly reached its decode engine.

    The server must take its orders from ``folder``. Prefill is held at ``position``, which must lie beyond its first
    few steps and a whole block, until the block ends.
    """
    before, name = transfers(server), order(folder, gate=position)
    try:
        stream, held = Stream(server, **request), held_at_gate(folder, name)
        assert held in processes(server, "prefill")
        until(lambda: transfers(server).since(before).tokens, "a part of the cache to arrive")
        assert not stream.tokens
        yield stream
    finally:
        order(folder)


def wait_until_idle(server):
    """Every replica is ready, and none holds a request or a block."""

    def idle():
        replicas = [each for stage in server.plan()["stages"] for each in stage["replicas"]]
        held = ("in_flight", "running", "waiting", "blocks_used")
        return all(each["state"] == "ready" and not any(map(each.get, held)) for each in replicas)

    until(idle, "every replica to be ready and empty")
