"""What a rank does with a request that refers to payloads, before its engine has it."""

import queue
import threading

import pytest
import torch

from polystage.actors.protocol import wire
from polystage.actors.worker import preprocessor
from polystage.actors.worker.message_queue import MessageQueue
from polystage.engine import token_engine
from polystage.engine.request import Embedding, Grammar, Request, TokenizerInfo

STORE = {"picture": wire.encode(torch.ones(2, 3)), "lexicon": wire.encode(TokenizerInfo(b"", 1, (0,)))}
PICTURE = {"embeddings": [Embedding(0, wire.PayloadRef("picture", 0), b"")]}
FORMAT = {"grammar": Grammar("", wire.PayloadRef("lexicon", 0))}


@pytest.fixture
def stage(monkeypatch):
    monkeypatch.setattr(preprocessor.ray, "get", lambda references, timeout: [STORE[each] for each in references])
    made = preprocessor.Preprocessor((inbox := MessageQueue()).put, inbox.put)
    made.inbox = inbox
    return made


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


def send(stage, name, group="", **fields):
    payloads = []
    stage.add(name, wire.encode(Request(name, [1, 1], 1, group=group, **fields), payloads), payloads)


def arrivals(stage, count):
    found = []
    while len(found) < count:
        more = stage.inbox.take(10)
        assert more, "nothing reached the engine"
        found += more
    return found


def test_grammars_that_are_compiling_do_not_hold_up_a_picture(stage, compiles):
    for number in range(8):
        send(stage, str(number), f"slow {number}", **FORMAT)
    send(stage, "picture", **PICTURE)
    assert [each.id for each in arrivals(stage, 1)] == ["picture"]
    compiles[1].set()
    assert len(arrivals(stage, 8)) == 8


def test_the_choices_of_one_request_take_one_compiling_thread_and_can_be_aborted_there(stage, compiles):
    begun, gate = compiles
    send(stage, "0", "slow", **FORMAT)
    assert begun.get(timeout=60) == "0"
    for number in range(1, 8):
        send(stage, str(number), "slow", **FORMAT)
    send(stage, "other", **FORMAT)
    assert [each.id for each in arrivals(stage, 1)] == ["other"]
    stage.abort("01")
    gate.set()
    arrived = arrivals(stage, 6)
    stage._compiler.shutdown()
    assert sorted(each.id for each in arrived + stage.inbox.take(0)) == list("234567")


def test_choices_share_one_copy_of_a_pictures_vectors_for_as_long_as_they_last(stage):
    send(stage, "0", **PICTURE)
    requests = arrivals(stage, 1)
    for number in range(1, 8):
        send(stage, str(number), **PICTURE)
    requests += arrivals(stage, 7)
    assert len({each.embeddings[0].values.data_ptr() for each in requests}) == 1
    assert torch.equal(requests[0].embeddings[0].values, torch.ones(2, 3))
    stage._fetcher.shutdown()
    requests.clear()
    assert not stage._opened
