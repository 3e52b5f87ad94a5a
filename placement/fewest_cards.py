"""The fewest cards of each kind that carry a load. Each answer has been planned in full."""

import bisect
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from polystage.models.model import Model
from polystage.placement.fixes import flag_words
from polystage.placement.fleet import MOST_CARDS, read_fleet
from polystage.placement.layout_ranking import Layouts, layout_flags, shapes, tensor_sizes
from polystage.placement.load import Load
from polystage.placement.options import Options
from polystage.placement.plan import PREFILL
from polystage.placement.planner import make_plan
from polystage.placement.prediction import Engines, Prediction, predict
from polystage.placement.rank_layout import RankLayout, pools
from polystage.placement.speed_report import speed_report
from polystage.placement.yaml_file import nearest
from polystage.platforms.cards import Card
from polystage.platforms.errors import PolystageError
from polystage.platforms.registry import catalogue

_MOST_PLANS = 6  # for each kind of card


@dataclass
class Sizing:
    card: str
    count: int = 0  # 0 if no number of them will do
    args: tuple[str, ...] = ()  # to add to the command
    prediction: Prediction | None = None
    problem: str | None = None

    def as_json(self) -> dict[str, Any]:
        found = {"card": self.card, "count": self.count or None, "args": list(self.args), "problem": self.problem}
        return found | {"prediction": self.prediction and self.prediction.as_json()}


class _Answer(NamedTuple):
    count: int
    layouts: Layouts
    layout: RankLayout  # of one replica
    replicas: int
    speed: float


def fewest_cards(name: str, model: Model, options: Options, kinds: str) -> list[Sizing]:
    """``kinds`` are cards or platforms, with commas between, or all."""
    if model.task != "text":
        raise PolystageError(f"--cards is for text models, and {name} gives {model.task}. Use --fleet.")
    if not options.load.concurrency:
        raise PolystageError("--cards needs a load to carry. Give --concurrency.")
    if options.sizes_given or options.device != "auto" or PREFILL in options.pins or model.main.name in options.pins:
        raise PolystageError("--cards chooses the device and the parallel sizes. Leave them out, or use --fleet.")
    cards, stage = _cards(kinds), model.language
    context = options.max_model_len or stage.context
    load = options.load.filled(cards[0], 1, context)
    load.check_within(context)
    found = [_fewest(name, model, replace(options, load=load), card) for card in cards]
    return sorted(found, key=lambda each: each.count or MOST_CARDS + 1)


def _cards(kinds: str) -> list[Card]:
    known, found = {name: card for name, card in catalogue().items() if card.speed}, []
    for kind in kinds.lower().split(","):
        matching = [card for card in known.values() if kind.strip() in ("all", card.platform, card.name)]
        if not matching:
            raise PolystageError(f"--cards names {kind!r}, which is not in the catalogue. {nearest(kind, known)}")
        found += matching
    return list(dict.fromkeys(found))


def _fewest(name: str, model: Model, options: Options, card: Card) -> Sizing:
    stage, load = model.language, options.load
    changes = {} if options.max_model_len else {"max_model_len": load.length}
    options = options.with_flags(**changes)
    (pool,) = pools(read_fleet(f"{MOST_CARDS}x{card.name}"), options)
    # No tensor group crosses nodes, since a pipeline can always take the place of that.
    splits = shapes(stage, options, tensor_sizes(card.per_node, card.per_node), MOST_CARDS, card.per_node)
    nodes = ((each, -(-each.world_size // (card.per_node // each.tensor * each.tensor))) for each in splits)
    single = (replace(pool, slots=pool.slots[: count * card.per_node]).layout(each, 1) for each, count in nodes)
    candidates = [each for each in single if each and not each.crosses_nodes and not each.splits_island]
    candidates.sort(key=lambda each: each.parallel.world_size)
    ways, activations, failed = Layouts.on(stage, pool, options, candidates), 0, []
    for _ in range(_MOST_PLANS):
        answer = _estimate(ways, load, activations, failed)
        if answer is None:
            break
        flags = layout_flags(answer.layout.parallel, answer.replicas) | changes
        flags |= {"quantization": answer.layouts.weights} if answer.layouts is not ways[0] else {}
        fleet = read_fleet(f"{answer.count}x{card.name}")
        plan = make_plan(name, model, fleet, options.with_flags(**flags), fixes=False)
        report = speed_report(plan, model, fleet, suggest=False)
        if report and report.loaded.carries:
            return Sizing(card.name, answer.count, tuple(flag_words(flags)), report.loaded)
        if not plan.stages:
            return Sizing(card.name, problem=plan.problems[0])
        failed.append(answer)
        activations = max(activations, plan.main.ranks[0].activations)
    fits = any(each.room(layout, load.length) >= 1 for each in ways for layout in reversed(candidates))
    problem = (
        f"No layout on up to {MOST_CARDS} carries the load within its limits." if fits else "The model does not fit."
    )
    return Sizing(card.name, problem=problem)


def _estimate(ways: list[Layouts], load: Load, activations: int, failed: list[_Answer]) -> _Answer | None:
    """Without a profile run. Among layouts of as many cards, the fastest."""
    best: _Answer | None = None
    for layouts in ways:
        for layout in layouts.candidates:
            most = (best.count if best else MOST_CARDS) // layout.parallel.world_size
            if not most or layouts.room(layout, layouts.options.max_model_len or load.length, activations) < 1:
                continue
            tried = [each.replicas for each in failed if each.layouts is layouts and each.layout is layout]
            engines = layouts.engines(layout, load, activations)
            if replicas := _fewest_replicas(engines, load, range(max(tried, default=0) + 1, most + 1)):
                speed = predict(replace(engines, replicas=replicas), load).tokens_per_second
                answer = _Answer(_count(layout, replicas), layouts, layout, replicas, speed)
                if answer.count <= MOST_CARDS and (not best or (answer.count, -speed) < (best.count, -best.speed)):
                    best = answer
    return best


def _fewest_replicas(engines: Engines, load: Load, among: range) -> int | None:
    def carries(replicas: int) -> bool:
        return predict(replace(engines, replicas=replicas), load).carries

    return among[bisect.bisect(among, False, key=carries)] if among and carries(among[-1]) else None


def _count(layout: RankLayout, replicas: int) -> int:
    """With the cards that are left over in each node or island that tensor groups do not fill."""
    tensor, card = layout.parallel.tensor, layout.card
    near = card.island if tensor <= card.island else card.per_node
    full, rest = divmod(layout.parallel.world_size * replicas // tensor - 1, near // tensor)
    return full * near + (rest + 1) * tensor
