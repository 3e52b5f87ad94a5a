"""A server's batches and videos in the test's process. The store, the queues and the video model are real."""

import asyncio
import contextlib
import dataclasses
import json
import random
import time
from types import SimpleNamespace
from unittest import mock

from polystage.actors.protocol.state import DeploymentState, Update
from polystage.cluster.batch.service import BatchService
from polystage.cluster.client.deployment_client import DeploymentClient
from polystage.cluster.core.errors import NotFound
from polystage.cluster.core.request_context import current_request
from polystage.cluster.storage.provenance import fingerprint_of
from polystage.models.registry import open_model
from polystage.placement.options import Options
from polystage.placement.plan import Plan


class FakeServedModel:
    """A served model with no ranks. It answers a line of text with its folder.

    Prompts of one letter, and chunks by their numbers, wait for as long as they are among the letters of ``gate``.
    ``held`` counts those that have had to.
    """

    at_once, padding, held = 1, 0, 0

    def __init__(self, folder, name, state, gate="", **options):
        options = Options(served_model_name=name, state_dir=str(state), **options)
        self.name, self.gate, self.asked, self._folder = name, gate, [], folder
        self._model, ready = open_model(str(folder)), SimpleNamespace(stages_state="ready", detail=None)
        stages = self._model.stages.values()
        self.task = self._model.task
        plan = Plan(name, str(folder), None, options, stages=[SimpleNamespace(kind="chunk", role="", replicas=1)])
        self.pipeline = SimpleNamespace(
            plan=plan,
            deployment=SimpleNamespace(jobs_changed=lambda: None),  # until a server has it
            latest=lambda: SimpleNamespace(model=self.pipeline),
            seeds=random.Random(0),
            fingerprint=fingerprint_of(self._model, options),
            main=SimpleNamespace(backlog=lambda: 0),
            ready_replicas=1,
            check_alive=lambda: None,
            status=lambda: ready,
            stages={each.name: SimpleNamespace(value=self._stage_value(each)) for each in stages},
        )
        if self._model.video_pipeline:
            from polystage.cluster.tasks.video.handler import VideoHandler

            self.handler = VideoHandler(self.pipeline, self._model)

    async def reply(self, body):
        await self._pass(*body.prompts)
        return json.dumps({"by": str(self._folder), "padding": " " * self.padding}).encode()

    async def _pass(self, what):
        self.held += str(what) in self.gate
        await eventually(lambda: str(what) not in self.gate)
        self.asked.append(what)

    def _stage_value(self, stage):
        async def value(inputs, watch):
            from tests.support.tiny_video import denoised, run_job

            if stage.kind == "chunk":
                await self._pass(inputs.number)
            return (denoised if stage.kind == "chunk" else run_job)(stage, inputs)

        return value


class LocalServer:
    """One ingress. It is of the same deployment as the one that it is ``beside``."""

    def __init__(self, *models, beside=None):
        self.listeners, self.runs_jobs, self._peers = [], False, beside._peers if beside else []
        self._peers.append(self)
        self.statuses = [SimpleNamespace(model=SimpleNamespace(first_request=True, events=[]))]
        supervisor = SimpleNamespace(jobs_changed=SimpleNamespace(remote=self._jobs_changed))
        with mock.patch("ray.get_runtime_context"):  # which would start a Ray, with its default settings
            self.deployment = DeploymentClient(supervisor, DeploymentState(0, [], True, None, [], 1, None, 0), 0)
        self.update(*models)

    def update(self, *models, others=None):
        """Serve these. It is in the middle of an update if ``others`` is given: the versions that take no requests."""
        self.all, versions, state = list(models), [*models, *(others or ())], self.deployment.state
        self.fingerprints = [each.pipeline.fingerprint for each in versions]
        state.update = Update("revision", "done" if others is None else "rolling out")
        state.stored_names = [*(each.pipeline.plan.stored_name for each in versions), *state.stored_names]
        for each in versions:
            each.pipeline.deployment = self.deployment
        for listener in self.listeners:
            listener()

    def _jobs_changed(self):
        for client in (each.deployment for each in self._peers):
            client._take(dataclasses.replace(client.state, job_changes=client.state.job_changes + 1))

    def named(self, name):
        if found := [each for each in self.all if each.name == name]:
            return found[0]
        raise NotFound(f"The model {name} does not exist.", "model", "model_not_found")

    def models_for_task(self, wanted, name=None):
        return [self.named(name)] if name else [each for each in self.all if each.task == wanted]

    def admit(self, wanted, name):
        (model,) = self.models_for_task(wanted, name)
        current_request().model = model.name
        return model

    @contextlib.asynccontextmanager
    async def running(self):
        """Its batch service. Leaving the block stops it, with its jobs where they are."""
        self.runs_jobs, before = True, asyncio.all_tasks()
        service = BatchService(self)
        tasks = [asyncio.create_task(each.handler.run_jobs()) for each in self.models_for_task("video")]
        try:
            yield service
        finally:
            self.runs_jobs = False
            self.listeners.pop(0)()  # the service's
            for task in tasks:
                task.cancel()
            await asyncio.wait(asyncio.all_tasks() - before)


async def eventually(condition):
    deadline = time.monotonic() + 180
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        await asyncio.sleep(0.01)
    return value


async def submit(service, lines, endpoint="/v1/completions"):
    file = await asyncio.to_thread(service.add_file, "\n".join(lines).encode(), "in.jsonl", "batch")
    return (await service.create({"input_file_id": file.id, "endpoint": endpoint})).id


def batch(service, name):
    return service.describe(service.batches.store.get(name))


async def ended(store, name):
    await eventually(lambda: store.get(name).ended)
    return store.get(name)


def content(service, name):
    with service.open_file(service.files.get(name)) as file:
        return file.read()


def fine_tune(folder, tensor=""):
    """Change the values of the first tensor whose name has these words, and nothing else."""
    from safetensors.torch import load_file, save_file

    for path in sorted(folder.glob("*.safetensors")):
        tensors = {name: each.clone() for name, each in load_file(path).items()}
        if name := next((each for each in sorted(tensors) if tensor in each), None):
            tensors[name] += 0.25
            save_file(tensors, path, {"format": "pt"})
            return folder
    raise AssertionError(f"no tensor has {tensor} in its name")
