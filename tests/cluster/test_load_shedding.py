"""The proxy's middleware and the ingress's, joined by a stand-in for Serve whose every step is the test's own."""

import asyncio
import gc
import json
import pkgutil
from pathlib import Path

import pytest
from prometheus_client import CollectorRegistry, Counter
from starlette.datastructures import Headers

from polystage.actors.ray_env import runtime
from polystage.cluster.http import load_shedding
from polystage.cluster.http.load_shedding import WINDOW, LimitReporter, LoadShedder
from tests.cluster.test_request_limits import on_a_loop

CHAT = "/v1/chat/completions"


async def until(condition):
    while not condition():
        await asyncio.sleep(0)


async def settle():
    """Far more turns of the loop than anything here takes that is not blocked."""
    for _ in range(20 * WINDOW):
        await asyncio.sleep(0)


@pytest.fixture(autouse=True)
def no_timers(monkeypatch):
    monkeypatch.setattr(load_shedding, "_ARRIVAL_GAP", 0)
    monkeypatch.setattr(load_shedding, "_MAX_PAUSE", 1000)
    monkeypatch.setattr(load_shedding, "_PING_TIMEOUT", 1000)


class Serve:
    """Its application answers a GET while ``responsive`` is set, and a POST once ``finish`` is."""

    def __init__(self, limit, prefix="", streams=False):
        self.limit, self.prefix, self.streams, self.ours = limit, prefix, streams, True
        self.seen = []
        self.responsive, self.finish = asyncio.Event(), asyncio.Event()
        self.metrics = CollectorRegistry()
        responses = Counter("responses", "", ("route", "status"), registry=self.metrics)
        self.ingress = LimitReporter(self._application, lambda: self.limit, responses)
        self.proxy = LoadShedder(self._route)

    async def probed(self):
        self.responsive.set()
        assert await Call(self, f"{self.prefix}/health", "GET").status() == 200
        self.seen.clear()
        return self

    async def _route(self, scope, receive, send):
        if self.ours and scope["path"].startswith(self.prefix):
            await self.ingress(scope | {"root_path": self.prefix}, receive, send)
        else:
            await self._application(scope, receive, send)

    async def _application(self, scope, receive, send):
        self.seen.append(scope["path"])
        start = {"type": "http.response.start", "status": 200, "headers": []}
        if self.streams:
            await send(start)
        if scope["method"] == "POST":
            while (await receive()).get("more_body"):
                pass
        done = self.finish if scope["method"] == "POST" else self.responsive
        finished, left = asyncio.create_task(done.wait()), asyncio.create_task(receive())
        await asyncio.wait([finished, left], return_when=asyncio.FIRST_COMPLETED)
        finished.cancel()
        if not left.cancel():
            return
        if not self.streams:
            await send(start)
        await send({"type": "http.response.body"})


class Call:
    def __init__(self, serve, path=CHAT, method="POST", uploading=False, reading=True, **headers):
        self.parts, self.sent, self._reading = asyncio.Queue(), [], reading
        if method == "POST":
            self.parts.put_nowait({"type": "http.request", "more_body": uploading})
        named = [(name.replace("_", "-").encode(), value.encode()) for name, value in headers.items()]
        scope = {"type": "http", "method": method, "path": path, "headers": named}
        self.task = asyncio.create_task(serve.proxy(scope, self.parts.get, self._send))

    async def _send(self, message):
        self.sent.append(message)
        if not self._reading:
            await asyncio.Event().wait()

    async def status(self):
        await self.task
        return self.sent[0]["status"]


@pytest.mark.parametrize("prefix", ["", "/llm"])
@on_a_loop
async def test_refusals_and_probes_overtake_a_burst_that_the_ingress_has_not_got_to(prefix):
    serve = await Serve(4 * WINDOW, prefix).probed()
    serve.responsive.clear()
    burst = [Call(serve, prefix + CHAT) for _ in range(6 * WINDOW)]
    assert [await each.status() for each in burst[4 * WINDOW :]] == [429] * 2 * WINDOW
    await settle()
    probe = Call(serve, f"{prefix}/health", "GET")
    await settle()
    assert serve.seen == [prefix + CHAT] * WINDOW + [f"{prefix}/live", f"{prefix}/health"]

    serve.responsive.set()  # and all that were accepted run at once, though none has begun its reply
    await until(lambda: serve.seen.count(prefix + CHAT) == 4 * WINDOW)
    serve.finish.set()
    assert {await each.status() for each in [probe, *burst[: 4 * WINDOW]]} == {200}
    assert await Call(serve, prefix + CHAT).status() == 200


