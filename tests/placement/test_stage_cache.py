"""What the planner measures of a stage is remembered, and goes when the stage does."""

import gc
import weakref

import pytest

from polystage.models.registry import open_model
from polystage.models.stage import Stage
from polystage.placement import replan
from polystage.placement.fleet import read_fleet
from polystage.placement.memory_estimate import MemoryEstimate
from polystage.platforms.registry import catalogue
from tests.support.plans import plan_on


@pytest.mark.parametrize(("name", "options"), [("glm", {}), ("helios", {"max_video_size": "64x64"})])
def test_a_replan_keeps_none_of_the_stages_that_it_opened(tiny, monkeypatch, name, options):
    """Between them, these have a stage of every kind."""
    opened, plan = [], plan_on(tiny(name), "1xascend-910b", **options)

    def open_watched(*origin):
        model = open_model(*origin)
        opened.extend(map(weakref.ref, model.stages.values()))
        return model

    monkeypatch.setattr(replan, "open_model", open_watched)
    found = [replan.replan(plan, each, read_fleet("1xascend-910b"), replan.Occupancy()) for each in plan.stages[:3]]
    gc.collect()
    assert found and opened and [each().name for each in opened if each()] == []


def test_a_stage_is_measured_once_for_each_way_of_holding_it(tiny, monkeypatch):
    built, build = [], Stage.build
    monkeypatch.setattr(Stage, "build", lambda stage, ctx: built.append(stage) or build(stage, ctx))
    stage, card = open_model(str(tiny("llama"))).main, catalogue()["ascend-910b"]
    sizes = [MemoryEstimate(stage, card, each, "expanded").ends() for each in ("float16", "float32", "float16")]
    assert [each.weights for each in sizes] == [size * (2 * 263 + 1) * 64 for size in (2, 4, 2)] and len(built) == 2
