"""Drafts from MTP layers, EAGLE-3 heads and draft models change no answer, and are those of a plain loop."""

import functools
import itertools
from dataclasses import replace
from unittest import mock

import pytest
import torch

from polystage.engine.draft_controller import DraftController
from polystage.engine.model_runner import ModelRunner
from polystage.engine.request import Embedding, Request, SamplingParams
from polystage.engine.token_engine import TokenEngine
from polystage.platforms.kernels import Kernels
from tests.engine.test_graph_runner import capturing
from tests.support.drafters import write_draft_model, write_eagle3, write_target, write_with_mtp
from tests.support.engines import (
    Alternating,
    answers,
    drain,
    load_once,
    make_engine,
    prompt,
    small_limits,
    small_windows,
)
from tests.support.speculation import (
    FORCED,
    assert_plain,
    assert_same_penalties,
    build,
    open_drafted,
    recorded_drafts,
    recorded_penalties,
    spoil,
)
from tests.support.thread_ranks import answers_of_groups, engine_on_ranks, engines_on_ranks
from tests.support.tiny import VOCAB

MTP, HYBRID, EAGLE, DRAFT = (
    ("mtp", "deepseek-v3"),
    ("mtp", "qwen3.5-moe"),
    ("eagle3", "llama"),
    ("draft_model", "qwen2"),
)
EACH = pytest.mark.parametrize("kind", [MTP, HYBRID, EAGLE, DRAFT], ids="-".join)
SETTINGS = [
    SamplingParams(),
    SamplingParams(temperature=0.7, top_p=0.9, seed=1),
    SamplingParams(temperature=0.5, seed=2, repetition_penalty=1.3, frequency_penalty=0.5),
    SamplingParams(presence_penalty=1.0),
]
REQUESTS = [Request(str(n), prompt(length, n), 14, SETTINGS[n]) for n, length in enumerate((29, 1, 57, 20))]


@pytest.fixture(scope="module")
def drafted(tmp_path_factory):
    """A function from a kind to its stage, that stage on one rank, and the target alone."""

    @functools.cache
    def write(method, name):
        folder, drafter = tmp_path_factory.mktemp(name), None
        (write_with_mtp if method == "mtp" else write_target)(folder, name)
        if method != "mtp":
            drafter = (write_eagle3 if method == "eagle3" else write_draft_model)(
                tmp_path_factory.mktemp(method), folder
            )
        stage = open_drafted(folder, method, drafter)
        return stage, build(stage), load_once(folder)

    return write


def drafting(loaded, clock=None, **limits):
    limits = small_limits(**FORCED | {"snapshots": 8} | limits)
    runner = ModelRunner(*loaded, limits)
    spoil(runner.cache)
    return TokenEngine(runner, limits, clock=clock or float)


def mixed(*engines):
    """Whether some drafts were accepted, in later places too, and some rejected."""
    schedulers = [each.scheduler for each in engines]
    rejected = sum(each.num_draft_tokens - each.num_accepted_tokens for each in schedulers)
    return rejected > 0 and any(each.num_accepted_per_position[1] for each in schedulers)


@EACH
@pytest.mark.parametrize(
    "limits",
    [{}, {"steps_in_flight": 2, "max_num_batched_tokens": 19, "spare_rows": 19, "blocks": 4, "max_num_seqs": 3}],
    ids=["roomy", "crowded"],
)
def test_answers_are_the_same_and_drafts_are_a_plain_loops(drafted, kind, limits):
    _, loaded, alone = drafted(*kind)
    engine = drafting(loaded, **limits)
    with recorded_penalties() as plain:
        wanted = answers(make_engine(alone), *REQUESTS)
    with recorded_drafts() as drafts, recorded_penalties() as penalties:
        assert answers(engine, *REQUESTS) == wanted
    assert_same_penalties(penalties, plain)
    assert mixed(engine) and bool(engine.scheduler.preemptions) == bool(limits)
    assert_plain(drafts, loaded)


@pytest.mark.parametrize("name", ["ernie-moe", "deepseek-v4", "glm-5"])
def test_so_are_those_of_other_families_mtp_layers(drafted, name):
    _, loaded, alone = drafted("mtp", name)
    with recorded_drafts() as drafts:
        assert answers(engine := drafting(loaded), *REQUESTS) == answers(make_engine(alone), *REQUESTS)
    assert mixed(engine)
    assert_plain(drafts, loaded, most=6)


@pytest.mark.parametrize("kind", [MTP, DRAFT], ids="-".join)
def test_a_draft_pass_that_runs_out_of_memory_loses_nothing(drafted, kind):
    _, loaded, alone = drafted(*kind)
    engine = drafting(loaded)
    engine.add(request := REQUESTS[2])
    with mock.patch.object(loaded[0].drafter, "forward", side_effect=MemoryError), pytest.raises(MemoryError):
        for _ in range(2):
            first = engine.step()
    engine.shrink_batch()
    with recorded_drafts() as drafts:
        rest = drain(engine)[request.id]
    assert [[token for each in first + rest for token in each.tokens]] == answers(make_engine(alone), request)
    assert_plain(drafts, loaded, most=6)


