"""Each drafter's logits for two draft tokens at every position, against transformers' layers or plain arithmetic."""

import functools
import json
import re
import shutil

import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file

from polystage.models.registry import open_model
from polystage.platforms.collectives import Mesh
from polystage.platforms.errors import PolystageError
from tests.support.draft_logits import ROWS, STEPS, TOKENS, Rank, assert_often_right, check, logits_on, opened, rms_norm
from tests.support.drafters import HIDDEN, MTP, write_draft_model, write_eagle3, write_target, write_with_mtp
from tests.support.logits import expected_logits
from tests.support.modelslim import dynamic
from tests.support.quantized import fp8
from tests.support.thread_ranks import assert_near
from tests.support.tiny import VOCAB, edit_json, edit_tensors, reference, write_model, write_tokenizer

OWN_LAYER = ("mtp", None, None)


@pytest.fixture(scope="module")
def with_mtp(tmp_path_factory):
    return functools.cache(lambda name, **sizes: write_with_mtp(tmp_path_factory.mktemp(name), name, **sizes))


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return write_target(tmp_path_factory.mktemp("target"), num_hidden_layers=7)


@functools.cache
@torch.no_grad()
def expected_of_mtp(folder, name):
    """The join is written out here, and the layer is transformers' own, in a model that has no other."""
    model, block, tensors = reference(folder), reference(folder / "block"), load_file(folder / "model.safetensors")
    names, streams = MTP[name][0], name == "deepseek-v4"
    part = {key: tensors[f"{each}.weight"].float() for key, each in names.items() if key != "block"}
    eps, plus, seen = model.config.rms_norm_eps, name.startswith("qwen"), []
    for each in (model.model, block.model):
        (each.layers[-1] if streams else each.norm).register_forward_hook(lambda _, __, output: seen.append(output))
    logits = [model(TOKENS[None, :ROWS]).logits[0]]
    for ahead in (1, 2):
        embedded = rms_norm(model.model.embed_tokens(TOKENS[None, ahead : ahead + ROWS]), part["enorm"] + plus, eps)
        previous = rms_norm(seen[-1], part["hnorm"] + plus, eps)
        if streams:
            joined = (embedded @ part["e_proj"].T)[:, :, None] + previous @ part["h_proj"].T
        else:
            joined = torch.cat([embedded, previous], -1) @ part["eh_proj"].T
        with block.model.layers[0].register_forward_pre_hook(lambda _, given, x=joined: (x, *given[1:])):
            logits.append(model.lm_head(block.model(TOKENS[None, :ROWS]).last_hidden_state[0]))
    return logits


@pytest.mark.parametrize("name", MTP)
def test_an_mtp_layer_gives_the_reference_logits_with_the_targets_own_tables(with_mtp, name):
    stage, expected = opened(with_mtp(name), OWN_LAYER), expected_of_mtp(with_mtp(name), name)
    model = check(stage, expected).model
    assert model.drafter.embed_tokens is model.embed_tokens and model.drafter.head is model.lm_head
    assert_often_right(*expected[:2])


@pytest.mark.parametrize(
    ("name", "whole_experts"), [("deepseek-v3", True), ("deepseek-v4", True), ("qwen3.5-moe", False)]
)
def test_an_mtp_layer_is_split_like_the_others(with_mtp, name, whole_experts):
    check(opened(with_mtp(name), OWN_LAYER), expected_of_mtp(with_mtp(name), name), 2, whole_experts, cuts=(2,))


def test_an_mtp_layers_experts_are_spread_over_attention_groups(with_mtp):
    folder = with_mtp("deepseek-v3")
    rank = check(opened(folder, OWN_LAYER), expected_of_mtp(folder, "deepseek-v3"), data=2)
    assert rank.model.drafter.has_experts and rank.model.drafter.layer.mlp.experts.down_proj.spec.groups == 8 // 2


