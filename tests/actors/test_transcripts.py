"""What rank 0 keeps of streamed answers, and for how long."""

from polystage.actors.protocol.messages import Transcript
from polystage.actors.worker import transcripts
from polystage.actors.worker.transcripts import RETENTION, Transcripts
from polystage.engine.request import Output, Request


def begin(kept, name, key, answer=()):
    kept.begin(Request(name, [1], 10_000, answer=list(answer), transcript=key))


def test_an_answer_is_kept_while_it_runs_and_for_a_time_after():
    kept = Transcripts()
    for name, key in (("a", "key"), ("b", "")):
        begin(kept, name, key)
        kept.add(Output(name, [5, 6], cached=32))
        kept.add(Output(name, [7]))
    kept.expire(10 * RETENTION)
    kept.end("a", 10 * RETENTION)
    kept.add(Output("a", [8]))  # from a step that was in flight when it was aborted
    kept.expire(11 * RETENTION)
    assert (kept.get("key"), kept.get("")) == (Transcript([5, 6, 7], 32), None)
    kept.expire(11 * RETENTION + 1)
    assert kept.get("key") is None


def test_a_resumed_request_takes_the_place_of_one_that_still_runs():
    kept = Transcripts()
    begin(kept, "old", "key")
    kept.add(Output("old", [5, 6], cached=32))
    begin(kept, "new", "key", [5])
    kept.add(Output("old", [7]))
    kept.add(Output("new", [9], cached=64))
    kept.end("old", 0)
    kept.expire(2 * RETENTION)
    assert kept.get("key") == Transcript([5, 9], 32)


def test_over_the_bound_those_that_ended_first_go_and_none_that_runs(monkeypatch):
    monkeypatch.setattr(transcripts, "_MOST_TOKENS", 2500)
    kept = Transcripts()
    for name in "abcd":
        begin(kept, name, name, range(1000))
    for name in "cbd":
        kept.end(name, 0)
    assert [name for name in "abcd" if kept.get(name)] == ["a", "b", "d"]
    for name in map(str, range(100)):
        begin(kept, name, name)
        kept.end(name, 0)
    assert not kept.get("0") and kept.get("99") and kept.get("a")
