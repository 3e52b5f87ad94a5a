"""BiCodec against its authors' outputs, and wav2vec2 against transformers."""

import functools
import itertools
import json
import shutil

import numpy as np
import pytest
import torch
import transformers
import yaml
from safetensors.torch import load_file, save_file

from polystage.models.checkpoint.source import Source
from polystage.models.families.spark.audio_features import level, mel_filters, mel_spectrogram
from polystage.models.families.spark.codec import codec_stage
from polystage.models.families.spark.codec_encoder import reference_stage
from polystage.models.layers.receptive_field import run
from polystage.platforms.errors import PolystageError
from tests.support.engines import BACK_ENDS
from tests.support.speech_codecs import SPARK_DATA, TINY_WAV2VEC2, WAV2VEC2, loaded, window, write_spark_codec

GOLDEN = load_file(SPARK_DATA / "golden.safetensors")
close = functools.partial(torch.testing.assert_close, atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return Source.open(str(write_spark_codec(tmp_path_factory.mktemp("spark"))))


@pytest.fixture(scope="module")
def decode(source):
    return loaded(codec_stage(source))


@pytest.fixture(scope="module", params=BACK_ENDS)
def tokenizer(source, request):
    stage = reference_stage(source)
    return loaded(stage, request.param, stage.encoder)


@pytest.fixture
def copy(source, tmp_path):
    return Source.open(str(shutil.copytree(source.folder, tmp_path / "copy")))


def clip(frames, seed=0):
    random = np.random.default_rng(seed)
    ids = {"semantic": random.integers(8192, size=frames).tolist(), "voice": random.integers(4096, size=32).tolist()}
    return ids | {"keep": [0, frames]}


def recording(count, scale=0.3):
    return (scale * np.random.default_rng(count).standard_normal(count)).astype(np.float32)


@pytest.mark.parametrize("back_end", BACK_ENDS)
def test_the_decoder_gives_the_reference_waveform(source, back_end):
    pairs = zip(GOLDEN["detok.in.semantic_ids"].tolist(), GOLDEN["detok.in.global_ids"][:, 0].tolist(), strict=True)
    jobs = [{"semantic": semantic, "voice": voice, "keep": [0, 21]} for semantic, voice in pairs]
    close(torch.stack(loaded(codec_stage(source), back_end)(jobs)), GOLDEN["detok.out.wav"][:, 0])


@pytest.mark.parametrize("item", [0, 1])
def test_the_tokenizer_gives_the_reference_ids(source, tokenizer, item):
    golden = {name: each[item] for name, each in GOLDEN.items()}
    encoded = run(tokenizer.encoder, golden["tok.in.features"])
    close(encoded, golden["tok.encoder"].T)
    assert tokenizer.quantizer(encoded).tolist() == golden["tok.out.semantic_ids"].tolist()
    spec = codec_stage(source).spec.mel
    mel = mel_spectrogram(golden["tok.in.ref_wav"], spec)
    close(mel_filters(spec), GOLDEN["mel.filterbank"], atol=1e-6)
    close(mel, golden["tok.mel_transformer"].T)
    close(tokenizer.speaker_encoder.unrounded(mel), golden["tok.speaker_encoder.quantizer.project_in"])
    assert tokenizer.speaker_encoder(mel).tolist() == golden["tok.out.global_ids"][0].tolist()


@pytest.fixture(scope="module")
def their_wav2vec2(source):
    model = transformers.Wav2Vec2Model(transformers.Wav2Vec2Config.from_dict(TINY_WAV2VEC2)).eval()
    tensors = torch.load(source.folder / WAV2VEC2 / "pytorch_model.bin", weights_only=True)
    own = {name.removeprefix("wav2vec2."): each for name, each in tensors.items() if name.startswith("wav2vec2.")}
    model.load_state_dict(own)
    return model


@torch.no_grad()
def their_features(model, samples):
    values = transformers.Wav2Vec2FeatureExtractor()(samples, sampling_rate=16_000, return_tensors="pt").input_values
    states = model(values, output_hidden_states=True).hidden_states
    return (states[11] + states[14] + states[16])[0] / 3


@pytest.mark.parametrize("count", [1600, 20_333])
def test_wav2vec2_gives_transformers_states(tokenizer, their_wav2vec2, count):
    samples = recording(count) + 0.1
    close(tokenizer.wav2vec2(torch.from_numpy(samples)), their_features(their_wav2vec2, samples))


def test_wav2vec2_loads_as_transformers_saves_it_today(copy, their_wav2vec2):
    (copy.folder / WAV2VEC2 / "pytorch_model.bin").unlink()
    assert "encoder.pos_conv_embed.conv.parametrizations.weight.original0" in their_wav2vec2.state_dict()
    save_file(their_wav2vec2.state_dict(), copy.folder / WAV2VEC2 / "model.safetensors")
    stage, samples = reference_stage(copy), recording(2000)
    stage.check()
    ours = loaded(stage, part=stage.encoder).wav2vec2(torch.from_numpy(samples))
    close(ours, their_features(their_wav2vec2, samples))


@pytest.mark.parametrize("tokenizer", ["cpu"], indirect=True)
def test_a_recording_is_levelled_and_repeated_for_its_voice(source, tokenizer, their_wav2vec2):
    samples = recording(7000, 0.02)
    levelled, result = level(samples), tokenizer(samples)
    mel = mel_spectrogram(torch.from_numpy(levelled).repeat(14)[:96_000], codec_stage(source).spec.mel)
    assert result["voice"].tolist() == tokenizer.speaker_encoder(mel).tolist()
    semantic = tokenizer.quantizer(run(tokenizer.encoder, their_features(their_wav2vec2, levelled)))
    assert result["semantic"].tolist() == semantic.tolist() and len(semantic) == 21


@pytest.mark.parametrize(
    ("samples", "gain"),
    [
        ([0.5] * 100, 0.4),
        ([0.05] * 100, 2 * 4),  # the second gain comes from the magnitudes before the first
        ([0.0125] * 100, 8 * 10),
        ([4.0] * 100, 0.1),
        ([0.005] * 100, 20),
        ([0.0005] * 100, 100),
        ([0.5] * 10 + [0] * 90, 1),
        ([0.04] * 199 + [-0.5], 2),
        ([0.1] * 90 + [0.4] * 9 + [0.9], 0.5),
    ],
)
def test_levelling(samples, gain):
    np.testing.assert_allclose(level(np.array(samples, np.float32)), np.array(samples) * gain, rtol=1e-5)


def test_windows_give_the_whole_clip(source, decode):
    stage, job, cuts = codec_stage(source), clip(130), [0, 1, 7, 50, 51, 85, 129, 130]
    parts = decode([window(stage, job, first, stop) for first, stop in itertools.pairwise(cuts)])
    close(torch.cat(parts), decode([job])[0], atol=2e-5)


def test_a_job_has_the_same_bits_in_any_batch(decode):
    jobs = [clip(frames, frames) for frames in (9, 1, 30)]
    assert all(torch.equal(each, decode([job])[0]) for job, each in zip(jobs, decode(jobs), strict=True))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"keep": [3, 3]}, "keep is 3 to 3"),
        ({"keep": [0, 6]}, "of the 5 frames"),
        ({"semantic": [0] * 300, "keep": [0, 257]}, "1 to 256"),
        ({"semantic": [0, 1, 8192, 3, 4]}, "semantic id is outside"),
        ({"voice": [-1] * 32}, "voice id is outside"),
        ({"voice": [0] * 31}, "has 31 ids"),
    ],
)
def test_a_bad_job_is_refused(decode, change, message):
    with pytest.raises(PolystageError, match=message):
        decode([clip(5) | change])


