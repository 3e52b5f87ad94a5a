"""Which cards ranks end up on, whatever other jobs hold and in whatever order replicas come and go."""

import asyncio
import itertools

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from polystage.actors.protocol.messages import Failed
from polystage.placement import replan
from tests.support.fake_ray import FakeRay, eventually
from tests.support.plans import plan_on

CARDS = 6
STAGES = {
    "shared": "{language: {cards: [0, 1], tensor_parallel_size: 2}, vision: {cards: [1]}}",
    "replicas": "{language: {cards: [0, 1, 2, 3], tensor_parallel_size: 2, data_parallel_size: 2},"
    " vision: {cards: [1, 3]}}",
    "apart": "{language: {cards: [1, 3], data_parallel_size: 2}, vision: {cards: [0, 3]}}",
}
CARD = st.integers(0, CARDS - 1).map(str)
EVENTS = st.one_of(
    st.tuples(st.sampled_from(["sleep", "wake", "break"]), st.integers(0, 3)),
    st.tuples(st.sampled_from(["sleep", "wake"]), st.integers(0, 3)),
    st.tuples(st.sampled_from(["take", "return"]), CARD),
    st.tuples(st.just("wait"), st.sampled_from([0.2, 3, 20])),
)


@pytest.fixture(scope="module")
def plans(tiny, tmp_path_factory):
    def plan(stages):
        path = tmp_path_factory.mktemp("plan") / "deployment.yaml"
        path.write_text(f"version: 1\nmodels:\n  - model: {tiny('idefics')}\n    stages: {stages}\n")
        return plan_on(path, None, simulate=f"{CARDS}xascend-910b", dtype="float32", max_num_seqs=2, warm_spares=False)

    return {name: plan(stages) for name, stages in STAGES.items()}


async def launch(cluster, plan):
    await cluster.launch(plan)
    await eventually(lambda: cluster.deployment.update.ended)
    return cluster.deployment.replicas


async def settled(replicas):
    await eventually(lambda: all(each.state == "ready" for each in replicas if each.wanted))
    return [[rank.device for rank in each.stage.ranks] for each in replicas]


@settings(max_examples=40)
@given(st.sampled_from(list(STAGES)), st.sets(CARD, max_size=2), st.lists(EVENTS, max_size=14))
@example("shared", {"0"}, [("wait", 20), ("sleep", 0), ("wake", 0)])
@example("replicas", {"0"}, [])
@example("replicas", set(), [("wait", 20), ("break", 2), ("wait", 20)])
def test_ranks_share_a_card_only_if_they_were_planned_to(plans, name, foreign, events):
    plan, cluster = plans[name], FakeRay(CARDS)
    cluster.foreign = set(foreign)
    replanned, real = {}, replan.replan  # for each replica, the room that its latest plan knew to be taken

    def recording(plan, stage, fleet, standing):
        found = real(plan, stage, fleet, standing)
        replanned[asyncio.current_task()] = found, standing
        return found

    def planned_together(one, other, card):
        """By the launch's plan or a later one, which the placer's own records play no part in."""
        if one.stage.name == other.stage.name:
            return False
        for newer, older in ((one, other), (other, one)):
            if newer in moved:
                found, standing = moved[newer]
                known = any(each.name == older.stage.name and card in each.cards for each in standing.placed)
                if known or any(older.stage.name in rank.shares_with for rank in found.ranks):
                    return True
        first, second = (at_launch[each][[r.place for r in each.stage.ranks].index(card)] for each in (one, other))
        return bool(first.shares_with and second.shares_with)

    def check(replicas):
        moved.update({each: replanned[each._task] for each in replicas if each._task in replanned})
        placed = [each for each in replicas if each.allocation]
        for replica in placed:
            bundles = replica.allocation.bundles if replica.stage.cards else []
            assert len({bundle.card for bundle in bundles}) == len(bundles) == len(replica.stage.cards)
            assert all(bundle.placement in cluster.groups and bundle.card not in cluster.foreign for bundle in bundles)
            assert "could not be kept running" not in (replica.detail or "")
        for one, other in itertools.combinations(placed, 2):
            assert all(planned_together(one, other, card) for card in one.stage.cards & other.stage.cards)

    async def script():
        replicas = await launch(cluster, plan)
        at_launch.update({each: each.stage.ranks for each in replicas})
        for event, which in [*events, ("wait", 40)]:
            replica = replicas[which % len(replicas)] if isinstance(which, int) else None
            if event in ("sleep", "wake"):
                replica.want(True) if event == "wake" else replica.sleep()
            elif event == "break" and replica.state == "ready":
                replica.group.fail(len(replica.stage.ranks) - 1, Failed("ECC", severity="hardware"))
            elif event == "take":
                cluster.foreign |= {which} & set(cluster.free)
            elif event == "return":
                cluster.foreign -= {which}
            for _ in range(round(which / 0.2) if event == "wait" else 1):
                await asyncio.sleep(0.2)
                check(replicas)
        for replica in replicas:
            replica.sleep()
        await asyncio.sleep(1)
        assert cluster.groups == []

    moved, at_launch = {}, {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(replan, "replan", recording)
        cluster.run(script())


def test_a_small_stage_follows_its_neighbour_to_the_card_that_stands_in(plans):
    cluster = FakeRay(CARDS)
    cluster.foreign = {"0"}

    async def script():
        replicas = await launch(cluster, plans["replicas"])
        cards = await settled(replicas)
        assert cards == [["1", "2"], ["3", "4"], ["2"], ["4"]]
        for replica in replicas:
            replica.sleep()
            replica.want(True)
            assert await settled(replicas) == cards

    cluster.run(script())


def test_a_bundle_is_kept_for_a_replica_that_is_still_waiting_for_its_other_cards(plans):
    cluster = FakeRay(CARDS)

    async def script():
        language, vision = await launch(cluster, plans["shared"])
        vision.sleep()
        language.sleep()
        vision.want(True)
        await settled([vision])
        language.want(True)
        await asyncio.sleep(0.1)
        vision.sleep()
        assert await settled([language]) == [["0", "1"]] and cluster.free == list("2345")

    cluster.run(script())