@pytest.mark.parametrize(("name", "like"), [("glm-moe", "glm4-moe"), ("qwen3.5-vl", "qwen3.5")])
def test_a_vision_model_has_its_mtp_layer_beside_its_nested_decoder(editable, name, like):
    folder, nested = editable(name), "model.language_model.layers"
    spec = open_model(str(folder)).language.spec
    count, hidden = len(spec.layers), spec.hidden_size
    names = {key: each.replace("model.layers.3", f"{nested}.{count}") for key, each in MTP[like][0].items()}

    def graft(tensors):
        layer = [each for each in sorted(tensors) if re.match(rf"{nested}\.\d\.self_attn", each)][-1].split("self")[0]
        tensors |= {
            key.replace(layer, f"{names['block']}."): each.clone() for key, each in tensors.items() if layer in key
        }
        tensors |= {f"{names[key]}.weight": torch.ones(hidden) for key in ("enorm", "hnorm", "norm")}
        tensors[f"{names['eh_proj']}.weight"] = torch.eye(hidden).repeat(1, 2)

    edit_tensors(folder, graft)
    rank = Rank(opened(folder, OWN_LAYER), Mesh())
    assert rank.model.drafter.axes == 3 and all(each.isfinite().all() for each in logits_on(rank))


@pytest.mark.parametrize("name", ["deepseek-v3", "ernie-moe", "glm4-moe"])
@torch.no_grad()
def test_transformers_own_mtp_model_reads_the_same_names_to_the_same_logits(with_mtp, name):
    if not hasattr(transformers.modeling_layers, "MtpModel"):
        pytest.skip("this transformers lacks MtpModel")
    model = reference(with_mtp(name))
    model._keys_to_ignore_on_load_unexpected = ["mtp", r"layers\.3\."]  # it knows only the published models' depths
    theirs = transformers.modeling_layers.MtpModel.from_pretrained(model).float()
    hidden = model.model(TOKENS[None, :ROWS]).last_hidden_state
    hidden = theirs.forward_layer(0, hidden, torch.arange(ROWS)[None], None, input_ids=TOKENS[None, 1 : 1 + ROWS])
    assert_near(model.lm_head(hidden[0]), expected_of_mtp(with_mtp(name), name)[1])


@pytest.mark.parametrize("apart", [False, True])
def test_ernies_paddle_layout_has_its_mtp_layer_with_the_rest_or_in_a_subfolder(with_mtp, tmp_path, apart):
    folder = shutil.copytree(with_mtp("ernie-moe"), tmp_path / "paddle")

    def to_paddle(tensors):
        for whole, parts in (("qkv", ("q", "k", "v")), ("up_gate", ("gate", "up"))):
            for first in [each for each in tensors if each.endswith(f".{parts[0]}_proj.weight")]:
                module = first.removesuffix(f"{parts[0]}_proj.weight")
                tensors[f"{module}{whole}_proj.weight"] = torch.cat(
                    [tensors.pop(f"{module}{each}_proj.weight") for each in parts]
                )
        for key in list(tensors):
            each = tensors.pop(key)
            tensors[re.sub(r"^model\.", "ernie.", key)] = each.T if re.search(r"_proj|gate\.w|lm_head", key) else each
        if apart:
            (folder / "mtp").mkdir()
            moved = {key: tensors.pop(key).contiguous() for key in list(tensors) if "mtp_" in key}
            save_file(moved, folder / "mtp" / "model.safetensors")

    edit_tensors(folder, to_paddle)
    stage = opened(folder, OWN_LAYER)
    check(stage, expected_of_mtp(with_mtp("ernie-moe"), "ernie-moe"), ranks=2)
    assert stage.drafter.origin == OWN_LAYER


def test_an_mtp_layer_in_fp8_beside_a_float_projection(with_mtp, tmp_path):
    packed, exact = (shutil.copytree(with_mtp("deepseek-v3"), tmp_path / each) for each in ("packed", "exact"))
    values = {}

    def quantize(tensors):
        for key in [each for each in tensors if re.search(r"layers\.3\.(self_attn|mlp).*_proj", each)]:
            stored, values[key.replace(".3.", ".0.", 1)] = fp8(tensors.pop(key).float())
            tensors |= {key.removesuffix("weight") + name: each for name, each in stored.items()}

    edit_tensors(packed, quantize)
    edit_json(packed / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]})
    edit_tensors(exact / "block", lambda tensors: tensors.update(values))
    edit_json(exact / "block" / "config.json", ["torch_dtype"], dtype="float32")
    check(opened(packed, OWN_LAYER), expected_of_mtp(exact, "deepseek-v3"))