@pytest.mark.parametrize(
    ("section", "key", "value"),
    [
        ("prenet", "sample_ratios", [2, 1]),
        ("prenet", "use_tanh_at_final", True),
        ("decoder", "kernel_sizes", [16, 10, 8, 4]),
        ("speaker_encoder", "fsq_levels", [8, 5, 5]),
        ("quantizer", "codebook_size", "many"),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(copy, section, key, value):
    config = yaml.safe_load((path := copy.folder / "BiCodec/config.yaml").read_text())
    config["audio_tokenizer"][section][key] = value
    path.write_text(yaml.safe_dump(config))
    with pytest.raises(PolystageError, match=rf"BiCodec/config.yaml: audio_tokenizer.{section}.{key} is"):
        codec_stage(copy)


def test_the_other_wav2vec2_layout_is_refused(copy):
    (copy.folder / WAV2VEC2 / "config.json").write_text(json.dumps(TINY_WAV2VEC2 | {"feat_extract_norm": "group"}))
    with pytest.raises(PolystageError, match='feat_extract_norm is "group"'):
        reference_stage(copy)


def test_only_cloning_needs_wav2vec2s_weights(copy):
    (copy.folder / WAV2VEC2 / "pytorch_model.bin").unlink()
    codec_stage(copy).fetch()
    with pytest.raises(PolystageError, match=f"lacks {WAV2VEC2}/pytorch_model.bin"):
        reference_stage(copy).fetch()