@on_a_loop
async def test_a_refusal_is_in_the_apis_shape_and_is_counted_once_in_the_metrics():
    serve = await Serve(1).probed()
    _, named, unnamed = Call(serve), Call(serve, x_request_id="mine"), Call(serve)
    assert await named.status() == await unnamed.status() == 429
    headers, other = (Headers(raw=each.sent[0]["headers"]) for each in (named, unnamed))
    assert (headers["retry-after"], headers["x-request-id"]) == ("1", "mine") and other["x-request-id"]
    assert json.loads(named.sent[1]["body"])["error"]["type"] == "rate_limit_error"
    for _ in range(2):
        assert await (scrape := Call(serve, "/metrics", "GET")).status() == 200
        assert serve.metrics.get_sample_value("responses_total", {"route": "none", "status": "429"}) == 2
        assert scrape.sent[0].keys() == {"type", "status", "headers"}


@on_a_loop
async def test_streams_that_begin_at_once_need_no_ping():
    serve = await Serve(1000, streams=True).probed()
    burst = [Call(serve) for _ in range(3 * WINDOW)]
    await until(lambda: all(each.sent for each in burst))
    assert set(serve.seen) == {CHAT}


@on_a_loop
async def test_forwarding_pauses_while_requests_pour_in(monkeypatch):
    monkeypatch.setattr(load_shedding, "_ARRIVAL_GAP", 0.001)
    serve = await Serve(1000, streams=True).probed()
    burst = []
    for _ in range(4 * WINDOW):  # one a turn, as the event loop accepts them
        burst.append(Call(serve))
        await asyncio.sleep(0)
    assert len(serve.seen) < WINDOW
    await until(lambda: len(serve.seen) == len(burst))


@on_a_loop
async def test_an_ingress_that_answers_no_ping_does_not_stop_forwarding(monkeypatch):
    monkeypatch.setattr(load_shedding, "_PING_TIMEOUT", 0)
    serve = await Serve(1000).probed()
    serve.responsive.clear()
    burst = [Call(serve) for _ in range(3 * WINDOW)]
    await until(lambda: serve.seen.count(CHAT) == len(burst))


@on_a_loop
async def test_a_client_that_hangs_up_no_longer_counts():
    serve = await Serve(3 * WINDOW).probed()
    burst = [Call(serve) for _ in range(serve.limit)]
    for each in burst:
        each.parts.put_nowait({"type": "http.disconnect"})
    await asyncio.gather(*(each.task for each in burst))
    serve.finish.set()
    assert {await each.status() for each in [Call(serve) for _ in burst]} == {200}


@pytest.mark.parametrize("slow", [{"uploading": True}, {"reading": False}])
@on_a_loop
async def test_a_request_that_waits_for_its_client_shuts_nobody_out(slow):
    serve = await Serve(1, streams=True).probed()
    stalled = Call(serve, **slow)
    await settle()
    running = Call(serve)
    await settle()
    assert await Call(serve).status() == 429
    serve.finish.set()
    assert await running.status() == 200 and not stalled.task.done()


@on_a_loop
async def test_half_sent_bodies_hold_no_place_while_they_queue_for_the_ingress():
    serve = await Serve(WINDOW).probed()
    serve.responsive.clear()
    stalled = [Call(serve, uploading=True) for _ in range(3 * WINDOW)]
    await settle()
    whole = Call(serve)
    await settle()
    serve.responsive.set()
    serve.finish.set()
    assert await whole.status() == 200 and not any(each.task.done() for each in stalled)


@on_a_loop
async def test_the_limit_follows_the_ingress_and_holds_for_its_application_alone():
    serve = await Serve(1, "/llm").probed()
    calls = [Call(serve, "/llm" + CHAT), Call(serve, "/other" + CHAT), Call(serve, "/llm" + CHAT, origin="http://a")]
    assert await Call(serve, "/llm" + CHAT).status() == 429
    serve.limit = 2  # the one from a browser was left for the ingress to count
    await serve.probed()
    calls.append(Call(serve, "/llm" + CHAT))
    assert await Call(serve, "/llm" + CHAT).status() == 429
    serve.ours = False
    assert await Call(serve, "/llm/v1/models", "GET").status() == 200
    calls.append(Call(serve, "/llm" + CHAT))
    await settle()
    serve.finish.set()
    assert {await each.status() for each in calls} == {200}


@on_a_loop
async def test_a_server_that_had_no_model_is_still_asked():
    serve = await Serve(0).probed()
    serve.finish.set()
    assert await Call(serve).status() == 200


def test_an_embedded_ray_and_the_chart_give_the_proxy_this_middleware_and_another_cluster_does_not(monkeypatch):
    monkeypatch.setattr(gc, "set_threshold", lambda *_: None)
    variable = "RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH"
    path = runtime._EMBEDDED_JOB_ENV[variable]
    assert [each.cls for each in pkgutil.resolve_name(path)()] == [LoadShedder]
    assert f'"{variable}" "{path}"' in (Path(__file__).parents[2] / "deploy/chart/templates/_pod.tpl").read_text()
    assert variable not in runtime.job_environment()
