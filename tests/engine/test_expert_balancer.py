"""Counting and rebalancing on ranks that are threads."""

import contextlib
import os
import shutil
import threading
from unittest import mock

import numpy as np
import pytest
import torch

from polystage.engine.expert_balancer import PERIOD
from polystage.engine.request import WARM_UP, Request
from polystage.engine.token_engine import TokenEngine
from polystage.models.movable_stack import MovableStack
from polystage.models.registry import open_model
from polystage.platforms.eplb_config import EplbConfig
from tests.platforms.test_pipeline import BlockingLink
from tests.support import modelslim, thread_ranks
from tests.support.drafters import write_with_mtp
from tests.support.engines import answers, drain, load_once, make_engine, prompt, small_limits
from tests.support.eplb import reading_inline
from tests.support.quantized import write_twins
from tests.support.speculation import FORCED
from tests.support.thread_ranks import (
    answers_of_groups,
    coordinators,
    drain_groups,
    followed,
    in_thread,
    results,
    thread_runners,
)
from tests.support.tiny import edit_tensors, reference

OFTEN = {"window_size": 64, "step_interval": 4}


@contextlib.contextmanager
def ranks(folder, data, tensor, bounds=None, weights="expanded", eplb=None, drafter=None):
    """Each attention group's engine, and every rank's runner. A pipeline's sends block, as they do on cards."""
    stage, drafts = open_model(str(folder), drafter=drafter).language, FORCED if drafter else {}
    limits = small_limits(steps_in_flight=len(bounds) - 1 if bounds else 1, prefix_caching=False, **drafts)
    mesh = {"eplb": eplb, "capacity": len(bounds) - 2 if bounds else None}
    with mock.patch.object(thread_ranks, "ThreadLink", BlockingLink):
        runners = thread_runners(stage, limits, data, tensor, bounds, True, weights, **mesh)
    with followed(runners) as drivers:
        engines = [
            TokenEngine(runner, limits, tell_peers=tell, coordinator=coordinator if data > 1 else None)
            for (runner, tell), coordinator in zip(drivers, coordinators(data), strict=True)
        ]
        yield engines, runners


def requests(tokens=14):
    return [Request(str(n), prompt(length, n), tokens, top_logprobs=3) for n, length in enumerate((70, 5, 9))]


def scored(engines, tokens=14):
    """Each answer's tokens with their log-probabilities, in which any changed bit would show. One group is busier."""
    *first, last = given = requests(tokens)
    outputs = drain_groups(engines, first, [last]) if len(engines) > 1 else drain(engines[0], *given)
    return [[pair for o in outputs[each.id] for pair in zip(o.tokens, o.logprobs, strict=True)] for each in given]


def chosen_by_transformers(folder, sequences):
    model, chosen = reference(folder), {"1": [], "2": []}
    for layer, ids in chosen.items():
        experts = model.model.layers[int(layer)].mlp.experts
        experts.register_forward_pre_hook(lambda _, given, ids=ids: ids.extend(given[1].flatten().tolist()))
    with torch.no_grad():
        for each in sequences:
            model(torch.tensor([each]))
    return {layer: np.bincount(ids, minlength=8).tolist() for layer, ids in chosen.items()}


@pytest.mark.parametrize(
    ("data", "tensor", "bounds", "eplb"),
    [(1, 2, None, None), (3, 1, None, None), (2, 2, (0, 2, 3), EplbConfig(num_redundant_experts=3, **OFTEN))],
)
def test_counts_are_the_choices_of_transformers_routers_for_clients_rows(tiny, data, tensor, bounds, eplb):
    with ranks(tiny("deepseek-v3"), data, tensor, bounds, eplb=eplb) as (engines, runners):
        drain_groups(engines, *[[Request(WARM_UP, [0], 3)] for _ in engines[:2]])
        made = scored(engines)
    for _ in range(2 * PERIOD):  # by when the last sum has been read
        results(
            [in_thread(torch.inference_mode()(each.balancer.before_step), False) for each in runners if each.balancer]
        )
    rows = {
        layer: each for runner in runners[:: data * tensor] for layer, each in runner.balancer.report().rows.items()
    }
    sequences = [each.prompt + [token for token, _ in own[:-1]] for each, own in zip(requests(), made, strict=True)]
    assert rows == chosen_by_transformers(tiny("deepseek-v3"), sequences)


def folded_biases(tiny, folder):
    modelslim.write_export(tiny("qwen3-moe"), folder, {r"experts\.": modelslim.static}, True, stores_bias=False)
    return folder


CHECKPOINTS = {
    "deepseek": lambda tiny, _: tiny("deepseek-v3"),
    "stacked with biases": lambda tiny, _: tiny("gpt-oss"),
    "int4": lambda tiny, folder: write_twins(tiny("qwen3-moe-normalised", intermediate_size=64), folder, "gptq")[0],
    "int8 with folded biases": folded_biases,
}


