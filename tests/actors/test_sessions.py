"""What rank 0 lets through to its engine from several ingresses, and who hears what comes of it."""

import pytest

from polystage.actors.protocol.messages import Abort, Done, Expired, Isolate, Isolated, JobResult
from polystage.actors.worker.message_queue import MessageQueue
from polystage.actors.worker.sessions import SILENCE, Sessions
from polystage.engine.request import Output, Request, StageJob


@pytest.fixture
def inbox():
    return MessageQueue()


@pytest.fixture
def sessions(inbox):
    made = Sessions(inbox)
    for name in "ab":
        made.open(name)
    return made


def requests(*ids):
    return [Request(each, [1], 9) for each in ids]


def test_a_silent_session_loses_its_requests_and_is_told_so(sessions, inbox):
    sessions.submit(*requests("a/0", "b/0"))
    inbox.take(0)
    for _ in range(SILENCE + 1):
        sessions.tick()
        sessions.receive("b", 0)
    sessions.submit(*requests("a/1"))
    sessions.deliver([Output("a/0", [1]), Output("b/0", [2])])
    assert inbox.take(0) == [Abort("a/0")]
    assert (sessions.receive("a", 0), sessions.receive("b", 0)) == ([Expired()], [Output("b/0", [2])])


@pytest.mark.parametrize("ending", ["it finishes", "it is aborted", "its session closes"])
def test_an_isolated_request_has_the_engine_to_itself(sessions, inbox, ending):
    sessions.submit(*requests("b/0"), Isolate("a/0"), *requests("b/1"))
    assert (inbox.take(0), sessions.receive("a", 0)) == (requests("b/0"), [])
    sessions.deliver([Output("b/0", [1], "stop")])
    assert (inbox.take(0), sessions.receive("a", 0)) == ([], [Isolated("a/0")])
    sessions.submit(*requests("b/2", "a/0"))
    assert inbox.take(0) == requests("a/0")
    if ending == "it finishes":
        sessions.deliver([Output("a/0", [1], "length")])
    else:
        sessions.submit(Abort("a/0")) if ending == "it is aborted" else sessions.close("a")
    assert inbox.take(0) == [Abort("a/0")] * (ending != "it finishes") + requests("b/1", "b/2")


def test_a_jobs_result_is_kept_only_for_one_who_still_wants_it(sessions):
    sessions.submit(*(StageJob(f"a/{number}", None) for number in range(3)), Abort("a/0"))
    sessions.deliver([JobResult(f"a/{number}", b"result") for number in range(3)])
    sessions.submit(Abort("a/1"))
    assert sessions.receive("a", 0) == [Done("a/1", 6), Done("a/2", 6)]
    assert [sessions.collect(f"a/{number}") for number in (0, 1, 2, 2)] == [None, None, b"result", None]
