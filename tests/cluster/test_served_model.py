"""A served model over ranks that fail on request, on a clock that skips every wait."""

import asyncio
import time
from types import SimpleNamespace

import pytest

from polystage.actors.protocol.messages import Failed
from polystage.cluster.core.errors import RequestError, Unavailable
from polystage.cluster.tasks.generate.input_processor import InputProcessor
from polystage.cluster.tasks.generate.inputs import GenerateInput
from polystage.cluster.tasks.video.handler import VideoHandler
from polystage.models.registry import open_model
from tests.support.fake_ray import FakeRay, eventually
from tests.support.plans import plan_on


@pytest.fixture
def drill(tiny):
    """Runs ``script(cluster, pipeline)`` with this stand-in for the model's handler."""

    def run(script, **handler):
        plan = plan_on(tiny("llama"), None, simulate="1xascend-910b", dtype="float32", warm_spares=False)
        cluster = FakeRay(1)
        cluster.open_handler = lambda _: SimpleNamespace(has_jobs=False, run_jobs=lambda: asyncio.sleep(0), **handler)

        async def launched():
            await cluster.launch(plan)
            await script(cluster, (await cluster.ingress()).all[0].pipeline)

        cluster.run(launched())

    return run


def test_a_first_request_that_the_ranks_fail_is_tried_again(drill):
    failures = [Unavailable("The model did not come back.")] * 2

    async def warm_up(question):
        if failures:
            raise failures.pop()
        return "Paris"

    async def script(cluster, pipeline):
        assert await eventually(lambda: pipeline.status().startup_error) == "The model did not come back."
        await eventually(lambda: pipeline.status().state == "ready")
        assert (pipeline.status().startup_error, pipeline.info.first_request.answer) == (None, "Paris")

    drill(script, warm_up=warm_up)


def test_a_video_that_is_waited_for_outlasts_a_crash_loop_up_to_the_recovery_timeout(drill):
    job = SimpleNamespace(id="a", ended=False, status="in_progress")

    async def script(cluster, pipeline):
        await eventually(lambda: pipeline.status().state == "ready")
        cluster.loading, cluster.ranks[0].alive = lambda rank: Failed("no good"), False
        waiting = asyncio.ensure_future(VideoHandler.wait(SimpleNamespace(jobs=jobs, pipeline=pipeline), job))
        await eventually(lambda: pipeline.status().state == "failed")
        began = time.monotonic()
        with pytest.raises(RequestError, match="no good"):
            await waiting
        assert time.monotonic() - began == pytest.approx(600, abs=1)

    jobs = SimpleNamespace(get=lambda _: asyncio.sleep(0, job))
    drill(script, warm_up=lambda _: asyncio.sleep(0, "Paris"))


def test_a_servers_seed_makes_requests_without_one_repeatable(tiny):
    def seeds(seed):
        """Those that each of two ingresses gives."""
        plan, cluster = plan_on(tiny("llama"), None, simulate="1xascend-910b", seed=seed), FakeRay(1)

        async def drawn():
            await cluster.launch(plan)
            processors = [
                InputProcessor((await cluster.ingress()).all[0].pipeline, open_model(*plan.origin)) for _ in "ab"
            ]
            made = [each._generation(GenerateInput(prompts=["a"]), {})[0] for each in processors for _ in range(3)]
            return [each.choices[0].request.sampling.seed for each in made]

        return cluster.run(drawn())

    first, again, *unseeded = map(seeds, (0, 0, None, None))
    assert first == again and len({*first, *unseeded[0], *unseeded[1]}) == 18
