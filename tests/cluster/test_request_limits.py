"""The middleware around a small application, spoken to in ASGI so that the order of every part is the test's own."""

import asyncio
import contextlib
import functools
import itertools
import json
import pickle
import types
from pathlib import Path

import pytest
from fastapi import FastAPI, Request
from prometheus_client import Counter
from starlette.datastructures import Headers

from polystage.cluster.core.request_context import logging_to
from polystage.cluster.frontend.admission import Admission
from polystage.cluster.frontend.drain import Drain
from polystage.cluster.http import request_body
from polystage.cluster.http.access import Access, ApiKeys
from polystage.cluster.http.app import overall_state
from polystage.cluster.http.back_pressure import BackPressure
from polystage.cluster.http.downloads import Download
from polystage.cluster.http.middleware import AdmissionMiddleware
from polystage.cluster.http.streams import Stream
from polystage.cluster.protocols.openai.errors import error_response
from polystage.cluster.protocols.openai.replies import Reply

MIB = 1 << 20


def on_a_loop(test):
    return functools.wraps(test)(lambda *given, **named: asyncio.run(asyncio.wait_for(test(*given, **named), 120)))


@pytest.fixture
def clock(monkeypatch):
    """The one that bodies are timed by."""
    clock = types.SimpleNamespace(now=0.0)
    monkeypatch.setattr(request_body, "time", types.SimpleNamespace(monotonic=lambda: clock.now))
    return clock


class Server:
    """Each route reads its body, and then holds its request until ``go`` is set."""

    def __init__(self, places=100, access=None):
        self.go, self.drain, self.working = asyncio.Event(), Drain(), 0
        self.app = app = FastAPI()
        responses = Counter("responses", "", ("route", "status"), registry=None)
        app.add_middleware(AdmissionMiddleware, access or Access(), Admission(places), self.drain, responses)
        app.add_exception_handler(request_body.BodyRejected, lambda _, refused: error_response(refused.error))

        app.add_middleware(BackPressure)

        async def events():
            yield "data: 1\n\n"
            await self.go.wait()
            raise KeyError("a bug")

        @app.get("/{kind}")
        async def read(kind: str):
            return kind

        @app.post("/{kind}")
        async def route(kind: str, request: Request):
            size = len(await request.body())
            self.working += 1
            if kind == "file":
                return Download(Path(__file__).open("rb"), "text/plain", "a", "a")
            if kind != "whole":
                return Stream(events(), on_error=Reply.error_events if kind == "events" else None)
            await self.go.wait()
            return size

    async def until(self, working):
        while self.working < working:
            await asyncio.sleep(0)


class Call:
    def __init__(self, server, path="/whole", method="POST", root_path="", **headers):
        self._parts, self.sent = asyncio.Queue(), []
        named = [(name.replace("_", "-").encode(), str(value).encode()) for name, value in headers.items()]
        scope = {"type": "http", "method": method, "path": path, "query_string": b"", "headers": named}
        scope["root_path"] = root_path
        self.task = asyncio.create_task(server.app(scope, self._parts.get, self._send))

    async def _send(self, message):
        self.sent.append(message)

    def give(self, size, more=False):
        self._parts.put_nowait({"type": "http.request", "body": b" " * size, "more_body": more})
        return self

    async def status(self):
        await self.task
        return self.sent[0]["status"]

    @property
    def text(self):
        return b"".join(each.get("body", b"") for each in self.sent).decode()


@on_a_loop
async def test_only_a_whole_body_takes_a_place():
    server = Server(places=2)
    stalled = [Call(server).give(10, more=True) for _ in range(5)]
    prompt = [Call(server).give(10) for _ in range(2)]
    await server.until(working=2)
    assert await Call(server).status() == 429 and await stalled[0].give(10).status() == 429
    server.go.set()
    assert [await each.status() for each in prompt] == [200, 200] and await stalled[1].give(10).status() == 200


@on_a_loop
async def test_a_body_that_stalls_or_trickles_is_refused_and_a_steady_one_is_not(clock):
    async def seconds_lasted(sizes):
        """It is sent one of these every second."""
        began, call = clock.now, Call(server)
        for size in sizes:
            call.give(size, more=True)
            await asyncio.wait([call.task], timeout=0.02)
            if call.task.done():
                assert (b"connection", b"close") in call.sent[0]["headers"]
                break
            clock.now += 1
        return await call.give(0).status(), clock.now - began

    (server := Server()).go.set()
    assert await seconds_lasted([16 << 10] * 40) == (200, 40)
    for sizes in [1] * 40, [MIB, *[1] * 40]:
        status, seconds = await seconds_lasted(sizes)
        assert status == 408 and 20 <= seconds < 30


@on_a_loop
async def test_large_bodies_are_bounded_together_and_leave_room_for_smaller_ones(monkeypatch, clock):
    monkeypatch.setattr(request_body, "MAX_BUFFERED_BYTES", 32 * MIB)
    server = Server()
    silent = [Call(server, content_length=7 * MIB) for _ in range(10)]
    large = [Call(server) for _ in range(10)]
    for part in range(6):
        for call in large:
            call.give(MIB, more=part < 5)
    while sum(each.task.done() for each in large) + server.working < 10:
        await asyncio.sleep(0)
    assert server.working == 2  # 6 of 32 MiB, and 6 of 26, but not 6 of 20
    assert await Call(server, content_length=6 * MIB).status() == 429
    smaller = [Call(server).give(size) for size in (10, MIB, 4 * MIB)]
    await server.until(working=5)
    server.go.set()
    assert sorted([await each.status() for each in large + smaller]) == [200] * 5 + [429] * 8
    assert await silent[0].give(7 * MIB).status() == 200


