"""What a rank does with a request that carries parcels, before its engine has it."""

import queue
import threading

import pytest
import torch

from polystage.actors.protocol import wire
from polystage.actors.protocol.messages import Abort
from polystage.actors.worker import rank
from polystage.engine import token_engine
from polystage.engine.request import Embedding, Grammar, Request, TokenizerInfo

STORE = {"picture": wire.encode(torch.ones(2, 3)), "lexicon": wire.encode(TokenizerInfo(b"", 1, (0,)))}
PICTURE = {"embeddings": [Embedding(0, wire.PayloadRef("picture", 0), b"")]}
FORMAT = {"grammar": Grammar("", wire.PayloadRef("lexicon", 0))}


@pytest.fixture
def actor(monkeypatch):
    monkeypatch.setattr(rank.ray, "get", lambda references, timeout: [STORE[each] for each in references])
    return rank.Rank()


@pytest.fixture
def compiles(monkeypatch):
    """The requests whose compile has begun, and an event that lets those of the groups named slow end."""
    begun, gate = queue.SimpleQueue(), threading.Event()

    def compile_grammar(request):
        begun.put(request.id)
        assert not request.group.startswith("slow") or gate.wait(60)
        return request

    monkeypatch.setattr(token_engine, "compile_grammar", compile_grammar)
    yield begun, gate
    gate.set()


def send(actor, name, group="", **fields):
    payloads = []
    actor.send_with_payloads(name, wire.encode(Request(name, [1, 1], 1, group=group, **fields), payloads), payloads)


def arrivals(actor, count):
    found = []
    while len(found) < count:
        more = actor._inbox.take(10)
        assert more, "nothing reached the engine"
        found += more
    return found


def test_grammars_that_are_compiling_do_not_hold_up_a_picture(actor, compiles):
    for number in range(8):
        send(actor, str(number), f"slow {number}", **FORMAT)
    send(actor, "picture", **PICTURE)
    assert [each.id for each in arrivals(actor, 1)] == ["picture"]
    compiles[1].set()
    assert len(arrivals(actor, 8)) == 8


def test_the_choices_of_one_request_take_one_compiling_thread_and_can_be_aborted_there(actor, compiles):
    begun, gate = compiles
    send(actor, "0", "slow", **FORMAT)
    assert begun.get(timeout=60) == "0"
    for number in range(1, 8):
        send(actor, str(number), "slow", **FORMAT)
    send(actor, "other", **FORMAT)
    assert [each.id for each in arrivals(actor, 1)] == ["other"]
    actor.send([wire.encode(Abort("0")), wire.encode(Abort("1"))])
    gate.set()
    assert sorted(each.id for each in arrivals(actor, 8) if isinstance(each, Request)) == list("234567")


def test_choices_share_one_copy_of_a_pictures_vectors_for_as_long_as_they_last(actor):
    send(actor, "0", **PICTURE)
    requests = arrivals(actor, 1)
    for number in range(1, 8):
        send(actor, str(number), **PICTURE)
    requests += arrivals(actor, 7)
    assert len({each.embeddings[0].values.data_ptr() for each in requests}) == 1
    assert torch.equal(requests[0].embeddings[0].values, torch.ones(2, 3))
    actor._fetcher.shutdown()
    requests.clear()
    assert not actor._opened
