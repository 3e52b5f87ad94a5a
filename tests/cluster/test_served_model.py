"""A service over ranks that fail on request, on a clock that skips every wait."""

import asyncio
import time
from types import SimpleNamespace

import pytest

from polystage.actors.protocol.messages import Failed
from polystage.actors.supervisor.placer import Placer
from polystage.cluster.client.metrics import Metrics
from polystage.cluster.client.pipeline import Pipeline
from polystage.cluster.core.errors import RequestError, Unavailable
from polystage.cluster.frontend import served_model as service_module
from polystage.cluster.frontend.frontend import Frontend
from polystage.cluster.protocols.registry import route_of
from polystage.cluster.tasks.generate.input_processor import InputProcessor
from polystage.cluster.tasks.generate.inputs import GenerateInput
from polystage.cluster.tasks.video.handler import VideoHandler
from polystage.models.registry import open_model
from tests.support.fake_ray import FakeRay, eventually
from tests.support.plans import plan_on


@pytest.fixture
def drill(tiny, monkeypatch):
    """Runs ``script(cluster, service)`` with this stand-in for the model's handler."""

    def run(script, **handler):
        plan = plan_on(tiny("llama"), None, simulate="1xascend-910b", dtype="float32", warm_spares=False)
        cluster = FakeRay(1)
        monkeypatch.setattr(service_module, "open_handler", lambda _: None)

        async def launched():
            (service,) = Frontend([plan], route_of).all
            service.opening = asyncio.Future()
            service.opening.set_result(
                SimpleNamespace(has_chat_template=True, run_jobs=lambda: asyncio.sleep(0), **handler)
            )
            await script(cluster, service)

        cluster.run(launched())

    return run


def test_a_first_request_that_the_ranks_fail_is_tried_again(drill):
    failures = [Unavailable("The model did not come back.")] * 2

    async def prove(question):
        if failures:
            raise failures.pop()
        return "Paris"

    async def script(cluster, service):
        assert await eventually(lambda: service.status.obstacle) == "The model did not come back."
        await eventually(lambda: service.status.state == "ready")
        assert (service.status.obstacle, service.describe()["first_request"]["answer"]) == (None, "Paris")

    drill(script, prove=prove)


def test_a_video_that_is_waited_for_outlasts_a_crash_loop_up_to_the_recovery_timeout(drill):
    job = SimpleNamespace(id="a", ended=False)

    async def script(cluster, service):
        await eventually(lambda: service.status.state == "ready")
        cluster.loading, cluster.ranks[0].alive = lambda rank: Failed("no good"), False
        waiting = asyncio.ensure_future(VideoHandler.wait(SimpleNamespace(jobs=jobs, pipeline=service.pipeline), job))
        await eventually(lambda: service.status.state == "failed")
        began = time.monotonic()
        with pytest.raises(RequestError, match="no good"):
            await waiting
        assert time.monotonic() - began == pytest.approx(600, abs=1)

    jobs = SimpleNamespace(get=lambda _: asyncio.sleep(0, job))
    drill(script, prove=lambda _: asyncio.sleep(0, "Paris"))


def test_a_servers_seed_makes_requests_without_one_repeatable(tiny):
    async def seeds(plan):
        processor = InputProcessor(Pipeline(plan, Placer([plan]), Metrics()), open_model(*plan.origin))
        generation = [processor._generation(GenerateInput(prompts=["a"]), {})[0] for _ in range(3)]
        return [each.choices[0].request.sampling.seed for each in generation]

    plans = [plan_on(tiny("llama"), None, simulate="1xascend-910b", seed=seed) for seed in (0, 0, None, None)]
    first, again, *unseeded = (FakeRay(1).run(seeds(plan)) for plan in plans)
    assert first == again and len({*first, *unseeded[0], *unseeded[1]}) == 9
