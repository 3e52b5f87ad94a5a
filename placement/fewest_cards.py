"""The fewest cards of each kind that carry a load. Each answer has been planned in full."""

import bisect
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from polystage.models.model import Model
from polystage.models.stage import TokenStage
from polystage.placement.fixes import flag_words
from polystage.placement.fleet import MOST_CARDS, read_fleet
from polystage.placement.layout_ranking import Layouts, layout_flags, shapes, tensor_sizes
from polystage.placement.load import Load
from polystage.placement.options import Options
from polystage.placement.pin import Pin
from polystage.placement.plan import PREFILL
from polystage.placement.planner import make_plan
from polystage.placement.prediction import Engines, Prediction, by_prefill_speed, predict, predict_decode
from polystage.placement.rank_layout import pools
from polystage.placement.speed_report import speed_report
from polystage.placement.yaml_file import nearest
from polystage.platforms.cards import Card
from polystage.platforms.errors import PolystageError
from polystage.platforms.registry import catalogue

_MOST_PLANS = 6  # for each kind of card
_SHAPES_TRIED = 3  # for each of prefill and decode


@dataclass
class Sizing:
    card: str
    count: int = 0  # 0 if no number of them will do
    args: list[str] = field(default_factory=list)  # to add to the command
    stages: dict[str, dict[str, Any]] = field(default_factory=dict)  # and to give in a deployment file
    prediction: Prediction | None = None
    problem: str | None = None

    def as_json(self) -> dict[str, Any]:
        found = {"card": self.card, "count": self.count or None, "args": self.args, "stages": self.stages}
        return found | {"prediction": self.prediction and self.prediction.as_json(), "problem": self.problem}


@dataclass
class _Answer:
    weights: str
    main: Engines
    prefill: Engines | None = None

    @property
    def count(self) -> int:
        return _count(self.main) + (_count(self.prefill) if self.prefill else 0)

    @property
    def key(self) -> Hashable:
        return self.weights, *((each.timer.parallel, each.replicas) for each in (self.main, self.prefill) if each)


def fewest_cards(name: str, model: Model, options: Options, kinds: str) -> list[Sizing]:
    """``kinds`` are cards or platforms, with commas between, or all."""
    if model.task != "text":
        raise PolystageError(f"--cards is for text models, and {name} gives {model.task}. Use --fleet.")
    if not options.load.concurrency:
        raise PolystageError("--cards needs a load to carry. Give --concurrency.")
    if options.sizes_given or options.device != "auto" or PREFILL in options.pins or model.main.name in options.pins:
        raise PolystageError("--cards chooses the device and the parallel sizes. Leave them out, or use --fleet.")
    if options.min_replicas:
        raise PolystageError("--cards chooses the number of replicas. Leave out --min-replicas.")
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
    load = options.load
    context = {} if options.max_model_len else {"max_model_len": load.length}
    search = _Search(_single_replicas(model.language, options.with_flags(**context), card), load)
    for _ in range(_MOST_PLANS):
        if not (answer := search.best()):
            break
        flags = context | ({"quantization": answer.weights} if answer.weights != search.ways[0].weights else {})
        stages, sizes = {}, layout_flags(answer.main.timer.parallel, answer.main.replicas)
        if prefill := answer.prefill:
            stages = {PREFILL: layout_flags(prefill.timer.parallel, prefill.replicas), model.main.name: sizes}
        else:
            flags = sizes | flags
        pins = options.pins | {stage: Pin(settings) for stage, settings in stages.items()}
        fleet = read_fleet(f"{answer.count}x{card.name}")
        plan = make_plan(name, model, fleet, replace(options.with_flags(**flags), pins=pins), fixes=False)
        report = speed_report(plan, model, fleet, suggest=False)
        if report and report.loaded.carries:
            return Sizing(card.name, answer.count, flag_words(flags), stages, report.loaded)
        if not plan.stages:
            return Sizing(card.name, problem=plan.problems[0])
        search.failed.add(answer.key)
        search.activations = max(each.ranks[0].activations for each in plan.stages if each.kind == "token")
    return Sizing(card.name, problem=f"No layout of up to {MOST_CARDS} of them was found to carry the load.")


