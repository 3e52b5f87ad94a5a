"""Answers that are limited to some tokens in each phase."""

import dataclasses

import pytest
import torch

from polystage.actors.protocol import wire
from polystage.engine.request import Request, SamplingParams
from polystage.models.phases import Phase, Span, allowed_at, spans_of
from polystage.models.registry import open_model
from polystage.platforms.reference.matrix import Matrix
from tests.support.engines import BACK_ENDS, answers, load_once, make_engine, prompt
from tests.support.thread_ranks import assert_near, engine_on_ranks, load_ranks
from tests.support.tiny import VOCAB, reference

# As a speech model invents a voice: labels until one ends them, a marker, five of a voice, and then sound.
LABELS, MARKER, VOICE, SOUND = [3, 4, 5, 250], [7], range(100, 170), [*range(20, 60), 261]
PHASES = [
    Phase.of(range(3, 6), until=250),
    Phase.of(7, count=1),
    Phase.of(VOICE, count=5),
    Phase.of(range(20, 60), 261),
]
REQUESTS = [Request(str(n), prompt(20 + 3 * n, n), 20, phases=PHASES) for n in range(3)]
PLAIN = Request("plain", prompt(9), 20)


def legal(answer):
    if 250 not in answer:
        return LABELS
    since = len(answer) - answer.index(250)
    return MARKER if since == 1 else list(VOICE) if since <= 6 else SOUND


@torch.no_grad()
def assert_best_legal(model, request, answer):
    logits = model(torch.tensor([request.prompt + answer])).logits[0, len(request.prompt) - 1 :]
    assert len(answer) == request.max_tokens
    for place, token in enumerate(answer):
        said = torch.bincount(torch.tensor(answer[:place], dtype=torch.int64), minlength=VOCAB)
        logprobs = logits[place] - request.sampling.frequency_penalty * said
        assert token == max(
            legal(answer[:place]) if request.phases else range(VOCAB), key=logprobs.tolist().__getitem__
        )


@pytest.mark.parametrize("back_end", BACK_ENDS)
@pytest.mark.parametrize("limits", [{}, {"steps_in_flight": 3, "blocks": 4, "max_num_batched_tokens": 16}], ids=str)
def test_each_token_is_the_best_legal_one(tiny, back_end, limits):
    penalized = Request("penalized", prompt(12), 20, SamplingParams(frequency_penalty=2.0), phases=PHASES)
    requests, model = [*REQUESTS, PLAIN, penalized], reference(tiny("qwen2"))
    given = answers(make_engine(load_once(tiny("qwen2"), back_end), lambda sequence: [4], **limits), *requests)
    for request, answer in zip(requests, given, strict=True):
        assert_best_legal(model, request, answer)
    assert given[-1][-1] in SOUND


def test_draws_do_not_depend_on_the_batch_the_ranks_or_a_resume(tiny):
    requests = [
        dataclasses.replace(each, sampling=SamplingParams(3.0, top_p=0.95, seed=n)) for n, each in enumerate(REQUESTS)
    ]
    engine = make_engine(load_once(tiny("qwen2")))
    alone = [answers(engine, each)[0] for each in requests]
    assert all(token in legal(answer[:place]) for answer in alone for place, token in enumerate(answer))
    assert len({answer.index(250) for answer in alone}) > 1 and all(answer[-1] in SOUND for answer in alone)
    resumed = [
        wire.decode(wire.encode(dataclasses.replace(requests[0], id=str(n), answer=alone[0][:n]))) for n in range(8)
    ]
    assert answers(engine, *resumed) == [alone[0][n:] for n in range(8)]
    with engine_on_ranks(open_model(str(tiny("qwen2"))).main, tensor=2, steps_in_flight=2) as split:
        assert answers(split, PLAIN, *requests)[1:] == alone


def test_only_the_legal_rows_of_the_head_are_computed(tiny, monkeypatch):
    loaded, widths, linear = load_once(tiny("qwen2"), "reference"), [], torch.nn.functional.linear
    head = loaded[0].lm_head.weight.data.untyped_storage().data_ptr()

    def watched(x, weight, bias=None):
        widths.extend([len(weight)] * (weight.untyped_storage().data_ptr() == head))
        return linear(x, weight, bias)

    monkeypatch.setattr(torch.nn.functional, "linear", watched)
    answers(make_engine(loaded), Request("a", prompt(5), 3, phases=[Phase.of(VOICE, count=2), PHASES[-1]]))
    assert widths == [70, 70, 40, 1]


@pytest.mark.parametrize("back_end", BACK_ENDS)
@pytest.mark.parametrize("weights", ["expanded", "int4"])
def test_some_rows_of_a_head_are_those_of_the_whole(tiny, back_end, weights):
    ((model, _),) = load_ranks(tiny("qwen2"), back_end, weights)
    head: Matrix = model.lm_head.weight
    x = torch.randn(3, 64, generator=torch.Generator().manual_seed(0))
    for rows in (range(1), range(33, 131), range(200, VOCAB)):
        assert_near(head.only(rows, x), head(x)[:, rows])


def test_a_phase_is_unknown_only_while_an_unread_token_could_end_it():
    phases = [Phase.of(1, count=3, until=2), Phase.of(5, count=2), Phase.of(9)]
    first, second, last = (phase.allowed for phase in phases)
    assert [allowed_at(phases, [2, 1], 1, position) for position in (2, 3)] == [first, None]
    assert [allowed_at(phases, [2, 1, 1], 1, position) for position in (3, 4, 5, 6)] == [first, second, second, last]
    assert [allowed_at(phases, [2, 2], 1, position) for position in (2, 3, 4)] == [second, second, last]
    assert spans_of(9, range(2, 5), 5, range(3, 4)) == (Span(2, 6), Span(9, 10))


@pytest.mark.parametrize(
    ("phases", "words"),
    [
        ([Phase.of(VOCAB)], "cannot give"),
        ([Phase.of()], "needs spans"),
        ([Phase((Span(5, 9), Span(1, 2)))], "needs spans"),
        ([Phase.of(1), Phase.of(2)], "each phase but the last"),
        ([Phase.of(1, count=2)], "each phase but the last"),
        ([Phase.of(1, count=0), Phase.of(2)], "at least 1"),
        ([Phase(spans_of(1), until=2), Phase.of(2)], "does not allow"),
    ],
)
def test_unsound_phases_are_refused(tiny, phases, words):
    with pytest.raises(ValueError, match=words):
        make_engine(load_once(tiny("qwen2"))).add(Request("a", [1], 5, phases=phases))