@on_a_loop
async def test_of_large_bodies_that_begin_together_most_are_refused_while_little_has_come(clock):
    server = Server()
    calls = [Call(server, content_length=100 * MIB).give(7 * MIB, more=True) for _ in range(10)]
    refused = [await each for each in itertools.islice(asyncio.as_completed([each.status() for each in calls]), 8)]
    server.go.set()
    assert refused == [429] * 8 and [await each.give(0).status() for each in calls].count(200) == 2


@on_a_loop
async def test_room_that_a_body_claimed_lapses_when_it_slows_down(clock):
    budget, parts = request_body.ByteBudget(), iter([8 * MIB, 1])

    async def receive():
        return {"type": "http.request", "body": b" " * next(parts), "more_body": True}

    reader = request_body.BodyReader(receive, Headers({"content-length": str(128 * MIB)}), budget, lambda: None)
    await reader()
    assert budget.used > 127 * MIB
    clock.now += 10
    await reader()
    assert budget.used < 12 * MIB


@on_a_loop
async def test_a_file_goes_at_its_readers_pace_and_holds_no_place_meanwhile(monkeypatch):
    monkeypatch.setattr(Download, "chunk_size", 8192)
    (server := Server(places=1)).go.set()
    slow = Call(server, "/file").give(1)
    while not slow.text:
        await asyncio.sleep(0)
    assert await Call(server).give(1).status() == 200 and slow.sent[-1]["more_body"]
    assert type(pickle.loads(pickle.dumps(slow.sent[-1]))) is dict  # as Serve does when its proxy has room
    assert await slow.status() == 200 and slow.text == Path(__file__).read_text()


@on_a_loop
async def test_a_drain_waits_for_replies_and_not_for_bodies():
    server = Server()
    running, unsent = Call(server).give(1), Call(server).give(1, more=True)
    await server.until(working=1)
    draining, server.drain.refusing = asyncio.create_task(server.drain.run(1000)), True
    assert await Call(server).give(1).status() == 503 and not draining.done()
    server.go.set()
    await draining
    assert await running.status() == 200 and await unsent.give(1).status() == 503


@on_a_loop
async def test_at_a_drains_deadline_every_reply_ends_in_an_error(tmp_path):
    server = Server()
    with logging_to(tmp_path / "log"):
        whole, events, audio = (Call(server, path).give(1) for path in ("/whole", "/events", "/audio"))
        while not (events.text and audio.text):
            await asyncio.sleep(0)
        await asyncio.gather(server.drain.run(1000), server.drain.run(0))
    assert await whole.status() == 503 and json.loads(whole.text)["error"]["code"] == "server_shutdown"
    first, error, done = (each.removeprefix("data: ") for each in events.text.split("\n\n")[:-1])
    assert (await events.status(), first, json.loads(error), done) == (200, "1", json.loads(whole.text), "[DONE]")
    assert not events.sent[-1].get("more_body") and audio.sent[-1]["more_body"]
    assert isinstance(audio.task.exception(), ConnectionAbortedError)
    assert (tmp_path / "log").read_text().count("event=cut status=503 code=server_shutdown") == 2


@on_a_loop
async def test_a_stream_that_meets_a_bug_ends_in_an_error_event():
    (server := Server()).go.set()
    call = Call(server, "/events").give(1)
    with contextlib.suppress(KeyError):
        await call.task
    assert "failed with KeyError" in call.text and "a bug" not in call.text and call.text.endswith("[DONE]\n\n")


@pytest.mark.parametrize(
    ("origins", "site", "status"),
    [((), "cross-site", 403), ((), "same-site", 403), ((), "same-origin", 200), ("http://a.test", "cross-site", 200)],
)
@on_a_loop
async def test_another_sites_page_cannot_post_a_form_to_an_open_server(origins, site, status):
    (server := Server(access=Access.of(ApiKeys(), origins))).go.set()
    assert await Call(server, origin="http://a.test", sec_fetch_site=site).give(1).status() == status


@pytest.mark.parametrize("prefix", ["", "/llm"])
@on_a_loop
async def test_probes_and_the_consoles_page_need_no_key_under_any_route_prefix(prefix):
    server = Server(access=Access.of(ApiKeys(["secret"])))
    paths = ("/health", "/live", "/metrics", "/", "")
    calls = [Call(server, prefix + path, "GET", prefix, accept="text/html") for path in paths]
    assert [await each.status() for each in calls] == [200, 200, 401, 401, 401]
    assert ["<html" in each.text for each in calls] == [False, False, False, True, True]


@pytest.mark.parametrize(
    ("states", "launching", "expected"),
    [
        ("ready ready", True, "ready"),
        ("ready starting", True, "starting"),
        ("ready starting", False, "degraded"),
        ("ready restarting", False, "degraded"),
        ("failed ready", False, "degraded"),
        ("unplaced restarting", False, "unplaced"),
    ],
)
def test_one_model_being_down_leaves_the_server_healthy(states, launching, expected):
    assert overall_state([types.SimpleNamespace(state=each) for each in states.split()], launching) == expected
