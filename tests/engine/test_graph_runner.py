"""Recorded decode steps against eager ones, with a capture that replays torch's operators on the tensors they had."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from polystage.engine.model_runner import ModelRunner
from polystage.engine.request import Request, SamplingParams
from polystage.engine.token_engine import TokenEngine
from polystage.models.registry import open_model
from polystage.models.weight_builder import ModelContext
from polystage.platforms.kernels import Kernels
from polystage.platforms.reference.paged_attention import PagedKVCache
from polystage.platforms.selfcheck import CheckConfig, verified_kernels
from tests.support import thread_ranks
from tests.support.engines import CPU, answers, load_once, make_engine, prompt, small_limits, small_windows


class FakeGraph(TorchDispatchMode):
    """As in a card's graph, no Python runs again: each operator gets the tensors, and the numbers, that it had."""

    def __init__(self, work):
        super().__init__()
        self.calls, self.replays = [], 0
        with self:
            work()

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert torch.Tag.data_dependent_output not in func.tags, f"{func} reads a value back"
        self.calls.append((func, args, kwargs or {}, func(*args, **kwargs or {})))
        return self.calls[-1][-1]

    def __call__(self, *indices):
        self.replays += 1
        for func, args, kwargs, recorded in self.calls:
            for old, new in zip(tree_leaves(recorded), tree_leaves(func(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


def capturing(graphs):
    def capture(work):
        graphs.append(FakeGraph(work))
        return graphs[-1]

    return capture


def recorded(folder, kernels, **limits):
    stage = open_model(str(folder)).stages["language"]
    model, builder = stage.build(ModelContext(CPU, torch.float32, kernels))
    builder.load()
    runner = ModelRunner(model, builder, small_limits(**limits))
    for state in runner.cache.states:
        for each in (state.keys, state.values) if isinstance(state, PagedKVCache) else ():
            each.fill_(torch.nan)
    return TokenEngine(runner, small_limits(**limits)), runner.record()


def requests():
    """They end one by one, so that every batch size from seven down occurs, and most cross the end of a block."""
    lengths = (30, 3, 61, 1, 17, 28, 9)
    return [
        Request(str(n), prompt(length, n), 4 + 2 * n, SamplingParams(temperature=0)) for n, length in enumerate(lengths)
    ]


def eager_answers(folder):
    return answers(make_engine(load_once(folder, "reference")), *requests())


@pytest.mark.parametrize(
    ("name", "limits"),
    [
        ("llama", {}),
        ("qwen2", {"steps_in_flight": 2, "max_num_seqs": 7}),
        ("granite", {"blocks": 5}),
        ("qwen2", small_windows(11, spare=9)),
    ],
)
def test_replayed_steps_give_the_same_answers(tiny, name, limits):
    graphs = []
    engine, notes = recorded(tiny(name), Kernels(capture=capturing(graphs)), **limits)
    assert (notes, [graph.replays for graph in graphs]) == ([], [1] * 4)
    assert answers(engine, *requests()) == eager_answers(tiny(name))
    assert all(graph.replays > 1 for graph in graphs[1:])


def test_short_runs_of_rows_are_replayed_too(tiny):
    graphs, short = [], [Request("a", prompt(4), 1), Request("b", prompt(2, 1), 1)]
    engine, _ = recorded(tiny("qwen2"), Kernels(capture=capturing(graphs)), max_num_seqs=2, max_draft_tokens=3)
    assert answers(engine, *short) == answers(make_engine(load_once(tiny("qwen2"), "reference")), *short)
    assert [graph.replays for graph in graphs] == [2, 1, 1, 1]
    # Prompts now come in runs of eight rows, some beside a decoding row.
    engine, _ = recorded(tiny("qwen2"), Kernels(capture=FakeGraph), max_num_batched_tokens=8)
    assert answers(engine, *requests()) == eager_answers(tiny("qwen2"))


def test_a_model_with_recurrent_state_is_not_recorded(tiny):
    graphs = []
    assert (recorded(tiny("qwen3.5"), Kernels(capture=capturing(graphs)))[1], graphs) == ([], [])


def test_a_capture_that_fails_leaves_every_size_eager_and_says_so(tiny):
    graphs = []

    def capture(work):
        if len(graphs) == 2:
            raise RuntimeError("out of streams\nand a long trace")
        return capturing(graphs)(work)

    engine, (note,) = recorded(tiny("llama"), Kernels(capture=capture))
    assert "(out of streams)" in note and "eagerly" in note
    assert answers(engine, *requests()) == eager_answers(tiny("llama"))
    assert [graph.replays for graph in graphs] == [1, 1]


def test_a_recording_with_a_length_frozen_into_it_is_refused(tiny):
    class Rebinding(PagedKVCache):
        @classmethod
        def refill(cls, index, layout, block_size):
            index.tilings[0] = index.tilings[0]._replace(positions=index.tilings[0].positions.clone())
            super().refill(index, layout, block_size)

    engine, (note,) = recorded(tiny("llama"), Kernels(pages=Rebinding, capture=FakeGraph))
    assert "a replay differs" in note
    assert answers(engine, *requests()) == eager_answers(tiny("llama"))


def test_the_start_up_check_tries_the_fixed_index():
    class Behind(PagedKVCache):
        @classmethod
        def refill(cls, index, layout, block_size):
            super().refill(index, layout._replace(starts=layout.starts - 1), block_size)

    bench = CheckConfig(CPU, torch.float32, torch.float32, 16)
    assert verified_kernels(Kernels(pages=Behind), bench)[1] == []
    kernels, (note,) = verified_kernels(Kernels(pages=Behind, capture=FakeGraph), bench)
    assert kernels == Kernels() and "not recorded" in note


def test_the_start_up_check_drops_a_capture_that_replays_nothing():
    bench = CheckConfig(CPU, torch.float32, torch.float32, 16)
    assert verified_kernels(Kernels(capture=FakeGraph), bench)[1] == []
    kernels, (note,) = verified_kernels(Kernels(capture=lambda work: lambda index: None), bench)
    assert kernels == Kernels() and "capture" in note


@pytest.mark.parametrize(("tensor", "bounds", "failing"), [(1, (0, 1, 2, 3), None), (2, None, None), (2, None, 1)])
def test_ranks_replay_together_or_not_at_all(tiny, monkeypatch, tensor, bounds, failing):
    runners, replayed = [], []

    def runner(model, builder, limits):
        rank = len(runners)

        def capture(work):
            if rank == failing:
                raise RuntimeError("no room")
            # Threads combine their tensors in Python, which a graph would not hold.
            replay = FakeGraph(work) if tensor == 1 else lambda *indices: work()
            return lambda *indices: (replayed.append(rank), replay(*indices))

        ctx = replace(builder.ctx, kernels=Kernels(capture=capture))
        runners.append(ModelRunner(model, replace(builder, ctx=ctx), limits))
        return runners[-1]

    monkeypatch.setattr(thread_ranks, "kernels_of", lambda back_end: Kernels())
    monkeypatch.setattr(thread_ranks, "ModelRunner", runner)
    with thread_ranks.engine_on_ranks(open_model(str(tiny("llama"))).stages["language"], tensor, bounds) as engine:
        with ThreadPoolExecutor(len(runners)) as pool:
            notes = list(pool.map(ModelRunner.record, runners))
        replayed.clear()
        assert answers(engine, *requests()) == eager_answers(tiny("llama"))
    if failing is None:
        assert not any(notes) and set(replayed) == set(range(len(runners)))
    else:
        assert "another rank failed" in notes[0][0] and "no room" in notes[1][0] and not replayed
