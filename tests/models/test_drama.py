"""Drama 3's token stage: against another implementation's outputs, in the engine, among ranks, and at real size."""

import dataclasses
import functools
import itertools
import json
import math
import re

import pytest
import torch

from polystage.engine.input_batch import SamplingGroup, pack
from polystage.engine.penalties import TokenCounts
from polystage.engine.request import EngineConfig, Request, SamplingParams
from polystage.engine.sampler import Sampler
from polystage.engine.scheduler import ScheduledSequence
from polystage.engine.sequence import Sequence
from polystage.models.checkpoint.tensors import StoredTensor
from polystage.models.families.drama.token_layout import SAMPLING
from polystage.models.phases import spans_of
from polystage.models.weight_builder import ModelContext
from polystage.placement import profile_run
from polystage.placement.memory_estimate import Footprint, MemoryEstimate
from polystage.placement.precision import choose_dtype
from polystage.platforms.cards import GIB
from polystage.platforms.errors import PolystageError
from polystage.platforms.registry import catalogue
from tests.support.drama import DATA, golden, token_stage, write_drama
from tests.support.engines import BACK_ENDS, CPU, drain, kernels_of, make_engine
from tests.support.plans import real_config
from tests.support.thread_ranks import drain_groups, engine_on_ranks, engines_on_ranks