@pytest.mark.parametrize(
    ("checkpoint", "data", "tensor", "bounds", "redundant"),
    [
        ("deepseek", 2, 2, (0, 2, 3), 3),
        ("deepseek", 1, 3, (0, 1, 2, 3), 0),  # the first stage has no experts
        ("stacked with biases", 1, 2, None, 2),
        ("int4", 5, 1, None, 2),  # more ranks than experts
        ("int8 with folded biases", 2, 1, None, 1),
    ],
)
def test_no_bit_changes_while_experts_move(tiny, tmp_path, checkpoint, data, tensor, bounds, redundant):
    folder, found = CHECKPOINTS[checkpoint](tiny, tmp_path), []
    for interval in (4, 1000):
        eplb = EplbConfig(64, interval, redundant)
        with reading_inline(), ranks(folder, data, tensor, bounds, "packed", eplb) as (engines, runners):
            found.append(scored(engines, 24))
        reports = [each.balancer.report() for each in runners[:: data * tensor] if each.balancer]
        assert any(each.moves for each in reports) == (interval == 4) and not any(each.failures for each in reports)
    assert found[0] == found[1]
    with ranks(folder, 1, 1, weights="packed") as (lone, _):
        assert [[token for token, _ in each] for each in found[0]] == answers(lone[0], *requests(24))


def test_an_mtp_layer_is_counted_and_balanced_too(tmp_path, caplog):
    write_with_mtp(tmp_path)
    eplb = EplbConfig(num_redundant_experts=1, log_balancedness=True, log_balancedness_interval=1000, **OFTEN)
    with reading_inline(), ranks(tmp_path, 2, 1, eplb=eplb, drafter=("mtp", None, None)) as (engines, runners):
        first = (mtp := runners[0].balancer._maps[-1]).placement
        given = [Request(str(n), prompt(20, n), 60) for n in range(2)]
        assert answers_of_groups(engines, given[:1], given[1:]) == answers(make_engine(load_once(tmp_path)), *given)
    assert sum(runners[0].balancer.report().rows["3"]) and (mtp.placement != first).any()
    assert caplog.text.count("balancedness") == 1


def test_a_skewed_load_becomes_even_in_the_rows_that_ranks_really_compute(editable):
    def favour_the_first(tensors):
        for name in (name for name in tensors if name.endswith("e_score_correction_bias")):
            tensors[name][:2] += 5

    edit_tensors(folder := editable("deepseek-v3"), favour_the_first)
    eplb = EplbConfig(num_redundant_experts=4, **OFTEN)
    with reading_inline(), ranks(folder, 1, 4, eplb=eplb) as ((engine,), runners):
        layer, work = runners[0].model.layers[1].mlp.experts, []
        dispatch = layer.dispatcher
        layer.dispatcher = lambda x, slots, *rest: (work.append(slots // 3), dispatch(x, slots, *rest))[1]
        runners[0].model._replay = None
        for seed in range(40):
            answers(engine, Request("a", prompt(64, seed), 1))
    before, after = (np.bincount(each.flatten(), minlength=4) for each in (torch.cat(work[:4]), torch.cat(work[-4:])))
    assert before.mean() / before.max() < 0.75 and after.mean() / after.max() > 0.85
    report = runners[0].balancer.report()
    assert report.balancedness > 0.85 and sum(report.shares) == pytest.approx(1)


def test_steps_go_on_and_nothing_switches_until_the_slowest_rank_has_read(tiny):
    eplb, allowed, read = EplbConfig(num_redundant_experts=2, **OFTEN), threading.Event(), MovableStack.read
    wanted = answers(make_engine(load_once(tiny("deepseek-v3"))), *requests(24))
    with ranks(tiny("deepseek-v3"), 1, 2, eplb=eplb) as ((engine,), runners):
        slow = [stack for layer in runners[1].model.layers[1:] for stack in layer.mlp.experts.map.stacks]

        def held_up(stack, expert):
            assert stack not in slow or allowed.wait(120)
            return read(stack, expert)

        with mock.patch.object(MovableStack, "read", held_up):
            assert answers(engine, *requests(24)) == wanted and not runners[0].balancer.report().moves
            allowed.set()
            for _ in range(50):
                assert answers(engine, *requests(24)) == wanted
                if runners[0].balancer.report().moves:
                    break
        assert runners[0].balancer.report().moves and answers(engine, *requests(24)) == wanted


@pytest.mark.parametrize("damage", [os.remove, lambda path: path.write_bytes(path.read_bytes()[::-1])])
def test_a_checkpoint_that_has_gone_or_changed_stops_the_moves_and_not_the_answers(editable, tmp_path, damage):
    folder, eplb = editable("deepseek-v3"), EplbConfig(num_redundant_experts=2, **OFTEN)
    wanted, kept = answers(make_engine(load_once(folder)), *requests(24)), tmp_path / "kept"
    with reading_inline(), ranks(folder, 1, 2, eplb=eplb) as ((engine,), runners):
        shutil.copy2(folder / "model.safetensors", kept)
        damage(folder / "model.safetensors")
        assert answers(engine, *requests(24)) == wanted
        assert runners[0].balancer.report().failures and not runners[0].balancer.report().moves
        kept.replace(folder / "model.safetensors")
        assert answers(engine, *requests(24)) == wanted and runners[0].balancer.report().moves
