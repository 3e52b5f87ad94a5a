"""Turning a model, a fleet and the user's options into a plan, with a reason for each choice and each refusal."""

from polystage.models.model import Model
from polystage.models.stage import TokenStage
from polystage.placement.fixes import find_fixes
from polystage.placement.fleet import Fleet
from polystage.placement.layouts import Degrees, pools
from polystage.placement.options import Options
from polystage.placement.plan import Plan, StagePlan, size_text
from polystage.placement.precision import choose_dtype
from polystage.placement.search import Choice, choose, whole_experts
from polystage.platforms.registry import get_platform


def make_plan(
    name: str,
    model: Model,
    fleet: Fleet,
    options: Options,
    fleet_flag: tuple[str, str] | None = None,
    fixes: bool = True,
) -> Plan:
    """``fleet_flag`` is the flag and value that described the fleet, if it was described rather than found."""
    plan = Plan(options.served_model_name or name, model.source.name, model.source.revision, options)
    if options.device != "cpu":
        plan.notes += [f"Warning, on node {node.name}: {text}" for node in fleet for text in node.mismatches]
    for stage in model.stages.values():
        stage.check()
        if stage.table is None:
            plan.notes.append("There are no weights here, so their names and types are taken from the config.")
        problems = _impossible(stage, fleet, options)
        choice = None if problems else choose(stage, fleet, options)
        if choice:
            plan.stages.append(choice.sizing.plan(choice.length or choice.sizing.length))
            plan.notes += _reasons(stage, choice, plan.stages[-1], fleet)
            problems = [] if choice.length else [_shortfall(choice, plan.stages[-1])]
        plan.problems += problems
        if problems and fixes:
            plan.fixes += find_fixes(stage, fleet, options, fleet_flag, _solve)
    return plan


def _solve(stage: TokenStage, fleet: Fleet, options: Options) -> Choice | None:
    choice = None if _impossible(stage, fleet, options) else choose(stage, fleet, options)
    return choice if choice and choice.length else None


def _impossible(stage: TokenStage, fleet: Fleet, options: Options) -> list[str]:
    """What no amount of memory would cure."""
    problems, layers = [], len(stage.layer_kinds)
    degrees = Degrees(*options.degrees or ())
    if options.max_model_len and options.max_model_len > stage.context:
        problems.append(f"--max-model-len is {options.max_model_len}, but the model has {stage.context} positions.")
    if not stage.spec.splits(degrees.tensor, whole_experts(stage, options, degrees.tensor)):
        valid = [n for n in range(1, 129) if stage.spec.splits(n, whole_experts(stage, options, n))]
        what = "experts" if stage.spec.splits(degrees.tensor) else "attention heads"
        problems.append(
            f"--tensor-parallel-size {degrees.tensor} cannot divide this model's {what}. "
            f"The valid sizes are {', '.join(map(str, valid))}."
        )
    if degrees.pipeline > layers:
        problems.append(
            f"--pipeline-parallel-size is {degrees.pipeline}, but the valid sizes are 1 to {layers}, its layers."
        )
    found = list(pools(fleet, options.device))
    if not found:
        kinds = sorted({each.card.name for node in fleet for each in node.cards} | {"cpu"})
        problems.append(f"--device is {options.device}, but the fleet has only {', '.join(kinds)}.")
    elif not any(pool.arrange(degrees) for pool in found):
        free = {pool.card.name: len(pool.seats) for pool in found}
        available = " and ".join(f"{count} {card}" for card, count in free.items())
        busy = sum(node.busy for node in fleet)
        problems.append(
            f"Stage {stage.name} needs {degrees.ranks} card{'s of one kind' if degrees.ranks > 1 else ''}; "
            f"available: {available}{f', with {busy} more in use or faulty' if busy else ''}."
        )
    return problems


def _shortfall(choice: Choice, stage: StagePlan) -> str:
    sizing = choice.sizing
    rank, seat = max(
        zip(stage.ranks, sizing.layout.seats, strict=True), key=lambda each: each[0].peak - sizing.budget(each[1])
    )
    return (
        f"Stage {stage.name} needs {size_text(rank.peak)} on {rank.device_name} of {rank.node} ({rank.card.name}): "
        f"{size_text(rank.weights)} of weights, {size_text(rank.cache)} of cache for {stage.limits.max_model_len} "
        f"tokens and {size_text(rank.activations)} of activations. "
        f"It may use {size_text(max(0, sizing.budget(seat)))} of the {size_text(rank.capacity)} free there."
    )


def _reasons(stage: TokenStage, choice: Choice, planned: StagePlan, fleet: Fleet) -> list[str]:
    options, layout, limits = choice.sizing.options, choice.sizing.layout, planned.limits
    card = layout.card
    notes = [f"It computes in {planned.dtype}: {choose_dtype(stage, card, options.dtype)[1]}."]
    if planned.weights == "packed":
        native = get_platform(card.platform).kernels(card).matrix.decodes_natively
        why = (
            "the kernels read them as they are"
            if native
            else "there is no room to expand them, so each step decodes them"
        )
        notes.append(f"The weights stay in {planned.weight_format}: {why}.")
    elif planned.weights != "expanded":
        notes.append(
            f"The weights are converted to {planned.weights} as they load, as asked. That loses some precision."
        )
    elif stage.packing:
        why = (
            "as asked"
            if options.quantization == "none"
            else f"there is room, and {card.name} has no faster way with them"
        )
        notes.append(f"The {stage.packing} weights are expanded to {planned.weight_format} as they load: {why}.")
    if not choice.length:
        return notes

    cards = sum(each.card.name == card.name for node in fleet for each in node.cards)
    if options.degrees is None and (cards > 1 or layout.degrees.ranks > 1):
        size = layout.degrees.tensor * layout.degrees.pipeline
        notes.append(
            f"The degrees give the most replicas that fit, {layout.degrees.data}, each on {size} {card.name}, "
            "with tensor parallel preferred to pipeline parallel."
        )
    if planned.expert_parallel > 1 and options.enable_expert_parallel is None:
        notes.append("Experts are dealt out whole, since slices of them would be too thin to be fast.")
    if options.enable_expert_parallel and planned.expert_parallel == 1:
        notes.append("--enable-expert-parallel has no effect without both experts and tensor parallel.")
    if not stage.spec.splits_evenly(layout.degrees.tensor):
        notes.append(f"The key heads do not divide by {layout.degrees.tensor}, so some ranks do more than others.")
    if layout.crosses_nodes:
        notes.append(
            "A tensor-parallel group crosses nodes, since none has enough. Every layer will wait on the network."
        )
    if layout.splits_island:
        notes.append(
            f"A tensor-parallel group straddles two sets of {card.island} cards, which {card.name} may refuse."
        )
    if idle := cards - layout.degrees.ranks if not card.host else 0:
        notes.append(f"{idle} of the {cards} {card.name} cards {'is' if idle == 1 else 'are'} not used.")
    if limits.max_model_len < choice.sizing.length:
        notes.append(f"The context is {limits.max_model_len} tokens, not the model's {stage.context}: no more fits.")
    notes.append(
        f"The cache holds {planned.cache_tokens:,} tokens: {planned.cache_tokens / limits.max_model_len:.1f} requests "
        f"of the full {limits.max_model_len:,}, or up to {limits.max_num_seqs} shorter ones."
    )
    return notes