def as_modelslim(folder, tensors, **description):
    """One matrix is quantised, to the same values. The others stay floats, as an export may leave them."""
    name = "model.layers.0.mlp.up_proj.weight"
    kind, stored, _ = dynamic(tensors[name].float(), None)
    tensors |= {name.removesuffix("weight") + key: each for key, each in stored.items()}
    (folder / "model.safetensors").unlink()
    (folder / "quant_model_description.json").write_text(json.dumps({name: kind} | description))
    save_file({key: each.contiguous() for key, each in tensors.items()}, folder / "quant_model_weights.safetensors")


def without_first_feed_forward(source, folder):
    """So that quantising it changes nothing."""
    edit_tensors(shutil.copytree(source, folder), lambda each: each["model.layers.0.mlp.down_proj.weight"].zero_())
    return folder


def test_modelslim_folds_the_last_norms_into_the_heads_and_gives_one_back_in_rot(with_mtp, tmp_path):
    plain = without_first_feed_forward(with_mtp("glm-5"), tmp_path / "plain")
    folder, tensors = shutil.copytree(plain, tmp_path / "export"), load_file(plain / "model.safetensors")
    tensors["rot.weight"] = torch.diag(tensors["model.norm.weight"].float())
    for norm, head in (("model.norm", "lm_head"), (f"{(own := 'model.layers.3.shared_head')}.norm", f"{own}.head")):
        tensors[f"{head}.weight"] = tensors[f"{head}.weight"].float() * tensors[f"{norm}.weight"]
        tensors[f"{norm}.weight"] = torch.ones(HIDDEN)
    as_modelslim(folder, tensors, is_rot_used=True)
    rank = Rank(opened(folder, OWN_LAYER), Mesh())
    # A second pass takes the layer's own output, whose norm no matrix gives back.
    for actual, wanted in zip(logits_on(rank)[:2], expected_of_mtp(plain, "glm-5"), strict=False):
        assert_near(actual, wanted)
    assert rank.model.drafter.embed_tokens is rank.model.embed_tokens


@torch.no_grad()
def expected_of_eagle3(target, head, aux_layers=(2, 3, 4), layers=1, **settings):
    pickle = head / "pytorch_model.bin"
    tensors = torch.load(pickle) if pickle.exists() else load_file(head / "model.safetensors")
    w = {key.replace("midlayer", "layers.0").removesuffix(".weight"): each.double() for key, each in tensors.items()}
    model, seen = reference(target), []
    model.model.norm.register_forward_pre_hook(lambda _, given: seen.append(given[0]))
    output = model(TOKENS[None, :ROWS], output_hidden_states=True)
    states = [(*output.hidden_states[:-1], *seen)[each][0].double() for each in aux_layers]
    angles = (torch.arange(ROWS)[:, None] * 900.0 ** (-torch.arange(8) / 8)).repeat(1, 2).double()

    def norm(x, name):
        return rms_norm(x, w[name], 1e-6) if name in w else x

    def layer(stream, x, name):
        q, k, v = ((x @ w[f"{name}.self_attn.{each}_proj"].T).view(ROWS, 4, 16).transpose(0, 1) for each in "qkv")
        q, k = norm(q, f"{name}.self_attn.q_norm"), norm(k, f"{name}.self_attn.k_norm")
        q, k = (y * angles.cos() + torch.cat([-y[..., 8:], y[..., :8]], -1) * angles.sin() for y in (q, k))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(0, 1).flatten(1)
        stream = stream + mixed @ w[f"{name}.self_attn.o_proj"].T
        gate, up = (
            norm(stream, f"{name}.post_attention_layernorm") @ w[f"{name}.mlp.{each}_proj"].T for each in ("gate", "up")
        )
        return stream + (F.silu(gate) * up) @ w[f"{name}.mlp.down_proj"].T

    state = norm(torch.cat([norm(x, f"fc_norm.{n}") for n, x in enumerate(states)], 1), "input_norm") @ w["fc"].T
    logits, table = [output.logits[0]], w.get("embed_tokens", model.model.embed_tokens.weight.double())
    for ahead in (1, 2):
        normed = norm(state, "layers.0.hidden_norm")
        joined = torch.cat([norm(table[TOKENS[ahead : ahead + ROWS]], "layers.0.input_layernorm"), normed], 1)
        state = layer(normed if settings.get("norm_before_residual") else state, joined, "layers.0")
        for number in range(1, layers):
            state = layer(state, norm(state, f"layers.{number}.input_layernorm"), f"layers.{number}")
        logits.append(torch.full((ROWS, VOCAB), -torch.inf, dtype=torch.float64))
        logits[-1][:, tensors["t2d"]] = norm(state, "norm") @ w["lm_head"].T
        state = norm(state, "norm") if settings.get("norm_output") else state
    return logits


