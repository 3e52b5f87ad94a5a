"""The supervisor's planning, each piece in a Ray task. It needs torch and seconds, and heartbeats must not wait."""

import asyncio
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import ray
from ray.exceptions import RayError

from polystage.placement.deployment import ModelSpec
from polystage.placement.plan import Cards, Plan, RankPlan, StagePlan
from polystage.placement.version import ModelVersion
from polystage.platforms.errors import PolystageError

if TYPE_CHECKING:
    from polystage.placement.fleet import Fleet

_T = TypeVar("_T")


class ClusterResources(NamedTuple):
    """What the planner cannot find out for itself."""

    nodes: list[str]  # the ids of those that answer
    reserved: Cards  # that Ray has given to this deployment
    barred: Cards
    variables: dict[str, str]  # for its environment


async def plan_update(
    specs: list[ModelSpec], running: list[ModelVersion], resources: ClusterResources
) -> list[ModelVersion]:
    return await in_task(None, resources.variables, _plan_update, specs, running, resources)


async def replan(
    plan: Plan,
    stage: StagePlan,
    placed: list[StagePlan],
    displaced: frozenset[str],
    shunned: Sequence[RankPlan],
    resources: ClusterResources,
) -> StagePlan:
    return await in_task(None, resources.variables, _replan, plan, stage, placed, displaced, shunned, resources)


async def fetch_weights(plan: Plan, stage: StagePlan, variables: dict[str, str]) -> None:
    selectors = {rank.node: rank.selector for rank in stage.ranks}.values()
    await asyncio.gather(*(in_task(each, variables, _fetch, plan, stage) for each in selectors))


async def in_task(
    selector: dict[str, str] | None, variables: dict[str, str], function: Callable[..., _T], *arguments: Any
) -> _T:
    """On a node with these labels, or else on this one, which is known to have the models' folders."""
    where = selector or {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    try:
        result = await _call.options(label_selector=where, runtime_env={"env_vars": variables}).remote(
            function, *arguments
        )
    except RayError as error:
        cause = str(error).strip().rpartition("\n")[2]
        raise PolystageError(f"A planning task failed ({cause}). Check ray status.") from error
    if isinstance(result, PolystageError):
        raise result
    return result


@ray.remote(num_cpus=0, max_calls=1, max_retries=1)
def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    """A refusal is returned, since Ray would bury its message in a traceback."""
    from polystage.actors.ray_env.gc_freeze import long_lived

    try:
        with long_lived():
            return function(*arguments)
    except PolystageError as error:
        return PolystageError(str(error))


def _fleet(running: Plan | None, resources: ClusterResources) -> tuple["Fleet", list[str]]:
    """Found in the same way as for the plan that is ``running``, so that its nodes have the same names."""
    from polystage.actors.ray_env import nodes
    from polystage.actors.ray_env.node_inventory import survey
    from polystage.placement.fleet import on_this_machine, read_fleet, this_node

    alive = [node for node in nodes.alive() if node.id in resources.nodes]
    if running and not running.main.ranks[0].selector:  # an embedded Ray
        return [this_node()], []
    if not (simulated := running and running.options.simulate):
        return survey(alive)
    described = on_this_machine(read_fleet(simulated))
    return [node for node in described if any(each.matches(node.selector) for each in alive)], []


def _plan_update(
    specs: list[ModelSpec], running: list[ModelVersion], resources: ClusterResources
) -> list[ModelVersion]:
    from polystage.placement.update import plan_update

    fleet, notes = _fleet(running[0].plan if running else None, resources)
    return plan_update(specs, running, fleet, notes, resources.reserved, resources.barred)


def _replan(
    plan: Plan,
    stage: StagePlan,
    placed: list[StagePlan],
    displaced: frozenset[str],
    shunned: Sequence[RankPlan],
    resources: ClusterResources,
) -> StagePlan:
    from polystage.placement import replan

    hosts = [each.selector for each in shunned if each.card.host]
    fleet = [node for node in _fleet(plan, resources)[0] if all(node.selector != each and each for each in hosts)]
    if not fleet:
        raise PolystageError(f"No node is left for stage {stage.name}. Add one.")
    return replan.replan(
        plan, stage, fleet, replan.Occupancy(tuple(placed), displaced, resources.reserved, resources.barred)
    )


def _fetch(plan: Plan, stage: StagePlan) -> None:
    from polystage.models.registry import open_model

    stage.stage_of(open_model(*plan.origin)).fetch()
