"""The planner's entry point: from a model, a fleet and options to a plan, with a note for each choice."""

import uuid
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from polystage.models.checkpoint.online_quantization import RECODED
from polystage.models.config import Config
from polystage.models.model import Model
from polystage.models.stage import DiffusionStage, Stage, TokenStage
from polystage.placement.feasibility import check_pins
from polystage.placement.fixes import find_fixes
from polystage.placement.fleet import Fleet
from polystage.placement.kernel_report import kernel_notes, with_kernel_report
from polystage.placement.memory_estimate import cache_traits
from polystage.placement.options import Options
from polystage.placement.plan import PREFILL, Plan, StagePlan
from polystage.placement.precision import check_recoding, choose_dtype, has_kernels, recoding_note, recoding_offer
from polystage.placement.prefill_placement import prefill_notes
from polystage.placement.rank_layout import MainStageChoice
from polystage.placement.stage_placement import Placement, place_stages, stage_options


def make_plan(
    name: str,
    model: Model,
    fleet: Fleet,
    options: Options,
    fleet_flag: tuple[str, str] | None = None,
    cores: bool = True,
    fixes: bool = True,
) -> Plan:
    """``fleet_flag`` is the flag and value that described the fleet, if it was described rather than found.

    Without ``cores``, it is left to the caller to share those among the stages.
    """
    plan = Plan(options.served_model_name or name, model.source.name, model.source.revision, options)
    plan.task, plan.drafter = model.task, model.drafter.origin if model.drafter else None
    if options.device != "cpu":
        plan.notes += [f"Warning, on node {node.name}: {text}" for node in fleet for text in node.mismatches]
    check_pins(model, options)
    if model.vision:
        model.vision.with_settings(Config(options.picture_settings(), file="--mm-processor-kwargs"))
    for stage in model.stages.values():
        stage.check()
    if model.main.table is None:
        plan.notes.append("There are no weights here, so their names and types are taken from the config.")

    def solve(fleet: Fleet, flags: dict[str, Any]) -> MainStageChoice | None:
        tried = place_stages(model, fleet, stage_options(model, options.with_flags(**flags)))
        return None if tried.problems else tried.choice

    asked = stage_options(model, options)
    for name in asked.keys() & {model.main.name, PREFILL}:
        check_recoding(model.main, asked[name].quantization)
    made = place_stages(model, fleet, asked)
    plan.stages, plan.problems = list(made.stages.values()), made.problems
    if plan.fits:
        plan.stages = [with_kernel_report(each.stage_of(model), each) for each in plan.stages]
    for each in plan.stages:
        each.model, each.fixed_threads = plan.model, bool(asked[each.name].threads_per_rank)
        if least := asked[each.name].min_replicas:
            each.least_replicas = min(least, each.replicas)
            plan.notes.append(_scaling(each, least))
        if made.choice and each.name == model.main.name:
            plan.notes += _reasons(model.main, made.choice, made, fleet)
        elif each.role == "prefill":
            plan.notes += prefill_notes(each, plan.main) if plan.fits else []
        else:
            plan.notes.append(_reason_for_small(model.stages[each.name], each, asked[each.name], fleet))
        plan.notes += kernel_notes(each)
    plan.notes += share_cores(plan.stages) if cores else []
    if plan.problems and fixes:
        plan.fixes = find_fixes(model, fleet, asked[model.main.name], fleet_flag, solve)
    return plan


