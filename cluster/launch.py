"""The steps that every command takes before a model runs: find the fleet, plan, fetch, and bring Ray up."""

import contextlib
from collections.abc import Iterator

from polystage.actors import runtime
from polystage.actors.survey import survey
from polystage.cluster.terminal import Terminal
from polystage.models.registry import open_model
from polystage.placement.fleet import this_node
from polystage.placement.options import Options
from polystage.placement.plan import Plan
from polystage.placement.planner import make_plan
from polystage.platforms.errors import PolystageError


@contextlib.contextmanager
def launched(name: str, options: Options, address: str | None, terminal: Terminal) -> Iterator[Plan]:
    """A plan that fits, and a Ray to run it on. An embedded Ray starts only once nothing else can be refused."""
    with contextlib.ExitStack() as stack:
        terminal.doing("planning")
        model = open_model(name, options.revision)
        address = runtime.cluster_address(address)
        if address:
            stack.enter_context(runtime.connected(address))
        fleet = survey() if address else [this_node()]
        plan = make_plan(name, model, fleet, options)
        if not plan.fits:
            raise PolystageError("\n".join(plan.problems))
        terminal.notes(plan.notes)

        here = {node.name for node in fleet if node.local}
        for stage in plan.stages:
            if any(rank.node in here for rank in stage.ranks):
                terminal.done()  # the download draws its own bars
                model.stages[stage.name].fetch()
        if not address:
            terminal.doing("starting Ray")
            stack.enter_context(runtime.embedded())
        yield plan
