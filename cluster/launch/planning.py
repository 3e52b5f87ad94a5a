"""The steps that every command takes to start its models: find the fleet, plan, fetch, start Ray and a supervisor."""

import contextlib
import itertools
import os
import sys
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from polystage.cluster.core.request_context import logging_to
from polystage.cluster.launch.terminal import Terminal
from polystage.models.model import Model
from polystage.models.registry import open_model
from polystage.placement.deployment import ModelSpec, resolve
from polystage.placement.fewest_cards import Sizing, fewest_cards
from polystage.placement.fleet import Fleet, on_this_machine, read_fleet, this_node
from polystage.placement.multi_model import PlanRequest, plan_together
from polystage.placement.options import Options
from polystage.placement.plan import Plan
from polystage.placement.plan_text import headline, refusals
from polystage.placement.speed_report import SpeedReport, speed_report
from polystage.placement.update import version_of
from polystage.platforms.errors import PolystageError

if TYPE_CHECKING:
    from polystage.actors.ray_env.runtime import EmbeddedRay


class Planned(NamedTuple):
    plans: list[Plan]
    models: list[Model]
    fleet: Fleet
    speeds: Sequence[SpeedReport | None] = ()  # of each plan, if they were asked for

    @property
    def fits(self) -> bool:
        return all(plan.fits for plan in self.plans)

    @property
    def refusal(self) -> str:
        return refusals(self.plans, named=len(self.plans) > 1)

    def as_json(self) -> dict[str, object]:
        speeds = itertools.zip_longest(self.plans, self.speeds)
        plans = [plan.as_json() | {"prediction": speed and speed.as_json()} for plan, speed in speeds]
        return {"fits": self.fits, "models": plans} if len(self.models) > 1 else plans[0]


class Launched(NamedTuple):
    plans: list[Plan]
    models: list[Model]
    embedded: "EmbeddedRay | None"


def cluster_address(address: str | None, options: Options) -> str | None:
    """The Ray cluster to use, or None for an embedded one."""
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        if options.simulate:
            raise PolystageError("A simulation needs a Ray of its own, but this process has one. Shut that down first.")
        return "auto"
    address = None if options.simulate else address or os.environ.get("RAY_ADDRESS")
    return address if address and address != "local" else None


@contextlib.contextmanager
def planned(wanted: list[ModelSpec], address: str | None, described: str | None = None) -> Iterator[Planned]:
    """Plans for the ``described`` fleet, the simulated one, the cluster at ``address`` or this machine.

    Only a cluster involves Ray, which stays connected for as long as the block lasts.
    """
    options = wanted[0].options
    if sum(map(bool, (described, options.simulate, address))) > 1:
        raise PolystageError("--fleet, --simulate and --address each say where to run. Give only one of them.")
    with contextlib.ExitStack() as stack:
        notes, flag = [], None
        if described:
            fleet, flag = read_fleet(described), ("--fleet", described)
        elif options.simulate:
            fleet, flag = on_this_machine(read_fleet(options.simulate)), ("--simulate", options.simulate)
            notes = [f"The devices are simulated: this runs on the CPU, under the rules of {options.simulate}."]
        elif address := cluster_address(address, options):
            from polystage.actors.ray_env import node_inventory, nodes, runtime

            stack.enter_context(runtime.connected(address))
            fleet, notes = node_inventory.survey(nodes.alive())
        else:
            fleet = [this_node()]
        members = list(map(_opened, wanted))
        plans = plan_together(members, fleet, flag)
        for plan in plans:
            plan.notes[:0] = notes
        yield Planned(plans, [each.model for each in members], fleet)


def plan_or_problem(
    name: str, options: Options, address: str | None, described: str | None, predicted: bool = False
) -> Planned:
    """A plan in every case: what is wrong with the models' files or the fleet is among its problems."""
    try:
        with planned(resolve(name, options), address, described) as made:
            both = zip(made.plans, made.models, strict=True) if predicted and made.fits else ()
            return made._replace(speeds=[speed_report(plan, model, made.fleet) for plan, model in both])
    except PolystageError as error:
        plan = Plan(options.served_model_name or name, name, options.revision, options, problems=[str(error)])
        return Planned([plan], [], [])


def sized_fleets(name: str, options: Options, kinds: str, elsewhere: bool) -> list[Sizing]:
    """The fewest cards of these ``kinds``. It is an error to have named a fleet ``elsewhere``."""
    if elsewhere or options.simulate:
        raise PolystageError("--cards finds a fleet. Leave out --fleet, --address and --simulate.")
    wanted = resolve(name, options)
    if len(wanted) > 1:
        raise PolystageError(f"--cards is for one model, and {name} has {len(wanted)}. Give each by itself.")
    (request,) = map(_opened, wanted)
    return fewest_cards(*request, kinds)


def _opened(spec: ModelSpec) -> PlanRequest:
    name, own = spec
    return PlanRequest(
        name, open_model(name, own.revision, own.trust_remote_code, own.config_overrides, own.drafter), own
    )


@contextlib.contextmanager
def launched(
    wanted: list[ModelSpec],
    address: str | None,
    terminal: Terminal,
    accepted: Callable[[list[Model]], None] = lambda models: None,
) -> Iterator[Launched]:
    """Plans that fit, and a Ray to run them on.

    ``accepted`` runs as soon as they fit, before anything is downloaded or an embedded Ray starts.
    """
    from polystage.actors.ray_env import runtime

    with contextlib.ExitStack() as stack:
        terminal.doing("planning")
        shared = cluster_address(address, wanted[0].options)
        plans, models, fleet, _ = made = stack.enter_context(planned(wanted, address))
        if not made.fits:
            raise PolystageError(made.refusal)
        if plans[0].simulated:
            from polystage.platforms.simulator import check

            for cards in filter(None, (node.cards for node in fleet)):
                check(cards)
        if path := plans[0].options.log_file:
            with logging_to(path):  # found wanting now, rather than once the models have loaded
                pass
        accepted(models)
        here = {node.name for node in fleet if node.local}
        for plan, model in zip(plans, models, strict=True):
            for stage in (each for each in plan.stages if any(rank.node in here for rank in each.ranks)):
                terminal.done()  # the download draws its own bars
                stage.stage_of(model).fetch()
            terminal.notes([f"{plan.model}:"] * (len(plans) > 1) + [*map(headline, plan.stages), *plan.notes])
        if not shared:
            terminal.doing("starting Ray")
        yield Launched(plans, models, None if shared else stack.enter_context(runtime.embedded(fleet)))


@contextlib.contextmanager
def supervised(launch: Launched, application: str | None = None, started_serve: bool = False) -> Iterator[Any]:
    """A supervisor that is bringing the models up. They last as long as the block, or this process if it is killed."""
    import ray
    from ray import cloudpickle

    from polystage.actors.supervisor.actor import Lifetime
    from polystage.actors.supervisor.handle import RUN_PREFIX, start_supervisor, stop_supervisor

    name, owned = application or RUN_PREFIX + uuid.uuid4().hex, cloudpickle.dumps(ray.put(b""))
    supervisor = start_supervisor(name, Lifetime(application, owned, started_serve))
    with contextlib.ExitStack() as stack:
        if not launch.embedded:
            stack.callback(stop_supervisor, name, supervisor)
        launching = supervisor.launch.remote(uuid.uuid4().hex, list(map(version_of, launch.plans, launch.models)))
        if not application:  # otherwise Serve starts meanwhile, which takes longer
            ray.get(launching)
        yield supervisor
