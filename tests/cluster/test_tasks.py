"""What a new task or protocol can rely on."""

import asyncio
import json
import subprocess
import sys

import httpx
from fastapi import FastAPI
from fastapi.responses import Response

from polystage.cluster.core.request_context import request_context
from polystage.cluster.http.routes.tasks import task_routes
from polystage.cluster.protocols.endpoint import TaskEndpoint, TaskRequest
from polystage.cluster.protocols.registry import ENDPOINTS
from tests.support.local_server import FakeServedModel, LocalServer, batch, content, ended, submit


class CountRequest(TaskRequest):
    input: str


def test_one_entry_in_the_table_serves_http_and_batches(tiny, tmp_path, without_ranks, monkeypatch):
    async def complete(model, body, line):
        return json.dumps({"model": model.name, "count": len(body.input)}).encode()

    async def respond(model, body, post):
        return Response(await complete(model, body, None))

    monkeypatch.setitem(ENDPOINTS, "/v1/count", TaskEndpoint("/v1/count", CountRequest, "count", complete, respond))
    server, app = (
        LocalServer(*(FakeServedModel(tiny("llama"), name, tmp_path) for name in ("chat", "counter"))),
        FastAPI(),
    )
    server.named("counter").task = "count"
    for routes in task_routes(server):
        app.include_router(routes)

    async def both():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost") as client:
            with request_context():
                reply = await client.post("/v1/count", json={"input": "abc"})
        async with server.running() as batches:
            line = json.dumps({"custom_id": "a", "url": "/v1/count", "body": {"input": "abc"}})
            await ended(batches.batches.store, name := await submit(batches, [line], "/v1/count"))
            row = json.loads(content(batches, batch(batches, name)["output_file_id"]))
        return reply.json(), row["response"]["body"]

    assert asyncio.run(both()) == ({"model": "counter", "count": 3},) * 2


def test_the_app_imports_no_handler_and_no_torch():
    script = "import sys, polystage.cluster.http.app; print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    handlers = [each for each in imported if each.startswith("polystage") and each.endswith(".handler")]
    assert handlers == ["polystage.cluster.tasks.handler"] and "torch" not in imported
