"""Fish's codec against its authors' outputs."""

import functools
import itertools

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from polystage.models.checkpoint.source import Source
from polystage.models.families.drama import codec_encoder, codec_transformer
from polystage.models.families.drama.codec import codec_stage
from polystage.models.families.drama.codec_config import read_codec
from polystage.models.families.drama.codec_encoder import reference_stage
from polystage.models.weight_builder import ModelContext
from polystage.platforms.errors import PolystageError
from tests.support.plans import real_config
from tests.support.speech_codecs import DRAMA_DATA, loaded, window, write_drama_codec

GOLDEN = load_file(DRAMA_DATA / "codec-golden.safetensors")
close = functools.partial(torch.testing.assert_close, atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return Source.open(str(write_drama_codec(tmp_path_factory.mktemp("drama"))))


@functools.cache
def decoder_of(source, back_end):
    return loaded(codec_stage(source), back_end)


@functools.cache
def encoder_of(source, back_end):
    stage = reference_stage(source)
    return loaded(stage, back_end, stage.encoder)


@pytest.fixture
def decode(source):
    return decoder_of(source, "cpu")


def clip(frames):
    return {"codes": np.random.default_rng(frames).integers(32, size=(frames, 10)).tolist(), "keep": [0, frames]}


@pytest.fixture(params=[("cpu", True), ("reference", False)], ids=["cpu, in pieces", "reference, whole"])
def back_end(request, monkeypatch):
    """The reference clips are too short to be cut up unless the pieces are made small."""
    name, in_pieces = request.param
    if in_pieces:
        monkeypatch.setattr(codec_transformer, "_QUERIES", 4)
        monkeypatch.setattr(codec_encoder, "_INPUTS_AT_ONCE", 7000)
    return name


def test_the_decoder_gives_the_reference_waveform(source, back_end):
    jobs = [{"codes": codes.T.tolist(), "keep": [0, 10]} for codes in GOLDEN["dec.in.codes"]]
    close(torch.stack(decoder_of(source, back_end)(jobs)), GOLDEN["dec.out.wav"][:, 0])


def test_the_encoder_gives_the_reference_codes(source, back_end):
    encoder, samples = encoder_of(source, back_end), GOLDEN["enc.in.wav"].flatten().numpy()
    close(encoder.latents(samples), GOLDEN["enc.quantizer.pre_module"][0].T)
    assert encoder(samples)["codes"].tolist() == GOLDEN["enc.out.codes"][0].T.tolist()


def test_windows_give_the_whole_clip_if_they_know_where_they_are(source, decode):
    stage, job, cuts = codec_stage(source), clip(48), [0, 1, 7, 30, 31, 48]
    jobs = [window(stage, job, first, stop) for first, stop in itertools.pairwise(cuts)]
    # In float32, how Winograd's convolutions round depends on where a window begins.
    exact, builder = stage.build(ModelContext(torch.device("cpu"), torch.float64))
    builder.load()
    whole = exact([job])[0]
    close(torch.cat(exact(jobs)), whole, atol=1e-6)
    close(torch.cat(decode(jobs)), whole.float())
    assert (decode([jobs[-1] | {"offset": 0}])[0] - whole[31 * 2048 :]).abs().max() > 2e-4


def test_a_job_has_the_same_bits_in_any_batch(decode):
    jobs = [clip(frames) for frames in (3, 1, 7)]
    assert all(torch.equal(each, decode([job])[0]) for job, each in zip(jobs, decode(jobs), strict=True))


def test_bad_jobs_are_refused(source, decode):
    with pytest.raises(PolystageError, match="Give 10 for each frame"):
        decode([{"codes": [[0] * 11], "keep": [0, 1]}])
    encode = loaded(reference_stage(source))
    for shape in (0, 30 * 44_100 + 1, (8000, 2)):
        with pytest.raises(PolystageError, match="30 seconds of mono"):
            encode([np.zeros(shape, np.float32)])


def test_the_default_settings_are_the_published_ones(tmp_path):
    default = read_codec(Source.open(str(tmp_path)))
    (tmp_path / "codec-config.yaml").write_text((real_config("drama-3") / "modded_dac_vq.yaml").read_text())
    assert read_codec(Source.open(str(tmp_path))) == default


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("decoder_rates: [8, 8]", "decoder_rates is"),
        ("quantizer: {post_module: {causal: false}}", "quantizer.post_module.causal is false"),
        ("quantizer: {input_dim: 64}", "the encoder gives 1024"),
        ("encoder_dim: 2020-01-01", "encoder_dim is"),
        ("a: [", "cannot be read as YAML"),
        ("- 1", "not a YAML mapping"),
    ],
)
def test_bad_settings_are_refused_by_name(tmp_path, text, message):
    (tmp_path / "codec-config.yaml").write_text(text)
    with pytest.raises(PolystageError, match=message):
        codec_stage(Source.open(str(tmp_path)))