@pytest.mark.parametrize(
    ("speculators", "settings", "layout"),
    [
        (False, {}, {}),
        (False, {"aux_layers": [1, 4], "norm_before_fc": True}, {"ranks": 2, "cuts": (3, 4)}),
        (True, {"family": "qwen3", "norm_before_residual": True}, {}),
        (
            True,
            {"aux_layers": [1, 3, 7], "layers": 2, "fc_norm": True, "norm_output": True, "norm_before_residual": False},
            {"cuts": (2,)},
        ),
    ],
)
def test_an_eagle3_head_gives_the_reference_logits(target, tmp_path, speculators, settings, layout):
    head = write_eagle3(tmp_path, target, speculators, **settings)
    expected = expected_of_eagle3(target, head, **settings)
    model = check(opened(target, ("auto", head)), expected, **layout).model
    assert model.drafter.embed_tokens is model.embed_tokens
    assert_often_right(*expected[:2])


def test_an_eagle3_head_takes_states_from_between_layers_that_share_an_indexer(with_mtp, tmp_path):
    head = write_eagle3(tmp_path, with_mtp("glm-5"))
    check(opened(with_mtp("glm-5"), ("auto", head)), expected_of_eagle3(with_mtp("glm-5"), head, (0, 1, 2)))


def test_an_eagle3_head_keeps_an_embedding_that_is_not_the_targets(target, tmp_path):
    head = write_eagle3(tmp_path, target, speculators=True, norm_before_residual=False)
    edit_tensors(head, lambda tensors: tensors["embed_tokens.weight"].neg_())
    check(opened(target, ("eagle3", head)), expected_of_eagle3(target, head))


def test_an_eagle3_head_undoes_quarot(target, tmp_path):
    plain = without_first_feed_forward(target, tmp_path / "plain")
    head, folder = write_eagle3(tmp_path / "head", plain), shutil.copytree(plain, tmp_path / "export")
    turn = torch.linalg.qr(torch.randn(HIDDEN, HIDDEN, generator=torch.Generator().manual_seed(0))).Q.contiguous()
    given = {key: each.float() for key, each in load_file(plain / "model.safetensors").items()}
    tensors = {}
    for key, each in given.items():
        inner = re.sub(r"self_attn\.[qkv]_proj", "input_layernorm", key).replace("lm_head", "model.norm")
        norm = re.sub(r"mlp\.(gate|up)_proj", "post_attention_layernorm", inner)
        if "norm" in key:
            tensors[key] = torch.ones(HIDDEN)
        elif "embed" in key or norm != key:
            tensors[key] = (each * given[norm] if norm != key else each) @ turn
        else:
            tensors[key] = turn.T @ each
    (folder / "optional").mkdir()
    save_file({"global_rotation": turn}, folder / "optional" / "quarot.safetensors")
    as_modelslim(
        folder, tensors, optional={"quarot": {"rotation_map": {"global_rotation": "optional/quarot.safetensors"}}}
    )
    check(opened(folder, ("eagle3", head)), expected_of_eagle3(plain, head), ranks=2)


