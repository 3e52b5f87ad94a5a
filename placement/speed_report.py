"""The predicted speed of a finished plan, and the changes that are predicted to be faster."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from polystage.models.model import Model
from polystage.models.stage import DecoderStage, TokenStage
from polystage.placement.fleet import Fleet
from polystage.placement.layout_ranking import CLOSE, Layouts, layout_flags, model_drafts, with_network
from polystage.placement.load import Load
from polystage.placement.memory_estimate import MemoryEstimate
from polystage.placement.options import DEGREES
from polystage.placement.plan import PREFILL, Plan, StagePlan
from polystage.placement.prediction import Engines, Prediction, by_prefill_speed, predict, predict_decode
from polystage.placement.rank_layout import DevicePool, DeviceSlot, RankLayout
from polystage.placement.step_time import Spread, StepTimer
from polystage.placement.step_work import stage_work
from polystage.platforms.host_speed import host_speed

_MTP_DRAFTS = 3  # the most that are suggested
_LEAST_CARDS_TO_SPLIT = 16  # on fewer, a prefill stage is considered only for a load that the user has stated
_SHAPES_TRIED = 3  # for each of prefill and decode


@dataclass
class Suggestion:
    change: str
    prediction: Prediction
    args: list[str] = field(default_factory=list)  # to add to the command
    stages: dict[str, dict[str, Any]] = field(default_factory=dict)  # or to give in a deployment file

    def as_json(self) -> dict[str, Any]:
        return {"change": self.change, "args": self.args, "stages": self.stages} | self.prediction.as_json()


@dataclass
class SpeedReport:
    loaded: Prediction
    alone: Prediction  # of one such request
    suggestions: list[Suggestion]

    def as_json(self) -> dict[str, Any]:
        suggestions = [each.as_json() for each in self.suggestions]
        return self.loaded.as_json() | {"alone": self.alone.as_json(), "suggestions": suggestions}


def speed_report(plan: Plan, model: Model, fleet: Fleet, suggest: bool = True) -> SpeedReport | None:
    """None unless it gives text, and fits on devices whose speed is known."""
    if not plan.fits or plan.task != "text":
        return None
    stage, main = model.language, plan.main
    context, cards = main.limits.max_model_len, sum(len(each.cards) for each in plan.stages if each.kind == "token")
    load = plan.options.load.filled(main.ranks[0].card, cards or 1, context)
    load.check_within(context)
    sent = load.prompt_tokens >= plan.options.min_prefill_tokens
    engines = planned_engines(stage, main, fleet, load, model_drafts(plan.options))
    prefill = planned_engines(stage, plan.prefill, fleet, load) if plan.prefill and sent else None
    if not engines or (plan.prefill and sent and not prefill):
        return None
    loaded = predict(engines, load, prefill)
    offers = list(_with_mtp(stage, plan, engines, prefill, load)) if suggest else []
    offers += _split(stage, plan, fleet, load) if suggest and sent else ()
    better = [each for each in offers if _is_better(each.prediction, loaded)]
    return SpeedReport(loaded, predict(engines, replace(load, concurrency=1), prefill), better)


def planned_engines(stage: TokenStage, plan: StagePlan, fleet: Fleet, load: Load, drafts: int = 0) -> Engines | None:
    first, limits, nodes = plan.ranks[0], plan.limits, {node.name: node for node in fleet}
    used = [nodes[name] for name in {rank.node for rank in plan.ranks}]
    speed = first.card.speed
    if first.card.host and all(node.local and node.found for node in used):
        speed = host_speed().for_rank(first.threads, max(1, len(plan.ranks) // len(used)))
    if speed is None:
        return None
    speed = with_network(speed, [(node.network, len(node.cards)) for node in used])
    work = stage_work(MemoryEstimate(stage, first.card, plan.dtype, plan.weights, plan.parallel, limits.kv_cache_dtype))
    spread = Spread.of([rank.node for rank in plan.ranks], plan.parallel)
    timer = StepTimer(stage, work, first.card, speed, plan.dtype, plan.parallel, spread, plan.enforce_eager)
    running = min(limits.max_num_seqs, limits.blocks // -(-load.length // limits.block_size))
    return Engines(timer, plan.replicas, running, limits.max_num_batched_tokens, drafts)


def _is_better(offer: Prediction, planned: Prediction) -> bool:
    if offer.within_limits != planned.within_limits:
        return offer.within_limits
    return offer.tokens_per_second > CLOSE * planned.tokens_per_second


def _with_mtp(
    stage: TokenStage, plan: Plan, engines: Engines, prefill: Engines | None, load: Load
) -> Iterator[Suggestion]:
    if plan.options.speculative or not isinstance(stage, DecoderStage) or not stage.spec.mtp:
        return
    enorm = f"{stage.spec.mtp.under(stage.prefix).enorm}.weight"
    if stage.table is not None and enorm not in stage.table:
        return
    found = predict(replace(engines, drafts=_MTP_DRAFTS), load, prefill)
    config = f'{{"method": "mtp", "num_speculative_tokens": {found.drafts}}}'
    yield Suggestion("drafts from the model's MTP layer", found, args=["--speculative-config", config])


def _split(stage: TokenStage, plan: Plan, fleet: Fleet, load: Load) -> Iterator[Suggestion]:
    """The best division of the main stage's own cards between prefill and decode."""
    main, count = plan.main, len(plan.main.ranks)
    stated = plan.options.load != Load()
    if plan.prefill or main.ranks[0].card.host or count < (2 if stated else _LEAST_CARDS_TO_SPLIT):
        return
    places, spare = main.cards, main.ranks[0].activations
    slots = [DeviceSlot(node, each) for node in fleet for each in node.cards if (node.name, each.id) in places]
    options = plan.options.for_stage(main.name, True).with_flags(**dict.fromkeys(DEGREES))
    ways = Layouts.on(stage, DevicePool(main.ranks[0].card, slots), options)
    layouts = next(each for each in ways if each.weights == main.weights)

    def possible(layout: RankLayout) -> bool:
        near = not (layout.crosses_nodes or layout.splits_island)
        return (
            near and layout.parallel.world_size < count and layouts.room(layout, main.limits.max_model_len, spare) >= 1
        )

    shapes = [layouts.engines(each, load, spare) for each in layouts.candidates if possible(each)]
    for_prefill = by_prefill_speed(shapes, load)
    for_decode = sorted(shapes, key=lambda each: -predict_decode(each, load).tokens_per_second / each.ranks)
    pairs = []
    for decode in for_decode[: 2 * _SHAPES_TRIED]:
        size = decode.timer.parallel.world_size
        for replicas in {max(1, count * eighths // 8 // size) for eighths in range(1, 8)}:
            left = count - replicas * size
            fitting = (replace(each, replicas=left // each.timer.parallel.world_size) for each in for_prefill)
            best = [each for each in fitting if each.ranks >= 0.9 * left > 0][:_SHAPES_TRIED]
            pairs += [(each, replace(decode, replicas=replicas)) for each in best]
    found = [(predict(decode, load, prefill), prefill, decode) for prefill, decode in pairs]
    if found:
        prediction, prefill, decode = max(found, key=lambda each: each[0].score)
        stages = {PREFILL: _settings(prefill, main), main.name: _settings(decode, main)}
        yield Suggestion(f"prefill on {prefill.ranks} cards, decode on {decode.ranks}", prediction, stages=stages)


def _settings(engines: Engines, main: StagePlan) -> dict[str, Any]:
    settings = layout_flags(engines.timer.parallel, engines.replicas)
    return settings | ({"quantization": main.weights} if main.weights != "expanded" else {})