def share_cores(stages: list[StagePlan]) -> list[str]:
    """Each stage was given all of a CPU's cores, and threads that outnumber them spin against each other."""
    hosts: dict[str, dict[str, StagePlan]] = defaultdict(dict)
    for stage in stages:
        for rank in stage.ranks if stage.ranks[0].card.host and not stage.fixed_threads else ():
            hosts[rank.node][stage.called_by(stages[0])] = stage
    notes = []
    for node, here in hosts.items():
        whole = all(each.replicas == 1 and each.ranks[0].node == node for each in here.values())
        whole &= sum(bool(each.role) for each in here.values()) < 2  # or a prompt would hold up decoding again
        if len(here) > 1:
            notes.append(f"Stages {' and '.join(here)} {'take turns on' if whole else 'divide'} the cores of {node}.")
        lock = uuid.uuid4().hex  # a stage that is alone has one too, since an update may bring another
        for stage in here.values():
            stage.turns = lock if whole else stage.turns
            for rank in () if whole else (rank for rank in stage.ranks if rank.node == node):
                rank.threads = max(1, rank.threads // len(here))
    return notes


def _scaling(stage: StagePlan, least: int) -> str:
    if least >= stage.replicas:
        return f"Stage {stage.name} does not scale: it has {stage.replicas} at most. Raise --replicas."
    return f"Stage {stage.name} scales with its queue, from {least} to the {stage.replicas} replicas planned here."


def _reason_for_small(stage: Stage[Any], planned: StagePlan, options: Options, fleet: Fleet) -> str:
    rank = planned.ranks[0]
    if options.pin.places or options.device != "auto":
        why = "as asked"
    elif rank.card.host:
        why = "since no card has room for it" if any(node.cards for node in fleet) else "as there is no card"
    else:
        why = "since no card is idle" if rank.shares_with else "which would be idle"
    where = "the CPU" if rank.card.host else f"card {rank.device} ({rank.card.name})"
    beside = f", beside stage {' and '.join(rank.shares_with)}" * bool(rank.shares_with and not rank.card.host)
    dtype, reason = choose_dtype(stage, rank.card, options.dtype)
    note = f"Stage {stage.name} is on {where} of {rank.node}{beside}, {why}. It computes in {dtype}: {reason}."
    if side := planned.tile:
        note += f" To fit, it works on frames of more than {side}x{side} in tiles, which changes them slightly."
    return note


def _reasons(stage: TokenStage | DiffusionStage, choice: MainStageChoice, made: Placement, fleet: Fleet) -> list[str]:
    planned = made.stages[stage.name]
    options, layout = choice.options, choice.layout
    card = layout.card
    notes = [f"Stage {stage.name} computes in {planned.dtype}: {choose_dtype(stage, card, options.dtype)[1]}."]
    if planned.weights == "packed":
        native = isinstance(stage, TokenStage) and has_kernels(stage, card, planned.dtype)
        cause = "as asked" if options.quantization == "packed" else "there is no room to expand them"
        why = "the kernels read them as they are" if native else f"{cause}, so each step decodes them"
        notes.append(f"The weights stay in {planned.weight_format}: {why}.")
        if isinstance(stage, TokenStage) and not native:
            notes += recoding_offer(stage, card, planned.dtype)
    elif planned.weights in RECODED:
        notes.append(recoding_note(stage, card, planned.weights, asked=options.quantization != "auto"))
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
    if not choice.fits:
        return notes

    cards = sum(each.card.name == card.name and not each.barred for node in fleet for each in node.cards)
    chosen = not options.sizes_given and (cards > 1 or len(layout.slots) > 1)
    notes += (
        _token_notes(stage, choice, chosen)
        if isinstance(stage, TokenStage)
        else _diffusion_notes(stage, choice, chosen)
    )
    if layout.crosses_nodes:
        notes.append("A group of ranks crosses nodes, since none has enough. Every layer will wait on the network.")
    if layout.splits_island:
        notes.append(f"A group of ranks straddles two sets of {card.island} cards, which {card.name} may refuse.")
    used = {rank.place for each in made.stages.values() for rank in each.ranks if rank.card.name == card.name}
    if idle := cards - len(used) if not card.host else 0:
        notes.append(f"{idle} of the {cards} {card.name} cards {'is' if idle == 1 else 'are'} not used.")
    return notes


def _token_notes(stage: TokenStage, choice: MainStageChoice, chosen: bool) -> Iterator[str]:
    planned, options, parallel, limits = choice.plan, choice.options, choice.plan.parallel, choice.plan.limits
    if stage.caveat:
        yield stage.caveat
    if chosen:
        why = "are the simplest that are predicted to be fast,"
        why = "are predicted to be about the fastest" if options.load.concurrency else why
        why = "give the most replicas" if options.min_replicas else why
        why = "are the smallest" if choice.layout.card.host else why
        count = f"{planned.replicas} replicas, each" if planned.replicas > 1 else "one replica"
        yield f"The parallel sizes {why} of those that fit: {count} on {parallel.world_size} {choice.layout.card.name}."
        if parallel.data > 1:
            yield "They use data-parallel attention. --no-enable-expert-parallel would leave that out."
    if parallel.expert_parallel and parallel.data == 1 and options.enable_expert_parallel is None:
        yield "Expert parallelism is used, since tensor parallelism would cut each expert too thin to be fast."
    if options.enable_expert_parallel and not parallel.expert_parallel:
        yield "--enable-expert-parallel has no effect without experts, and a tensor- or data-parallel size."
    if parallel.eplb:
        yield (
            f"Experts are rebalanced every {parallel.eplb.step_interval:,} steps, with {parallel.redundant_experts} "
            "redundant slots in each layer. They are read from the checkpoint, so leave its files in place."
        )
    elif options.enable_eplb:
        yield "--enable-eplb has no effect without expert parallelism."
    if not stage.splits_evenly(parallel.tensor):
        yield f"The KV heads do not divide by {parallel.tensor}, so some ranks do more than others."
    if limits.max_model_len < (options.max_model_len or stage.default_context):
        yield f"The context is {limits.max_model_len} tokens, not the model's {stage.context}: no more fits."
        if limits.kv_cache_dtype == "auto" and cache_traits(stage).quantizable:
            yield "--kv-cache-dtype int8 would make room for a longer one, and lose a little precision."
    if stage.needs_long_rotary(limits.max_model_len):
        yield (
            "Every request uses the rotary frequencies for long contexts, which may cost short ones some quality. "
            f"--max-model-len {stage.short_context} keeps those that the model was trained with."
        )
    elif (trained := stage.short_context) and not options.max_model_len:
        yield f"--max-model-len allows up to {stage.context}, with other rotary frequencies beyond {trained}."
    cache = "Each attention group's cache" if parallel.data > 1 else "The cache"
    yield (
        f"{cache} holds {planned.cache_tokens:,} tokens: {planned.cache_tokens / limits.max_model_len:.1f} requests "
        f"of the full {limits.max_model_len:,}, or up to {limits.max_num_seqs} shorter ones."
    )
    for each in limits.windows:
        yield (
            f"Layers with a sliding window keep only the last {each.window:,} tokens of a request, "
            f"and hold {each.blocks * limits.block_size:,} in all."
        )
    if limits.snapshots:
        yield f"It also holds {limits.snapshots} snapshots of the recurrent state, for cached prefixes and drafts."
    if limits.kv_cache_dtype != "auto":
        yield f"Keys and values are cached in {limits.kv_cache_dtype}, as asked. That loses a little precision."


def _diffusion_notes(stage: DiffusionStage, choice: MainStageChoice, chosen: bool) -> Iterator[str]:
    width, height = choice.options.video_size
    if chosen:
        yield f"Stage {stage.name} uses the least tensor parallelism that fits, then sequence parallelism for speed."
    if stage.heads % choice.plan.parallel.tensor:
        yield f"The heads do not divide by {choice.plan.parallel.tensor}, so some ranks do more than others."
    yield f"Videos may be up to {width}x{height}, and of any length. --max-video-size changes that."