@pytest.mark.parametrize(
    ("name", "sizes", "layout"),
    [
        ("granite", {"vocab_size": VOCAB + 9}, {"ranks": 2, "whole_experts": True, "cuts": (1,)}),
        ("mistral", {"vocab_size": VOCAB - 2, "num_attention_heads": 3, "num_key_value_heads": 1}, {"ranks": 2}),
    ],
)
def test_a_draft_model_of_another_family_vocabulary_size_or_head_count(tiny, tmp_path, name, sizes, layout):
    draft = write_model(tmp_path, name, **sizes)
    ours, theirs = (expected_logits(each, [TOKENS[:ROWS].tolist()]) for each in (tiny("llama"), draft))
    check(opened(tiny("llama"), ("auto", draft)), [ours, F.pad(theirs, (0, 2), value=-torch.inf)[:, :VOCAB]], **layout)


def test_the_transformers_backend_drafts_and_is_drafted_for(tiny):
    folders = tiny("cohere"), tiny("gpt2")
    check(
        opened(folders[0], ("auto", folders[1])), [expected_logits(each, [TOKENS[:ROWS].tolist()]) for each in folders]
    )


def test_a_draft_model_runs_beyond_its_context_and_on_tokens_that_it_lacks(tiny, tmp_path):
    draft = write_model(tmp_path, "llama", vocab_size=VOCAB - 2, max_position_embeddings=9)
    rank = Rank(opened(tiny("llama"), ("draft_model", draft)), Mesh())
    drafter, batch = rank.model.drafter, rank.batch(STEPS[0])
    batch.tokens[-1] = VOCAB - 1
    logits = drafter.logits(drafter.forward(batch, drafter.embed(batch)))[:, :-2]
    assert drafter.context == 9 and logits.isfinite().all()
    assert_near(logits[:9], expected_logits(draft, [TOKENS[:9].tolist()]))


def test_what_cannot_draft_is_refused_by_name(tiny, target, with_mtp, tmp_path):
    def refusal(folder, *drafter):
        with pytest.raises(PolystageError) as error:
            Rank(opened(folder, drafter), Mesh())
        return str(error.value)

    assert "has no MTP layer that" in refusal(tiny("llama"), *OWN_LAYER)
    assert "has no MTP layer: model.layers.3.enorm is missing" in refusal(tiny("deepseek-v3"), *OWN_LAYER)
    extra = shutil.copytree(with_mtp("ernie-moe"), tmp_path / "extra")
    edit_tensors(extra, lambda tensors: tensors.update({"model.mtp_block.0.mlp.gate.weight": torch.ones(4)}))
    assert "unexpected tensor model.mtp_block.0.mlp.gate.weight" in refusal(extra, *OWN_LAYER)

    assert "recurrent layers" in refusal(target, "auto", with_mtp("qwen3.5"))
    draft = write_draft_model(tmp_path / "draft", target)
    write_tokenizer(draft, more=["<|tool|>"])
    opened(target, ("auto", draft))
    described = json.loads((draft / "tokenizer.json").read_text())
    described["model"]["vocab"] |= {"!": 1, '"': 0}
    (draft / "tokenizer.json").write_text(json.dumps(described))
    assert "its token 0 is '\"', not '!'" in refusal(target, "auto", draft)

    head = write_eagle3(tmp_path / "head", target, speculators=True, aux_layers=[1, 2, 6])
    assert "is an EAGLE-3 head" in refusal(target, "draft_model", head)
    assert "inputs of layers [1, 2, 6], but there are 3" in refusal(tiny("llama"), "auto", head)
    assert "hidden states of 64, not 96" in refusal(tiny("qwen2-wide"), "auto", head)
    assert "cannot give an EAGLE-3 head" in refusal(with_mtp("deepseek-v4"), "auto", head)
    edit_tensors(head, lambda tensors: tensors["d2t"].add_(1))
    assert "d2t leads outside" in refusal(target, "auto", head)