@EACH
def test_a_cached_prefix_serves_the_drafter_whatever_token_follows_it(drafted, kind):
    _, loaded, alone = drafted(*kind)
    engine, shared = drafting(loaded), prompt(64)
    first, same, other = (Request(str(n), shared + end, 6) for n, end in enumerate(([1, 2], [1, 3], [4, 5])))
    drain(engine, first)
    with recorded_drafts() as drafts:
        outputs = [drain(engine, each)[each.id] for each in (same, other)]
    # The last position of the second block holds the token after it. A recurrent model has no state at the first.
    assert [each[0].cached for each in outputs] == [64, {DRAFT: 64, HYBRID: 0}.get(kind, 32)]
    assert [[t for each in one for t in each.tokens] for one in outputs] == answers(make_engine(alone), same, other)
    assert_plain(drafts, loaded, most=8)


def rows_of_drafter(engine):
    """A list that gets the rows of each of its draft passes."""
    rows = []
    engine._tell_peers = lambda step: rows.extend(len(each.tokens) for each in step.draft_passes)
    return rows


def test_a_draft_model_catches_up_only_on_what_it_has_not_seen(drafted):
    _, loaded, alone = drafted(*DRAFT)
    engine = drafting(loaded, spare_rows=25, **small_windows(11, rows=25, spare=6))
    rows, long = rows_of_drafter(engine), Request("a", prompt(70), 10)
    drain(engine, replace(long, max_tokens=1))
    assert rows == []
    with recorded_drafts() as drafts:
        assert drain(engine, long)["a"][0].cached == 64
        assert rows[:4] == [25, 25, 23, 1]  # the prompt, and the three tokens that have come meanwhile
        rows.clear()
        assert answers(engine, long) == answers(make_engine(alone), long)
        assert rows[:2] == [7, 1]
    assert_plain(drafts, loaded, most=8)


