"""The number of drafts, on made-up machines whose best number can be worked out."""

import itertools
from collections import Counter

import numpy as np
import pytest

from polystage.engine.draft_controller import DraftController


def serve(controller, steps, sequences, acceptance, cost, catch_up=0.0):
    """Returns how often each number was chosen, and tokens a second over those of the best number."""
    rng, chosen, tokens, seconds, behind = np.random.default_rng(0), Counter(), 0, 0.0, False
    for _ in range(steps):
        drafts = controller.choose(sequences)
        steady = not (drafts and behind and catch_up)
        accepted = (rng.random((sequences, drafts)) < acceptance).cumprod(1).sum(0) * steady
        taken = cost(drafts) * rng.uniform(0.97, 1.03) + catch_up * (not steady)
        controller.observe(sequences, accepted.tolist(), taken, steady)
        chosen[drafts] += 1
        tokens, seconds, behind = tokens + sequences + accepted.sum(), seconds + taken, not drafts
    expected = itertools.accumulate(acceptance**n for n in range(6))
    return chosen, tokens / seconds / max(sequences * each / cost(n) for n, each in enumerate(expected))


@pytest.mark.parametrize(
    ("acceptance", "cost", "best"),
    [
        (0.9, lambda n: 1 + 0.05 * n, 5),
        (0.6, lambda n: 1 + 0.2 * n + 0.5 * (n > 2), 2),
        (0.5, lambda n: 1 + 0.9 * n, 0),
        (0.0, lambda n: 1 + 0.01 * n, 0),
        (0.9, lambda n: 1 + (n > 0), 5),  # one draft does not pay for the loss of async scheduling, and five do
    ],
)
def test_it_finds_the_best_number_and_loses_little_by_trying_others(acceptance, cost, best):
    chosen, share = serve(DraftController(5), 1500, 16, acceptance, cost)
    assert chosen.most_common(1)[0][0] == best and share > 0.95


def test_a_trial_that_must_catch_up_is_made_seldom():
    chosen, share = serve(DraftController(5), 4000, 16, 0.5, lambda n: 1 + 0.9 * n, catch_up=20)
    assert chosen[1] and share > 0.96


def test_it_follows_the_text():
    controller = DraftController(5)
    for acceptance, drafting in ((0.9, True), (0.1, False), (0.9, True)):
        chosen, _ = serve(controller, 400, 4, acceptance, lambda n: 1 + 0.3 * n)
        assert (chosen[0] < 200) == drafting


def test_each_batch_size_has_its_own_number():
    controller, machines = DraftController(5), {1: lambda n: 1 + 0.1 * n, 128: lambda n: 8 * (1 + n)}
    for sequences, cost in machines.items():
        serve(controller, 100, sequences, 0.8, cost)
    for sequences, cost in machines.items():
        chosen, _ = serve(controller, 40, sequences, 0.8, cost)
        assert (chosen[0] > 20) == (sequences == 128)


def test_a_trial_at_the_end_of_one_burst_does_not_run_on_into_the_next():
    controller, machine = DraftController(5), (0.5, lambda n: 1 + 0.9 * n, 20)
    serve(controller, 100, 16, *machine)
    assert serve(controller, 4, 2, *machine)[0][1] == 1  # the first step of a trial
    assert serve(controller, 20, 16, *machine)[0] == {0: 20}


def test_a_trial_ends_though_no_step_can_be_timed():
    controller = DraftController(2)
    while controller.choose(1):
        controller.observe(1, [1, 1], 1.0)
    assert [controller.choose(1) for _ in range(30)][-1] == 2
