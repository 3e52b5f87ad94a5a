"""Planning a change to a running deployment. Models that it does not touch stay exactly where they are."""

import dataclasses
from collections import Counter
from collections.abc import Iterable

from polystage.models.checkpoint.fingerprint import fingerprint
from polystage.models.model import Model
from polystage.models.registry import open_model
from polystage.placement.deployment import ModelSpec
from polystage.placement.fleet import Fleet
from polystage.placement.multi_model import PlanRequest, plan_together
from polystage.placement.options import FLAGS, Options
from polystage.placement.plan import Cards, Plan, StagePlan
from polystage.placement.plan_text import refusals
from polystage.placement.replan import as_left
from polystage.placement.stage_placement import stage_options, with_memory_taken
from polystage.placement.version import FRONTEND_OPTIONS, ModelVersion
from polystage.platforms.errors import PolystageError


def files_fingerprint(model: Model) -> str:
    """It reads samples of the weights."""
    return fingerprint(model.source, (each for stage in model.stages.values() for each in stage.files), None)


def version_of(plan: Plan, model: Model) -> ModelVersion:
    files = files_fingerprint(model)
    keys = [name for name in FLAGS if name not in (*FRONTEND_OPTIONS, "served_model_name", "revision")]
    asked = stage_options(model, plan.options)
    stages = [(name, own.pin.places, [getattr(own, key) for key in keys]) for name, own in asked.items()]
    frontend = [getattr(plan.options, name) for name in FRONTEND_OPTIONS]
    long_rotary = model.needs_long_rotary(asked[model.main.name].max_model_len)
    ranks = [plan.model, plan.source, files, stages, *([model.drafter.fingerprint] if model.drafter else [])]
    return ModelVersion(plan, files, ranks, frontend, long_rotary=long_rotary)


def plan_update(
    specs: list[ModelSpec], running: list[ModelVersion], fleet: Fleet, notes: list[str], reserved: Cards, faulty: Cards
) -> list[ModelVersion]:
    """A version for each of ``specs``. Raises ``PolystageError`` if they do not all fit.

    ``fleet`` is as it was just measured, with the ``running`` versions on it and their cards ``reserved``.
    """
    requests = [PlanRequest(name, _open(name, own, running), own) for name, own in specs]
    versions = [version_of(_unplanned(*each), each.model) for each in requests]
    kept: list[ModelVersion] = []
    changed = {}
    for version, request in zip(versions, requests, strict=True):
        same = next((each for each in running if each.ranks == version.ranks), None)
        if same and _fit_together([*kept, same]):  # an update that is under way may have given its place away
            version.plan, version.replicas = dataclasses.replace(same.plan, options=request.options), same.replicas
            kept.append(same)
        else:
            changed[version.plan.model] = request
    if changed:
        capacities = {rank.place: rank.capacity for each in running for stage in each.replicas for rank in stage.ranks}
        empty = [as_left(node, capacities | dict.fromkeys(faulty, 0), reserved) for node in fleet]
        plans = dict(zip(changed, _plan(list(changed.values()), empty, kept, running), strict=True))
        for version in (each for each in versions if each.plan.model in plans):
            version.plan = plans[version.plan.model]
            version.plan.notes[:0] = notes
    return versions


def _plan(
    requests: list[PlanRequest], empty: Fleet, kept: list[ModelVersion], running: list[ModelVersion]
) -> list[Plan]:
    plans = plan_together(requests, _beside(empty, kept))
    if not all(plan.fits for plan in plans):
        if kept and all(plan.fits for plan in plan_together(requests, empty)):
            names = " and ".join(each.plan.model for each in kept)
            problems = [problem for plan in plans for problem in plan.problems]
            remedy = "Lower its max_model_len, gpu_memory_utilization or replicas in the same change."
            raise PolystageError("\n".join([f"There is no room beside {names}. {remedy}", *problems]))
        raise PolystageError(refusals(plans, named=True))
    # Where the same would fit beside the versions that it replaces, nothing has to stop before it has started.
    if _cards(stage for plan in plans for stage in plan.stages) & _cards(
        stage for each in running if each not in kept for stage in each.replicas
    ):
        beside = plan_together(requests, _beside(empty, running))
        if all(plan.fits for plan in beside) and _shapes(beside) == _shapes(plans):
            return beside
    return plans


def _open(name: str, options: Options, running: list[ModelVersion]) -> Model:
    """A hub model or drafter stays at the running commit, whatever is pushed later, until its revision is changed."""
    plans = (
        each.plan for each in running if (each.plan.source, each.plan.options.revision) == (name, options.revision)
    )
    revision = next((each.revision for each in plans), options.revision)
    asked = options.drafter
    drafter = next((each.plan.drafter for each in running if each.plan.options.drafter == asked), asked)
    return open_model(name, revision, options.trust_remote_code, options.config_overrides, drafter)


def _fit_together(versions: list[ModelVersion]) -> bool:
    ranks = [rank for each in versions for stage in each.replicas for rank in stage.ranks if not rank.card.host]
    return all(sum(each.claim for each in ranks if each.place == rank.place) <= rank.capacity for rank in ranks)


def _unplanned(name: str, model: Model, options: Options) -> Plan:
    return Plan(options.served_model_name or name, model.source.name, model.source.revision, options)


def _beside(fleet: Fleet, versions: list[ModelVersion]) -> Fleet:
    taken: Counter[tuple[str, str]] = Counter()
    for version in {repr(each.ranks): each for each in versions}.values():  # two versions may have the same ranks
        for rank in (rank for stage in version.replicas for rank in stage.ranks):
            taken[rank.place] += rank.claim
    return with_memory_taken(fleet, taken, barring=True)


def _cards(stages: Iterable[StagePlan]) -> Cards:
    return frozenset(card for stage in stages for card in stage.cards)


def _shapes(plans: list[Plan]) -> list[object]:
    """All but where the ranks are."""
    stages = (stage for plan in plans for stage in plan.stages)
    return [(dataclasses.replace(each, ranks=[], turns=None), [r.card for r in each.ranks]) for each in stages]
