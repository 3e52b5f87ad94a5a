"""Several models planned on one fleet."""

import math
from collections import Counter

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from polystage.cluster.launch.planning import plan_or_problem
from polystage.placement.options import Options
from tests.support.plans import LLAMA_8B, LLAMA_70B, command, config_only

SIZES = {"small": LLAMA_8B | {"num_hidden_layers": 2}, "medium": LLAMA_8B, "large": LLAMA_70B}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, config in SIZES.items():
        (folder / name).mkdir()
        config_only(folder / name, config)
    return folder


def together(folder, fleet, *models):
    items = [f"{{served_model_name: m{number}, model: {each}}}" for number, each in enumerate(models)]
    (folder / "all.yaml").write_text(f"version: 1\nmodels: [{', '.join(items)}]")
    return plan_or_problem(str(folder / "all.yaml"), Options(), None, fleet)


def cards(plan):
    return [rank.device for rank in plan.main.ranks]


@settings(max_examples=8)
@given(st.lists(st.sampled_from(["small", "medium"]), min_size=2, max_size=4), st.integers(0, 2), st.booleans())
@example(["medium"] * 4, 0, True)
@example(["small", "medium", "small"], 0, False)
def test_no_card_is_promised_twice(folder, models, spare, roomy):
    """The fleet is always enough: a large card holds any two of these, and a small card two small ones."""
    alone = 0 if roomy else models.count("medium")
    count = spare + alone + math.ceil((len(models) - alone) / 2)
    made = together(folder, f"{count}xascend-910b{'' if roomy else '-32g'}", *models)
    assert made.fits, made.refusal
    claims, users = Counter(), Counter()
    ranks = [rank for plan in made.plans for rank in plan.main.ranks]
    for rank in ranks:
        claims[rank.place] += rank.weights + rank.cache + rank.activations + rank.card.reserve
        users[rank.place] += 1
    assert len(ranks) >= len(made.plans) == len(models) and (max(users.values()) > 1) == (count < len(models))
    assert all(rank.capacity - claims[rank.place] == rank.headroom >= 0 for rank in ranks)


def test_models_share_a_card_only_if_they_must_and_idle_cards_are_shared_evenly(folder):
    one, other = together(folder, "1xascend-910b", "medium", "medium").plans
    assert one.main.cache_tokens == other.main.cache_tokens > 8192
    assert one.main.ranks[0].shares_with == ["language of m1"]
    one, other = together(folder, "4xascend-910b", "medium", "small").plans
    assert len(cards(one)) == len(cards(other)) == 2 and sorted(cards(one) + cards(other)) == list("0123")


def test_a_model_that_names_its_cards_has_them(folder):
    free, pinned = together(folder, "2xascend-910b", "medium", "small, stages: {language: {cards: [0]}}").plans
    assert (cards(free), cards(pinned)) == (["1"], ["0"])


def test_what_fits_alone_but_not_together_is_refused_by_name(folder):
    made = together(folder, "4xascend-910b", "large", "large")
    assert not made.fits and "m1 fits alone, but not beside m0" in made.refusal


def test_a_written_plan_gives_the_same_plan(folder, tmp_path):
    before = together(folder, "3xascend-910b", "medium", "small", "small", "small")
    assert command(folder / "all.yaml", "--fleet", "3xascend-910b", "-o", tmp_path / "pinned.yaml")[0] == 0
    after = plan_or_problem(str(tmp_path / "pinned.yaml"), Options(), None, "3xascend-910b")
    assert after.fits, after.refusal
    assert [(cards(each), each.main.limits.max_model_len) for each in after.plans] == [
        (cards(each), each.main.limits.max_model_len) for each in before.plans
    ]
