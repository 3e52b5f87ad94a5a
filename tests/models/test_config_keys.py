"""Every key that the installed transformers acts on, for each of our families, is implemented or refused by name.

A release that brings a new key fails here until the family reads it, config.py lists it, or it is shown to be harmless.
"""

import inspect
import json
import re

import pytest
import torch
import transformers

from polystage.models.registry import FAMILIES, open_model
from polystage.platforms.errors import PolystageError
from tests.support.speech_codecs import WAV2VEC2
from tests.support.tiny import MODELS, edit_json
from tests.support.tiny_vision import QWEN

NO_EFFECT = re.compile(
    r"""
      \w*dropout | init(ializer)?_\w+ | \w*_loss_\w+ | gradient_checkpointing | pretraining_tp  # training
    | router_jitter_noise  # training too
    | output_\w+ | return_dict | use_cache | id2label | label2id | num_labels | problem_type  # other outputs and heads
    | base_model_\w+_plan | chunk_size_feed_forward | fusion_config | tp_(plan|size)  # only speed and memory
    | (torch_)?dtype  # the tensors and --dtype decide
    | (bos|eos|pad|video|\w+_(start|end))_token_id  # the tokenizer and generation_config.json decide
    | (num_)?mtp_\w+ | num_nextn_predict_layers  # drafting
    | model_type | architectures | auto_map | name_or_path | transformers_version  # which class is loaded
    | sub_configs\w* | decoder | generator | text_(encoder|config) | attribute_map  # where sections are looked for
    | ignore_keys_at_rope_validation | is_heterogeneous | num_heads | mlp_layer_types  # only validated
    | gguf_file  # an argument of from_pretrained
    | vision_(aspect_ratio|feature_\w+)  # looked up for every model, and taken only by LLaVA's
    """,
    re.VERBOSE,
)
GEMMA_MARKS = {f"{mark}_token_{kind}" for mark in ("boi", "eoi", "image") for kind in ("id", "index")}
# What is looked up in every config, and means nothing in one that has no attention, or no tokens, of its own.
OUTER = {"head_dim", "rope_parameters"}
TOWER = {"quantization_config", "tie_word_embeddings", "vocab_size"}
AXIAL_TOWER = TOWER | {"partial_rotary_factor"}  # it turns whole heads whatever it says
DERIVED = {"head_dim", "qk_head_dim"}  # transformers works these out from the sizes of latent attention
HARMLESS = {
    ("deepseek_v3", ""): DERIVED,
    ("deepseek_v32", ""): DERIVED,
    ("deepseek_v4", ""): {"expert_dtype"},  # without a quantization_config
    ("glm_moe_dsa", ""): DERIVED,
    ("glm4v", ""): OUTER,
    ("glm4v", "vision_config"): AXIAL_TOWER,
    ("glm4v_moe", ""): OUTER,
    ("glm4v_moe", "vision_config"): AXIAL_TOWER,
    ("idefics3", ""): OUTER,
    ("idefics3", "vision_config"): TOWER | OUTER,
    ("gemma3", ""): OUTER | {"vision_config", "mm_tokens_per_image"} | GEMMA_MARKS,  # it is served as text
    ("qwen3", ""): {"sliding_window"},  # without use_sliding_window
    ("qwen3_moe", ""): {"sliding_window"},
    **{(kind, ""): OUTER for kind, *_ in QWEN.values()},
    **{(kind, "vision_config"): AXIAL_TOWER for kind, *_ in QWEN.values()},
    **{(kind, "text_config"): {"sliding_window"} for kind in ("qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe")},
    ("qwen3_5_moe", "text_config"): {"intermediate_size"},  # no layer is dense
    ("qwen3_5_moe_text", ""): {"intermediate_size"},
    ("qwen3_next", ""): {"intermediate_size"},
}
TINY = {kind: name for name, (kind, _) in reversed(MODELS.items())} | {
    "gemma3": "gemma3-nested",
    "glm4v": "glm",
    "glm4v_moe": "glm-moe",
    "idefics3": "idefics",
}
TINY_QWEN = {kind: name for name, (kind, *_) in QWEN.items()}


def watched(load, inputs, monkeypatch):
    """Load and run a model. Returns its config, and the names that were looked up in each class of config."""
    names, look_up = {}, transformers.PretrainedConfig.__getattribute__

    def watch(config, name):
        names.setdefault(type(config), set()).add(name)
        return look_up(config, name)

    with monkeypatch.context() as patch, torch.no_grad():
        patch.setattr(transformers.PretrainedConfig, "__getattribute__", watch)
        (model := load())(inputs)
    return model.config, names


def keys_of(config, looked_up):
    """Those, and the keys that its class declares, renames or takes from its arguments."""
    sources = [type(config)]
    if "rope_parameters" in vars(config):
        sources += filter(None, [getattr(config, "convert_rope_params_to_dict", None)])
    taken = re.findall(r'kwargs\.(?:get|pop)\(\s*"(\w+)"', "".join(map(inspect.getsource, sources)))
    names = {*vars(config), *config.attribute_map, *config.attribute_map.values(), *taken, *looked_up[type(config)]}
    return {each for each in names if not each.startswith("_") and not callable(getattr(config, each, None))}


