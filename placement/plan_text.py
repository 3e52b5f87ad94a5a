"""A plan as a person reads it."""

import itertools
import shlex
from collections.abc import Iterable

from rich import box
from rich.console import Console
from rich.table import Table

from polystage.placement.plan import Plan, RankPlan, StagePlan, size_text

_SIZES = {
    "Capacity": "capacity",
    "Weights": "weights",
    "Load peak": "load_peak",
    "Cache": "cache",
    "Activations": "activations",
    "Headroom": "headroom",
}


def wide_console() -> Console:
    """It never squeezes a table, and reads no markup in a name."""
    return Console(markup=False, highlight=False, emoji=False, width=1000)


def plain_table(words: Iterable[str], figures: Iterable[str]) -> Table:
    table = Table(*words, box=box.SIMPLE_HEAD, padding=(0, 0, 0, 1), show_edge=False)
    for title in figures:
        table.add_column(title, justify="right")
    for column in table.columns:
        column.no_wrap = True
    return table


def show_plan(plan: Plan, console: Console) -> None:
    console.print(f"{plan.model} {'can' if plan.fits else 'cannot'} be served.", style="bold")
    for stage in plan.stages:
        console.print(f"\n{headline(stage)}", soft_wrap=True)
        console.print(_table(stage), crop=False)
        others = " and ".join(dict.fromkeys(name for rank in stage.ranks for name in rank.shares_with))
        beside = f"a reserve of {size_text(stage.ranks[0].card.reserve)} a rank{others and f', and stage {others}'}"
        console.print(f"Headroom is what is left beside {beside}.")
    if plan.notes:
        console.print("", *(f"- {note}" for note in plan.notes), sep="\n", soft_wrap=True)
    if not plan.fits:
        console.print(f"\n{refusal(plan)}", soft_wrap=True)


def headline(stage: StagePlan) -> str:
    degrees = {axis: getattr(stage.parallel, axis) for axis in ("tensor", "expert", "pipeline", "sequence", "data")}
    parts = [f"{len(stage.ranks)} x {stage.ranks[0].card.name}", f"{stage.dtype} from {stage.weight_format} weights"]
    parts += [f"{name} parallel {degree}" for name, degree in degrees.items() if degree > 1]
    parts += [f"{stage.replicas} replicas"] * (stage.replicas > 1)
    parts += [f"context {stage.limits.max_model_len:,}"] * (stage.kind == "token")
    return f"Stage {stage.name}: {', '.join(parts)}."


def refusal(plan: Plan) -> str:
    fixes = [f"  {shlex.join(fix.args)}  ({fix.why})" for fix in plan.fixes]
    ending = (
        ["Add any one of these to the command:", *fixes] if fixes else ["No flag makes it fit. It needs more hardware."]
    )
    return "\n".join([*plan.problems, *(ending if fixes or plan.stages else [])])


def refusals(plans: list[Plan], named: bool) -> str:
    return "\n\n".join(f"{plan.model}: " * named + refusal(plan) for plan in plans if not plan.fits)


def _table(stage: StagePlan) -> Table:
    table = plain_table(("Node", "Cards", "Layers"), _SIZES)

    def cells(rank: RankPlan) -> list[str]:
        sizes = (size_text(getattr(rank, field)) for field in _SIZES.values())
        return [rank.node, f"{rank.layers[0]}-{rank.layers[1] - 1}" if rank.layers else "all", *sizes]

    # Neighbouring ranks that read the same share a row.
    for (node, *rest), alike in itertools.groupby(stage.ranks, cells):
        ranks = list(alike)
        cards = f"cpu x {len(ranks)}" if ranks[0].card.host else ",".join(rank.device for rank in ranks)
        table.add_row(node, cards, *rest)
    return table