def _single_replicas(stage: TokenStage, options: Options, card: Card) -> list[Layouts]:
    """Smallest first. No tensor group crosses nodes, since a pipeline can always take the place of that."""
    (pool,) = pools(read_fleet(f"{MOST_CARDS}x{card.name}"), options)
    splits = shapes(stage, options, tensor_sizes(card.per_node, card.per_node), MOST_CARDS, card.per_node)
    layouts = (pool.layout(each, 1) for each in sorted(splits, key=lambda each: each.world_size))
    near = [each for each in layouts if each and not each.crosses_nodes and not each.splits_island]
    return Layouts.on(stage, pool, options, near)


@dataclass
class _Search:
    """It makes no profile run, and is told what a full plan has found."""

    ways: list[Layouts]
    load: Load
    activations: int = 0
    failed: set[Hashable] = field(default_factory=set)

    def best(self) -> _Answer | None:
        """Among those of as many cards, the fastest."""
        found: list[_Answer] = []

        def most() -> int:
            return min((each.count for each in found), default=MOST_CARDS)

        for layouts in self.ways:
            for engines in self._fitting(layouts, most):
                found += self._smallest(functools.partial(_Answer, layouts.weights), engines, most())
        # Prompts that are computed elsewhere no longer hold up other requests' tokens.
        if self.load.max_tpot_ms < math.inf and self.load.prompt_tokens >= self.ways[0].options.min_prefill_tokens:
            for layouts in self.ways:
                for decode, prefill in self._pairs(layouts, most):
                    answer = functools.partial(_Answer, layouts.weights, decode)
                    found += self._smallest(answer, prefill, most() - _count(decode) - 1)
        fewest = [each for each in found if each.count == most()]
        return max(fewest, key=lambda each: self._predict(each).tokens_per_second, default=None)

    def _fitting(self, layouts: Layouts, most: Callable[[], int]) -> Iterator[Engines]:
        context = layouts.options.max_model_len or self.load.length
        for layout in itertools.takewhile(lambda each: each.parallel.world_size <= most(), layouts.candidates):
            if layouts.room(layout, context, self.activations) >= 1:
                yield layouts.engines(layout, self.load, self.activations)

    def _pairs(self, layouts: Layouts, most: Callable[[], int]) -> Iterable[tuple[Engines, Engines]]:
        """The smallest decode stages that could run all the requests, and the replicas that prefill fastest."""
        fitting, load = list(self._fitting(layouts, most)), self.load
        decodes = (_least(each, most(), lambda some: predict_decode(some, load).carries) for each in fitting)
        smallest = sorted(filter(None, decodes), key=_count)[:_SHAPES_TRIED]
        prefills = (each for each in by_prefill_speed(fitting, load) if 2 * each.ranks <= most())
        return itertools.product(smallest, itertools.islice(prefills, _SHAPES_TRIED))

    def _smallest(self, answer: Callable[[Engines], _Answer], engines: Engines, cards: int) -> list[_Answer]:
        def works(some: Engines) -> bool:
            return answer(some).key not in self.failed and self._predict(answer(some)).carries

        return [answer(least)] if (least := _least(engines, cards, works)) else []

    def _predict(self, answer: _Answer) -> Prediction:
        return predict(answer.main, self.load, answer.prefill)


def _least(engines: Engines, cards: int, works: Callable[[Engines], bool]) -> Engines | None:
    """With the fewest replicas that work, on at most so many cards."""

    def scaled(replicas: int) -> Engines:
        return replace(engines, replicas=replicas)

    counts = range(1, cards // engines.timer.parallel.world_size + 1)
    counts = counts[: bisect.bisect(counts, cards, key=lambda each: _count(scaled(each)))]
    if not counts or not works(scaled(counts[-1])):
        return None
    return scaled(counts[bisect.bisect(counts, False, key=lambda each: works(scaled(each)))])


def _count(engines: Engines) -> int:
    """With the cards that are left over in each node or island that tensor groups do not fill."""
    tensor, card = engines.timer.parallel.tensor, engines.timer.card
    near = card.island if tensor <= card.island else card.per_node
    full, rest = divmod(engines.ranks // tensor - 1, near // tensor)
    return full * near + (rest + 1) * tensor