def ignored(folder, keys, file="config.json", section=""):
    """The keys that may hold nonsense without the model being refused."""
    original, found = (folder / file).read_text(), set()
    for key in keys:
        values = json.loads(original)
        (values[section] if section else values)[key] = "nonsense"
        (folder / file).write_text(json.dumps(values))
        try:
            open_model(str(folder))
        except PolystageError as error:
            assert key in str(error)
        else:
            found.add(key)
    (folder / file).write_text(original)
    open_model(str(folder))
    return found


def effective(keys):
    return {key for key in keys if not NO_EFFECT.fullmatch(key)}


@pytest.mark.parametrize("kind", [each for each in FAMILIES if each in transformers.CONFIG_MAPPING])
def test_a_family_ignores_nothing_that_transformers_acts_on(editable, monkeypatch, kind):
    folder = editable(TINY[kind]) if kind in TINY else editable(TINY_QWEN[kind], published=False)
    sections = list(transformers.CONFIG_MAPPING[kind].sub_configs)
    loader = transformers.AutoModelForImageTextToText if sections else transformers.AutoModelForCausalLM
    config, names = watched(lambda: loader.from_pretrained(folder), torch.tensor([[1, 2, 3]]), monkeypatch)
    assert "rms_norm_eps" in names[type(config.get_text_config())]
    if not open_model(str(folder)).vision:
        sections = [each for each in sections if each != "vision_config"]
    for section in ("", *sections):
        keys = effective(keys_of(getattr(config, section) if section else config, names))
        assert ignored(folder, keys, section=section) - HARMLESS.get((kind, section), set()) == set(), section


def test_nor_does_wav2vec2(editable, monkeypatch):
    folder = editable("spark")
    config, names = watched(
        lambda: transformers.Wav2Vec2Model.from_pretrained(folder / WAV2VEC2), torch.ones(1, 2000), monkeypatch
    )
    harmless = re.compile(
        r"""mask_\w+ | apply_spec_augment | layerdrop | \w*codevector\w* | contrastive_\w+ | num_negatives  # training
        | (ctc|tdnn|xvector|classifier)_\w+ | use_weighted_layer_sum  # other heads
        | (num_)?adapter_\w+  # without add_adapter
        | num_feat_extract_layers | inputs_to_logits_ratio  # they follow from the convolutions
        """,
        re.VERBOSE,
    )
    keys = {key for key in effective(keys_of(config, names)) if not harmless.fullmatch(key)}
    assert ignored(folder, keys, f"{WAV2VEC2}/config.json") - TOWER - OUTER == set()


def test_nor_does_the_video_denoiser(editable):
    """Helios's other parts are their libraries' own classes, and are given their whole configs."""
    keys = inspect.signature(pytest.importorskip("diffusers").HeliosTransformer3DModel).parameters
    # It applies only with is_amplify_history, which is refused.
    assert ignored(editable("helios"), keys, "transformer/config.json") == {"history_scale_mode"}


@pytest.mark.parametrize(
    ("name", "file", "key"),
    [
        ("llama", "config.json", "configuration_files"),
        ("gpt2", "config.json", "transformers_weights"),
        ("helios", "text_encoder/config.json", "transformers_weights"),
    ],
)
def test_a_key_that_names_other_files_is_refused(editable, name, file, key):
    assert not ignored(editable(name), [key], file)


def change_section(folder, section, drop=(), **changes):
    values = json.loads((folder / "config.json").read_text())[section]
    edit_json(folder / "config.json", **{section: {key: values[key] for key in values if key not in drop} | changes})


@pytest.mark.skipif(int(transformers.__version__.partition(".")[0]) < 5, reason="this transformers lacks these keys")
@pytest.mark.parametrize("rotary", [{"rope_theta": 70}, {"rope_scaling": {"rope_type": "axial", "rope_theta": 70}}])
def test_glm_reads_the_other_spellings_as_transformers_does(editable, rotary):
    folder, replaced = editable("glm"), ["num_heads", "depth", "rope_parameters"]
    change_section(folder, "vision_config", replaced, num_attention_heads=4, num_hidden_layers=5, **rotary)
    change_section(folder, "text_config", tie_word_embeddings=True)
    theirs, (tower, decoder) = transformers.AutoConfig.from_pretrained(folder), open_model(str(folder)).stages.values()
    eyes = theirs.vision_config
    assert (eyes.num_heads, eyes.depth, eyes.rope_parameters["rope_theta"]) == (4, 5, 70) and theirs.tie_word_embeddings
    assert (tower.spec.heads, tower.spec.layers, tower.spec.theta) == (4, 5, 70) and decoder.spec.tied


@pytest.mark.parametrize(
    ("key", "value"),
    [("image_mean", [0.5] * 3), ("do_normalize", False), ("resample", 0), ("merge_size", 4), ("fps", 4)],
)
def test_a_video_processor_that_departs_from_the_pictures_is_refused(editable, key, value):
    folder = editable("glm")
    edit_json(folder / "preprocessor_config.json", image_processor_type="Glm4vImageProcessor")
    usual = {"image_mean": [0.48145466, 0.4578275, 0.40821073], "resample": 3, "merge_size": 2, "fps": 2}
    (file := folder / "video_preprocessor_config.json").write_text(json.dumps(usual))
    open_model(str(folder))
    edit_json(file, **{key: value})
    with pytest.raises(PolystageError, match=f"{file.name}: {key} is"):
        open_model(str(folder))
