"""Plans with their predicted speed, and the fleets that carry a load, as a person reads them."""

import itertools
import math
import shlex
import textwrap
from collections.abc import Sequence
from typing import Any

from rich.console import Console

from polystage.placement.deployment import as_yaml
from polystage.placement.fewest_cards import Sizing
from polystage.placement.load import Load
from polystage.placement.plan import Plan
from polystage.placement.plan_text import plain_table, show_plan, wide_console
from polystage.placement.prediction import Prediction
from polystage.placement.speed_report import SpeedReport

_FIGURES = ("First token", "Each token", "Tokens/s")
_BASIS = "These are predictions, not measurements."


def show_plans(plans: list[Plan], speeds: Sequence[SpeedReport | None]) -> None:
    console = wide_console()
    for plan, speed in itertools.zip_longest(plans, speeds):
        if plan is not plans[0]:
            console.print()
        show_plan(plan, console)
        if speed:
            _show_speed(speed, console)
            if plan.options.load != Load() and len(plan.main.cards) > 1 and not plan.options.sizes_given:
                console.print("The layout is chosen for this load. To serve it, write it to a file with -o.")


def _show_speed(report: SpeedReport, console: Console) -> None:
    loaded = report.loaded
    console.print(f"\nPredicted speed for {_requests(loaded.load)}:", soft_wrap=True)
    table = plain_table(("",), _FIGURES)
    if loaded.load.concurrency > 1:
        table.add_row("1 request", *_cells(report.alone))
    table.add_row(_at_once(loaded.load), *_cells(loaded))
    for each in report.suggestions:
        table.add_row(f"  with {each.change}", *_cells(each.prediction))
    console.print(table, crop=False)
    lines = [f"{_BASIS} --concurrency, --prompt-tokens and --output-tokens state another load."]
    lines += _caveats([loaded, *(each.prediction for each in report.suggestions)])
    if loaded.queued:
        lines.append("So many requests exceed the KV cache or --max-num-seqs, so the first token waits in a queue.")
    else:
        queued = (each for each in report.suggestions if each.prediction.queued)
        lines += (f"With {each.change}, the first token waits in a queue." for each in queued)
    if not loaded.within_limits:
        lines.append("That misses the limits on latency. --cards finds how many cards would meet them.")
    if report.suggestions:
        lines.append("A change takes memory that its figures do not count, so plan again with it.")
    for each in report.suggestions:
        lines.append(f"For {each.change}, " + (f"add {shlex.join(each.args)}" if each.args else _in_file(each.stages)))
    console.print(*lines, sep="\n", soft_wrap=True)


def show_sizings(model: str, sizings: list[Sizing]) -> None:
    console = wide_console()
    predictions = [each.prediction for each in sizings if each.prediction]
    if predictions:
        load = predictions[0].load
        heading = f"The fewest cards that serve {model} to {_at_once(load)}, for {_requests(load)}:"
        console.print(heading, style="bold", soft_wrap=True)
        table = plain_table(("Fleet",), _FIGURES)
        table.add_column("Flags", no_wrap=True)
        for each in (each for each in sizings if each.prediction):
            assert each.prediction
            table.add_row(
                f"{each.count}x{each.card}",
                *_cells(each.prediction),
                shlex.join(each.args) + ", and a file" * bool(each.stages),
            )
        console.print(table, crop=False)
        lines = [f"{_BASIS} Add the flags to serve, or to plan with that --fleet.", *_caveats(predictions)]
        if load.max_ttft_ms == load.max_tpot_ms == math.inf:
            lines.append("Memory alone decided these, however slow they are. --max-tpot-ms sets a limit.")
        console.print(*lines, sep="\n", soft_wrap=True)
    for each in sizings:
        if each.problem or each.stages:
            console.print(f"{each.card}: {each.problem or _in_file(each.stages)}", soft_wrap=True)


def _in_file(stages: dict[str, dict[str, Any]]) -> str:
    return f"give the model these in a deployment file:\n{textwrap.indent(as_yaml({'stages': stages}), '  ').rstrip()}"


def _caveats(predictions: list[Prediction]) -> list[str]:
    acceptance = predictions[0].load.draft_acceptance
    return [f"They take {acceptance:.0%} of draft tokens to be accepted (--draft-acceptance)."] * any(
        each.drafts for each in predictions
    )


def _at_once(load: Load) -> str:
    return f"{load.concurrency:,} requests at once" if load.concurrency > 1 else "1 request"


def _requests(load: Load) -> str:
    limits = ((load.max_ttft_ms, "to the first token"), (load.max_tpot_ms, "for each token"))
    within = " and ".join(f"{most:,g} ms {what}" for most, what in limits if most < math.inf)
    return f"{load.prompt_tokens:,} tokens in and {load.output_tokens:,} out{within and f', within {within}'}"


def _cells(prediction: Prediction) -> list[str]:
    speed = prediction.tokens_per_second
    return [_time(prediction.ttft), _time(prediction.tpot), f"{speed:,.{int(speed < 100)}f}"]


def _time(seconds: float) -> str:
    return f"{seconds:,.1f} s" if seconds >= 1 else f"{1e3 * seconds:.{int(seconds < 0.01)}f} ms"