def test_pictures_keep_their_positions_in_the_drafter(drafted):
    stage, _, _ = drafted(*HYBRID)
    rotary = replace(stage.spec.rotary, sections=(1, 1, 1))
    loaded = build(replace(stage, spec=replace(stage.spec, rotary=rotary)))
    places = [[0, 0, 0], *([1, 1 + n // 3, 1 + n % 3] for n in range(9)), [4, 4, 4], [5, 5, 5]]
    picture = Embedding(1, 9 * torch.randn(9, 64, generator=torch.Generator().manual_seed(0)), b"picture")
    request = Request("a", prompt(12), 10, embeddings=[picture], positions=places)
    with recorded_drafts() as drafts:
        assert answers(drafting(loaded, max_num_batched_tokens=7), request) == answers(make_engine(loaded), request)
    assert_plain(drafts, loaded, most=8)


@pytest.mark.parametrize("kind", [MTP, DRAFT], ids="-".join)
def test_ends_logprobs_and_grammars_are_the_same(drafted, kind):
    _, loaded, alone = drafted(*kind)
    (free,) = answers(make_engine(alone), REQUESTS[0])
    requests = [replace(REQUESTS[0], id=f"stop {at}", stop_tokens=[free[at]]) for at in range(3, 7)]
    requests += [
        replace(REQUESTS[0], id="least", stop_tokens=[free[4]], sampling=SamplingParams(min_tokens=9)),
        replace(REQUESTS[1], id="resumed", answer=answers(make_engine(alone), REQUESTS[1])[0][:5]),
        Request("to the end", prompt(118), 10, top_logprobs=2, prompt_top_logprobs=1),
        Request("grammar", prompt(5), 8, matcher=Alternating(VOCAB)),
        Request("no repeats", prompt(5), 8, SamplingParams(temperature=1, repeat_window=3)),
    ]

    def results(engine):
        merged = {}
        for name, outputs in drain(engine, *requests).items():
            for earlier, later in itertools.pairwise(outputs):
                later.prepend(earlier)
            last = outputs[-1]
            merged[name] = last.tokens, last.finish, last.logprobs, outputs[0].prompt_logprobs
        return merged

    engine = drafting(loaded, steps_in_flight=2)
    assert results(engine) == results(make_engine(alone)) and mixed(engine)


def test_a_drafter_that_is_the_target_is_always_right_at_any_temperature(tiny):
    engine = drafting(build(open_drafted(tiny("llama"), "draft_model", tiny("llama"))))
    drain(engine, *(Request(str(n), prompt(5, n), 20, SamplingParams(1.5, top_k=50, seed=n)) for n in range(3)))
    assert engine.scheduler.num_accepted_tokens == engine.scheduler.num_draft_tokens > 30


def test_a_full_batch_drafts_while_others_wait_unless_that_is_forbidden(drafted):
    requests = [Request(str(n), prompt(3, n), 8) for n in range(30)]
    for most, wanted in ((None, 24), (6, 6)):
        limits = {"max_num_seqs": 24, "max_num_batched_tokens": 96, "spare_rows": 96, "max_drafting_seqs": most}
        engine = drafting(drafted(*MTP)[1], **limits)
        rows = rows_of_drafter(engine)
        drain(engine, *requests)
        assert max(rows) == wanted


@pytest.mark.parametrize("kind", [MTP, DRAFT], ids="-".join)
def test_drafting_stops_while_it_is_slow_and_comes_back(drafted, kind):
    _, loaded, alone = drafted(*kind)
    now, cost, steps = [0.0], [2.0], []

    def tell(step):
        now[0] += 1 + cost[0] * len(step.draft_passes)
        steps.append((len(step.draft_passes), bool(engine._pending)))

    engine = drafting(loaded, lambda: now[0], adaptive_drafts=True, steps_in_flight=2, max_draft_tokens=1)
    engine._tell_peers = tell
    requests = [Request(str(n), prompt(4, n), 60) for n in range(2)]
    wanted = answers(make_engine(alone), *requests)
    assert answers(engine, *requests) == answers(engine, *requests) == wanted
    assert steps[-50:] == [(0, True)] * 50  # and the host is again a step ahead of the device
    cost[0] = 0.05
    for request in requests:
        engine.add(request)
    for _ in range(20):
        engine.step()
        now[0] += 100  # enough to earn a trial
    steps.clear()
    with recorded_drafts() as drafts:
        drain(engine)
        assert answers(engine, *requests) == wanted
    assert sum(passes for passes, _ in steps[-30:]) > 20
    assert_plain(drafts, loaded, most=8)


def test_the_idle_time_after_an_abort_is_no_steps_time(drafted):
    now = [0.0]
    engine = drafting(drafted(*MTP)[1], lambda: now[0], adaptive_drafts=True)
    with mock.patch.object(DraftController, "observe") as observe:
        for name in "ab":
            engine.add(Request(name, prompt(1), 20))
            for _ in range(3):
                now[0] += 1
                engine.step()
            engine.abort(name)
            now[0] += 3600
    assert [call.args[2] for call in observe.call_args_list] == [1] * 4


@pytest.mark.parametrize("kind", [MTP, EAGLE, DRAFT], ids="-".join)
def test_passes_are_replayed_from_graphs(drafted, kind):
    stage, loaded, alone = drafted(*kind)
    graphs, limits = [], small_limits(**FORCED, max_num_seqs=2, steps_in_flight=2)
    runner = ModelRunner(*build(stage, Kernels(capture=capturing(graphs))), limits)
    assert runner.record() == []
    requests = [replace(each, max_tokens=8) for each in REQUESTS[:2]]
    with recorded_drafts() as drafts:
        assert answers(TokenEngine(runner, limits), *requests) == answers(make_engine(alone), *requests)
    assert sum(each.replays - 1 for each in graphs[4:]) > 3  # the first four are the target's
    assert_plain(drafts, loaded, 1e-3, most=8)


@EACH
def test_tensor_and_pipeline_parallel_ranks_draft_the_same(drafted, kind):
    stage, loaded, alone = drafted(*kind)
    limits = FORCED | {"snapshots": 8, "max_num_batched_tokens": 24, "spare_rows": 24}
    with engine_on_ranks(stage, 2, (0, 1, 3), **limits) as engine, recorded_drafts() as drafts:
        assert answers(engine, *REQUESTS) == answers(make_engine(alone), *REQUESTS)
    assert mixed(engine)
    assert_plain(drafts, loaded, 1e-3, most=8)


def test_layers_that_choose_experts_by_token_stay_with_the_drafter(drafted):
    stage, _, alone = drafted("mtp", "deepseek-v4")
    assert replace(stage, drafter=None).cuts == [0, 1, 2, 3]
    with engine_on_ranks(stage, 1, stage.cuts, **FORCED) as engine:
        assert answers(engine, *REQUESTS[:2]) == answers(make_engine(alone), *REQUESTS[:2])
    assert stage.cuts == [0, 2, 3] and engine.scheduler.num_accepted_tokens


@pytest.mark.parametrize(
    ("layout", "limits"),
    [((3,), {"steps_in_flight": 2, "adaptive_drafts": True}), ((2, 2, (0, 2, 3)), {})],
    ids=["adaptive with an idle group", "with tensor and pipeline"],
)
def test_attention_groups_keep_step_through_their_draft_passes(drafted, layout, limits):
    stage, loaded, alone = drafted(*MTP)
    with engines_on_ranks(stage, *layout, **FORCED | limits) as engines, recorded_drafts() as drafts:
        assert answers_of_groups(engines, REQUESTS[:1], REQUESTS[1:]) == answers(make_engine(alone), *REQUESTS)
    assert all(each.scheduler.num_draft_tokens for each in engines[:2])
    assert_plain(drafts, loaded, 1e-3, most=8)
