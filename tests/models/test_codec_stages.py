"""What all four of the speech models' batch stages promise."""

import json
import re
import struct
from dataclasses import replace

import pytest
import torch

from polystage.models.checkpoint.source import Source
from polystage.models.families.drama import codec as drama_codec
from polystage.models.families.drama import codec_encoder as drama_reference
from polystage.models.families.spark import codec as spark_codec
from polystage.models.families.spark import codec_encoder as spark_reference
from polystage.models.stage import FrameLimits
from polystage.models.weight_builder import ModelContext
from polystage.platforms.errors import PolystageError
from tests.support import speech_codecs as codecs
from tests.support.engines import kernels_of
from tests.support.plans import real_config
from tests.support.simulated import Rank

STAGES = {
    "spark codec": spark_codec.codec_stage,
    "spark reference": spark_reference.reference_stage,
    "drama codec": drama_codec.codec_stage,
    "drama reference": drama_reference.reference_stage,
}
META = torch.device("meta")


def write_both(folder):
    return codecs.write_drama_codec(codecs.write_spark_codec(folder))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return Source.open(str(write_both(tmp_path_factory.mktemp("codecs"))))


def write_hollow(path, shapes):
    """A checkpoint with these tensors, in a sparse file or as views of one number."""
    if path.suffix != ".safetensors":
        return torch.save({name: torch.zeros(()).expand(shape) for name, shape in shapes.items()}, path)
    header, end = {}, 0
    for name, shape in shapes.items():
        header[name] = {
            "dtype": "F32",
            "shape": shape,
            "data_offsets": [end, end := end + 4 * torch.Size(shape).numel()],
        }
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text := json.dumps(header).encode())) + text)
        return file.truncate(file.tell() + end)


@pytest.mark.parametrize("name", STAGES)
def test_the_published_tensors_are_those_that_the_configs_alone_predict(tmp_path, name):
    if name.startswith("spark"):
        codecs.copy_spark_configs(tmp_path, real_config("Spark-TTS-0.5B"))
    source, ctx = Source.open(str(tmp_path)), ModelContext(META, torch.float32)
    bare = STAGES[name](source)
    assert bare.table is None
    if name.startswith("spark"):
        listed = codecs.listed_shapes(codecs.SPARK_DATA / "real-size-tensors.json")
        write_hollow(tmp_path / "BiCodec/model.safetensors", listed)
        features = source.within(codecs.WAV2VEC2)
        write_hollow(features.folder / "pytorch_model.bin", codecs.wav2vec2_shapes(features.json("config.json")))
    else:
        write_hollow(tmp_path / "codec.pth", codecs.listed_shapes(codecs.DRAMA_DATA / "codec-real-size-tensors.json"))
    stage = STAGES[name](source)
    stage.check()
    assert stage.table and stage.build(ctx)[1].nbytes == bare.build(ctx)[1].nbytes
    if name.endswith("codec"):
        published = (16_000, 320, (67, 67)) if name == "spark codec" else (44_100, 2048, (8 * 127 + 10, 0))
        assert (stage.sample_rate, stage.hop, stage.context) == published


@pytest.mark.parametrize("name", ["spark codec", "drama codec"])
def test_the_context_is_exactly_the_frames_that_matter(source, name, monkeypatch):
    """One frame's vector is made NaN, which spoils every sample that depends on it however slightly."""
    monkeypatch.setattr("polystage.models.families.drama.codec_transformer._QUERIES", 1)  # a mask would spread it
    stage = STAGES[name](source)
    decoder, (left, right) = codecs.loaded(stage, "reference", stage.decoder), stage.context
    job = stage.dummy_frames(count := left + right + 5)
    job[stage.frames][right + 2] = 1 if name == "spark codec" else [1] * 10
    (decoder.quantizer if name == "spark codec" else decoder.codebooks[0]).codebook[1] = torch.nan
    spoiled = decoder(job, range(count)).view(count, -1).isnan().any(1)
    assert spoiled.nonzero().flatten().tolist() == list(range(2, count - 2))


@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("spark codec", [(256 * 320,)]),
        ("spark reference", [(1499,), (32,)]),
        ("drama codec", [(256 * 2048,)]),
        ("drama reference", [(646, 10)]),
    ],
)
def test_the_largest_job_runs_without_values(source, name, shapes):
    stage = STAGES[name](source)
    model, builder = stage.build(ModelContext(META, torch.float32, kernels_of("cpu"), weights="int4"))
    (result,) = model([stage.dummy_inputs(FrameLimits())])
    assert [each.shape for each in (result.values() if isinstance(result, dict) else [result])] == shapes
    assert {each.stored for each in builder.forms} == {torch.float32}


def test_a_card_gives_the_cpus_results(source):
    rank = Rank("ascend-910b", "0", "0")
    try:
        misses = rank(f"""
            import numpy as np
            from polystage.models.checkpoint.source import Source
            from polystage.models.families.drama import codec as a, codec_encoder as b
            from polystage.models.families.spark import codec_encoder as d
            from polystage.models.families.spark import codec as c
            from polystage.models.weight_builder import ModelContext
            from polystage.platforms.kernels import Kernels

            misses, samples = [], np.random.default_rng(0).uniform(-1, 1, 5000).astype(np.float32)
            for make in (a.codec_stage, b.reference_stage, c.codec_stage, d.reference_stage):
                stage, results = make(Source.open({source.name!r})), []
                for place, kernels in ((device, platform.kernels(card)), (torch.device("cpu"), Kernels())):
                    model, builder = stage.build(ModelContext(place, torch.float32, kernels))
                    builder.load()
                    reads = node.host_reads
                    with torch.inference_mode():
                        (out,) = model([stage.dummy_inputs(None) if stage.name == "codec" else samples])
                    assert node.host_reads == reads
                    results.append(torch.cat([each.cpu() for each in (out.values() if type(out) is dict else [out])]))
                misses.append(float((results[0] - results[1]).abs().max()))
            misses
        """)
    finally:
        rank.close()
    assert len(misses) == 4 and max(misses) < 1e-5


@pytest.mark.parametrize(
    ("name", "other", "tensor"),
    [
        ("spark codec", "spark reference", "decoder.model.1.block.1.weight_g"),
        ("spark reference", "spark codec", "wav2vec2.encoder.layers.1.layer_norm.bias"),
        ("drama codec", "drama reference", "decoder.model.0.conv.parametrizations.weight.original1"),
        ("drama reference", "drama codec", "quantizer.quantizer.quantizers.8.in_proj.bias"),
    ],
)
def test_a_wrong_tensor_is_named_by_the_stage_that_needs_it(source, name, other, tensor):
    stage, other = STAGES[name](source), STAGES[other](source)
    whole = stage.table
    damaged = {
        f"lacks the tensor {tensor}": {key: each for key, each in whole.items() if key != tensor},
        f"{tensor} has shape [3]": whole | {tensor: replace(whole[tensor], shape=(3,))},
        f"unexpected tensor {tensor}2": whole | {f"{tensor}2": whole[tensor]},
    }
    for message, table in damaged.items():
        stage.table = table
        with pytest.raises(PolystageError, match=re.escape(message)):
            stage.check()
    other.table.pop(tensor, None)
    other.check()
