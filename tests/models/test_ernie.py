"""ERNIE 4.5 from Paddle's checkpoints, against transformers on the same values, and at its real sizes."""

from pathlib import Path

import pytest
import sentencepiece
import torch

from polystage.models.registry import open_model
from polystage.models.text import Text
from polystage.platforms.collectives import Group, Mesh
from polystage.platforms.errors import PolystageError
from polystage.platforms.reference.matrix import Matrix
from tests.support.engines import BACK_ENDS
from tests.support.ernie import ADDED, PIECES, write_paddle
from tests.support.logits import expected_logits
from tests.support.thread_ranks import PROMPTS, STEPS, assert_near, load_ranks, logits_of, profile_ranks
from tests.support.tiny import edit_json

ROOT = Path(__file__).parents[2]
CONFIGS = ROOT.parent / "shared" / "reference" / "configs"
real_configs = pytest.mark.skipif(not CONFIGS.is_dir(), reason="the real-size configs are not beside this checkout")


@pytest.fixture(scope="module")
def fp8(tmp_path_factory):
    paddle, exact = write_paddle(tmp_path_factory.mktemp("ernie"))
    return paddle, expected_logits(exact, PROMPTS)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("name", ["ernie", "ernie-moe"])
def test_unquantised_paddle_checkpoints(tmp_path, name, tied):
    paddle, exact = write_paddle(tmp_path, name, quantized=False, tie_word_embeddings=tied, use_bias=False)
    assert_near(logits_of(load_ranks(paddle, "cpu", "expanded", ranks=2)), expected_logits(exact, PROMPTS))


@pytest.mark.parametrize("back_end", BACK_ENDS)
@pytest.mark.parametrize("weights", ["expanded", "packed"])
@pytest.mark.parametrize(("ranks", "whole_experts"), [(1, False), (4, False), (4, True)])
def test_fp8_in_every_layout(fp8, back_end, weights, ranks, whole_experts):
    loaded = load_ranks(fp8[0], back_end, weights, ranks, whole_experts)
    assert_near(logits_of(loaded), fp8[1])
    builder = loaded[0][1]
    assert builder.weight_format == ("fp8" if weights == "packed" else "float32")
    if ranks > 1:  # one for the embedding and two for each layer, shared experts or not
        assert builder.ctx.mesh.tensor.reductions == len(STEPS) * (1 + 2 * 3)


def test_the_router_stays_in_float32(fp8):
    ((model, _),) = loaded = load_ranks(fp8[0], "reference", "int8", dtype=torch.float16)
    assert model.layers[1].mlp.gate.format == "float32"
    assert (logits_of(loaded) - fp8[1]).abs().median() < 0.03


def test_both_spellings_of_the_expert_keys(editable):
    folder = editable("ernie-moe")
    spec = open_model(str(folder)).stages["language"].spec
    edit_json(folder / "config.json", ["moe_num_experts", "moe_k"], num_experts=6, num_experts_per_tok=2)
    assert open_model(str(folder)).stages["language"].spec == spec


@pytest.mark.parametrize("change", [{"use_bias": True}, {"moe_gate_act": "sigmoid"}, {"use_rmsnorm": False}], ids=str)
def test_other_mathematics_is_refused(editable, change):
    folder = editable("ernie-moe")
    edit_json(folder / "config.json", **change)
    with pytest.raises(PolystageError, match=next(iter(change))):
        open_model(str(folder))


def test_the_tokenizer_is_sentence_piece_with_added_tokens(fp8):
    text = Text(open_model(str(fp8[0])).source)
    pieces = sentencepiece.SentencePieceProcessor(model_file=str(fp8[0] / "tokenizer.model"))
    opening, closing = ADDED.values()
    words = "  the 你好 🦊\n\nfox "
    assert text.encode(words) == pieces.encode(words)
    turns = [("user", words), ("assistant", "dog"), ("user", "what?")]
    messages = [{"role": role, "content": content} for role, content in turns]
    tokens = text.encode(text.render(messages, {"add_generation_prompt": True}), False)
    first, second = f"User: {words}\nAssistant: dog", "User: what?\nAssistant: "
    assert tokens == [opening, *pieces.encode(first), closing, *pieces.encode(second)]
    assert text.decode([*tokens, PIECES + 9, 2]) == f"<|begin_of_sentence|>{first}<|end_of_sentence|>{second}</s>"
    assert text.end_tokens == [2] and {1, 2, opening, closing} <= text.special_tokens


@real_configs
@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("0.3B-PT", 360_748_032),
        ("21B-A3B-Paddle", 21_825_437_888),
        ("300B-A47B-Paddle", 299_484_163_264),
        ("300B-A47B-FP8-Paddle", 299_484_163_264),
    ],
)
def test_real_parameter_counts(name, parameters):
    values = [each.value for each in profile_ranks(CONFIGS / f"ERNIE-4.5-{name}", "expanded")[1].parameters]
    assert sum((each.data if isinstance(each, Matrix) else each).numel() for each in values) == parameters


@real_configs
@pytest.mark.parametrize(("ranks", "weights", "gib"), [(4, "packed", 70.2), (8, "expanded", 69.8)])
def test_a_rank_of_the_real_fp8_model(ranks, weights, gib):
    folder = CONFIGS / "ERNIE-4.5-300B-A47B-FP8-Paddle"
    _, builder = profile_ranks(folder, weights, mesh=Mesh(Group(0, ranks)))
    assert open_model(str(folder)).stages["language"].packing == "fp8"
    assert builder.nbytes / 2**30 == pytest.approx(gib, abs=0.1)
    assert builder.load_overhead <= 256 << 20