GOLDEN = golden()
PROMPT, FRAMES = GOLDEN["in.prompt_rows"].tolist(), GOLDEN["greedy.frames"].tolist()
ANSWERS = [300, *range(320, 384)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_drama(tmp_path_factory.mktemp("drama"))


def load(stage, back_end="cpu", weights="packed", dtype=torch.float32):
    stage.check()
    model, builder = stage.build(ModelContext(CPU, dtype, kernels_of(back_end), weights=weights))
    builder.load()
    return model, builder


@pytest.fixture(scope="module")
def loaded(folder):
    return load(token_stage(folder))


def request_for(prompt, count, answer=(), name="a", **sampling):
    tokens, codes = [row[0] for row in (*prompt, *answer)], [row[1:] for row in (*prompt, *answer)]
    return Request(
        name, tokens[: len(prompt)], count, SamplingParams(**sampling), answer=tokens[len(prompt) :], codes=codes
    )


def rows_of(engine, *requests):
    outputs = drain(engine, *requests)
    return [[[*output.tokens, *output.codes[0]] for output in outputs[request.id]] for request in requests]


def record(function, into):
    def recorded(*arguments):
        result = function(*arguments)
        into.append(result.clone())
        return result

    vars(recorded).update(vars(function))
    return recorded


@pytest.mark.parametrize(
    ("back_end", "weights", "budget"),
    [("cpu", "packed", 64), ("cpu", "expanded", 3), ("reference", "packed", 11)],
)
def test_every_part_matches_the_fixture(folder, back_end, weights, budget):
    """Budgets of 3 and 11 cut the prompt where text meets audio and where audio meets text."""
    (model, builder), seen = load(token_stage(folder), back_end, weights), {}
    assert model.layers[0].mlp.experts.down_proj.format == ("fp8" if weights == "packed" else "float32")
    model.embed = record(model.embed, seen.setdefault("backbone.input", []))
    model.logits = record(model.logits, main := [])
    streams, predictor = [], model.predictor
    model.forward = record(model.forward, streams)
    for name, number in (("shared", 0), ("shared", 3), ("residual", 0), ("residual", 8)):
        layers = getattr(predictor, name)
        layers[number] = record(layers[number], seen.setdefault(f"tower.{name}.{number}", []))
    predictor.heads = [record(head, seen.setdefault("greedy.head_logits", [])) for head in predictor.heads]

    assert rows_of(make_engine((model, builder), max_num_batched_tokens=budget), request_for(PROMPT, 6)) == [FRAMES]
    seen |= {"backbone.layer.3": streams, "backbone.hidden": [model.norm(each) for each in streams]}
    near = functools.partial(torch.testing.assert_close, rtol=0, atol=5e-4)
    for name, parts in seen.items():
        near(torch.cat(parts).view(GOLDEN[name].shape), GOLDEN[name], msg=lambda text, name=name: f"{name}: {text}")
    near(torch.cat(main), GOLDEN["greedy.main_logits"][:, ANSWERS])


def sampled(count=18):
    return [request_for(PROMPT[n:] + PROMPT[:10], count, name=str(n), seed=n, **SAMPLING) for n in range(3)]


@pytest.fixture(scope="module")
def alone(loaded):
    return [rows_of(make_engine(loaded), each)[0] for each in sampled()]


def test_frames_survive_packing_chunking_preemption_and_resume(loaded, alone):
    engine = make_engine(loaded, blocks=4, max_num_batched_tokens=13, steps_in_flight=2)
    assert rows_of(engine, *sampled()) == alone and engine.scheduler.preemptions
    resumed = request_for(PROMPT + PROMPT[:10], 18, alone[0][:14], seed=0, **SAMPLING)
    assert rows_of(engine, resumed) == [alone[0][14:]]
    assert rows_of(engine, request_for(PROMPT + PROMPT[:10], 2, seed=9, **SAMPLING)) != [alone[0][:2]]


@pytest.mark.parametrize("layout", [{"tensor": 2, "whole_experts": True}, {"bounds": (0, 2, 4)}], ids=str)
def test_ranks_give_the_same_frames(folder, alone, layout):
    with engine_on_ranks(token_stage(folder), weights="packed", max_num_batched_tokens=20, **layout) as engine:
        given = rows_of(engine, request_for(PROMPT, 4), *sampled(4))
    assert given == [rows[:4] for rows in (FRAMES, *alone)]


def test_attention_groups_give_the_same_frames(folder):
    with engines_on_ranks(token_stage(folder), 2, weights="packed", max_num_batched_tokens=20) as engines:
        (outputs,) = drain_groups(engines, [], [request_for(PROMPT, 4)]).values()
    assert [[*each.tokens, *each.codes[0]] for each in outputs] == FRAMES[:4]


def test_only_the_codecs_codes_are_drawn_and_the_end_is_not_a_frame(folder):
    stage = token_stage(folder, [2] + [5] * 9)
    rows, engine = stage.rows, make_engine(load(stage))
    assert rows.prompt([7, [1, 2] * 5]) == ([7, 321], [[0] * 10, [1, 2] * 5])
    requests = [
        Request(str(n), [n], 12, SamplingParams(50.0, seed=n), [rows.end], phases=rows.phases) for n in range(12)
    ]
    answers = rows_of(engine, *requests)
    frames = [rows.frames([row[0] for row in answer], [row[1:] for row in answer]) for answer in answers]
    assert all(frames) and [answer[-1] for answer in answers] == [[300] + [0] * 10] * 12
    assert [len(each) + 1 for each in frames] == list(map(len, answers))
    codes = torch.tensor([frame for each in frames for frame in each])
    assert codes[:, 0].unique().tolist() == [0, 1] and codes[:, 1:].unique().tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("back_end", BACK_ENDS)
def test_the_sampler_drops_the_unlikely_and_turns_a_repeat_into_the_best(back_end):
    def drawn(probabilities, answer, first_of):
        requests = (Request("", [13], 99, SamplingParams(seed=n, **SAMPLING), answer=answer) for n in range(400))
        step = [ScheduledSequence(Sequence(each, 32), 0, len(answer), [0], 1) for each in requests]
        logits = torch.tensor(probabilities).log().repeat(400, 1)
        sampler = Sampler(step, pack(step, 1), kernels_of(back_end), TokenCounts(1, torch.zeros(1)))
        return set(first_of(sampler, logits).values.tolist())

    def token(sampler, logits):
        return sampler.choose(logits, SamplingGroup(list(range(400)), spans_of(5, range(11, 10 + logits.shape[1]))))

    chances = [0.2, 0.25, 0.15, 0.13] + [0.0009] * 300
    assert drawn(chances, [], token) == {5, 11, 12, 13}
    assert drawn(chances, [12] + [400] * 15, token) == {5, 11, 13}
    assert drawn(chances, [12] + [400] * 15 + [5], token) == {11, 12, 13}
    assert drawn([0.0004] * 1999 + [0.0005], [], token) == {2009}
    codes = drawn(chances, [2], lambda sampler, logits: sampler.code(logits, 0))
    assert 2 in codes and max(codes) > 3


@pytest.mark.parametrize(
    "change", [{"codes": [[0] * 10]}, {"codes": [[64] * 10] * 18}, {"codes": None, "answer": [320]}]
)
def test_codes_that_do_not_fit_are_refused(loaded, change):
    with pytest.raises(ValueError, match="needs 10 codes from 0 to 63"):
        make_engine(loaded).add(dataclasses.replace(request_for(PROMPT, 3), **change))


def test_a_code_predictor_that_overflows_ends_the_request(folder):
    model, builder = load(token_stage(folder), "reference", dtype=torch.bfloat16)
    assert rows_of(make_engine((model, builder)), request_for(PROMPT, 1))[0][0][0] == FRAMES[0][0]
    model.predictor.residual[-1].final_layernorm.weight[0] = torch.inf
    (output,) = drain(make_engine((model, builder)), request_for(PROMPT, 3))["a"]
    assert output.finish == "error" and "not finite" in output.error


@pytest.mark.parametrize("setting", [{"vq_feature_placement": "all"}, {"window_size": 8}, {"n_head": 8}], ids=str)
def test_another_tower_is_refused_by_name(tmp_path, setting):
    config = json.loads((DATA / "config.json").read_text())
    config["audio_decoder_config"] |= setting
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(PolystageError, match=f"audio_decoder_config.{next(iter(setting))}"):
        token_stage(tmp_path)


@functools.cache
def real_tensors():
    table = {}
    for pattern, entry in json.loads((DATA / "real-size-tensors.json").read_text()).items():
        numbers = [range(int(last) + 1) for last in re.findall(r"\{0\.\.(\d+)\}", pattern)]
        for name in itertools.starmap(re.sub(r"\{.*?\}", "{}", pattern).format, itertools.product(*numbers)):
            table[name] = StoredTensor(name, getattr(torch, entry["dtype"]), tuple(entry["shape"]), DATA / "absent", 0)
    return table


def test_the_published_tensors_are_all_claimed():
    stage = token_stage(real_config("drama-3"))
    stage.table = real_tensors()
    stage.check()
    assert set(stage.layer_kinds) == {0, 3}


def test_the_real_config_alone_gives_the_real_sizes():
    stage, card = token_stage(real_config("drama-3")), catalogue()["ascend-910b"]
    assert choose_dtype(stage, catalogue()["nvidia-t4"], "float16")[0] == "float32"
    stored = sum(math.prod(each.shape) * each.dtype.itemsize for each in real_tensors().values())
    never_drawn = (252_288 - (252_195 - 248_046) + 9 * (4096 - 1024)) * 2048 * 2
    estimate = MemoryEstimate(stage, card, "bfloat16", "packed")
    held = Footprint.total([estimate.ends(), *estimate.layers()])
    assert round(stored / GIB, 1) == 36.9 and estimate.weight_format == "fp8"
    assert held.weights == pytest.approx(stored - never_drawn, rel=1e-4)
    assert held.block == card.block_size * (10 + 13) * 2 * 2 * 256 * 2
    assert held.slot == 30 * (32 * 128 * 128 * 4 + 3 * 8192 * 2)


def test_a_profile_run_charges_the_code_predictors_layers_as_if_each_had_run(folder, monkeypatch):
    def peak():
        model, builder = token_stage(folder).build(ModelContext(torch.device("meta"), torch.bfloat16))
        return profile_run.profile_run(model, builder, EngineConfig(4096, 2, 64, 16, 1))

    peak()  # a process's first profile run counts one small tensor fewer, so it is not compared
    quick = peak()
    monkeypatch.setattr(profile_run, "_attending_once", lambda pages, *_: pages)
    assert quick == peak() > 63 * 4095 * 4 * 4  # at least one layer's scores
