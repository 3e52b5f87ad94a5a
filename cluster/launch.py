"""The steps that every command takes before a model runs: find the fleet, plan, fetch, and bring Ray up."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from polystage.cluster.plan_text import headline, refusal
from polystage.cluster.terminal import Terminal
from polystage.models.model import Model
from polystage.models.registry import open_model
from polystage.placement.deployment import deployment_text, resolve
from polystage.placement.fleet import Fleet, on_this_machine, read_fleet, this_node
from polystage.placement.options import Options
from polystage.placement.plan import Plan
from polystage.placement.planner import make_plan
from polystage.platforms.errors import PolystageError


class Planned(NamedTuple):
    plan: Plan
    model: Model
    fleet: Fleet


def cluster_address(address: str | None, options: Options) -> str | None:
    """The Ray cluster to use, or None for an embedded one."""
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        if options.simulate:
            raise PolystageError("A simulation needs a Ray of its own, but this process has one. Shut that down first.")
        return "auto"
    address = None if options.simulate else address or os.environ.get("RAY_ADDRESS")
    return address if address and address != "local" else None


@contextlib.contextmanager
def planned(name: str, options: Options, address: str | None, described: str | None = None) -> Iterator[Planned]:
    """A plan for the ``described`` fleet, the simulated one, the cluster at ``address`` or this machine.

    Only a cluster involves Ray, which stays connected for as long as the block lasts.
    """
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
            from polystage.actors import runtime, survey

            stack.enter_context(runtime.connected(address))
            fleet, notes = survey.survey()
        else:
            fleet = [this_node()]
        model = open_model(name, options.revision, options.trust_remote_code)
        plan = make_plan(name, model, fleet, options, flag)
        plan.notes[:0] = notes
        yield Planned(plan, model, fleet)


def plan_or_problem(
    name: str, options: Options, address: str | None, described: str | None, output: Path | None = None
) -> Plan:
    """A plan in every case: what is wrong with the model's files or the fleet is among its problems.

    One that fits is also written to ``output``, as a deployment file.
    """
    try:
        name, options = resolve(name, options)
        with planned(name, options, address, described) as made:
            if output and made.plan.fits:
                output.write_text(deployment_text(made.plan, made.fleet), encoding="utf-8")
            return made.plan
    except PolystageError as error:
        return Plan(options.served_model_name or name, name, options.revision, options, problems=[str(error)])


@contextlib.contextmanager
def launched(
    name: str, options: Options, address: str | None, terminal: Terminal, accepted: Callable[[Model], None]
) -> Iterator[Plan]:
    """A plan that fits, and a Ray to run it on.

    ``accepted`` runs as soon as the plan fits, before anything is downloaded or an embedded Ray starts.
    """
    from polystage.actors import runtime

    with contextlib.ExitStack() as stack:
        terminal.doing("planning")
        shared = cluster_address(address, options)
        plan, model, fleet = stack.enter_context(planned(name, options, address))
        if not plan.fits:
            raise PolystageError(refusal(plan))
        if options.simulate:
            from polystage.platforms.simulator import check

            for cards in filter(None, (node.cards for node in fleet)):
                check(cards)
        accepted(model)
        here = {node.name for node in fleet if node.local}
        for stage in plan.stages:
            if any(rank.node in here for rank in stage.ranks):
                terminal.done()  # the download draws its own bars
                model.stages[stage.name].fetch()
        terminal.notes([*map(headline, plan.stages), *plan.notes])
        if not shared:
            terminal.doing("starting Ray")
            stack.enter_context(runtime.embedded(fleet))
        yield plan
