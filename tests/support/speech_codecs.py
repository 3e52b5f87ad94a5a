"""The speech models' codecs in their published layouts, with the weights that their reference outputs came from."""

import functools
import json
import shutil
import zlib
from pathlib import Path

import numpy as np
import torch
import yaml
from safetensors.torch import save_file

from polystage.models.checkpoint.weights import Checkpoint
from polystage.models.weight_builder import ModelContext, WeightBuilder
from tests.support.engines import CPU, kernels_of

SPARK_DATA, DRAMA_DATA = (Path(__file__).parents[1] / "data" / name for name in ("spark-bicodec", "drama-3"))
WAV2VEC2 = "wav2vec2-large-xlsr-53"
SPARK_AUDIO = {"sample_rate": 16_000, "latent_hop_length": 320, "ref_segment_duration": 6, "volume_normalize": True}
TINY_WAV2VEC2 = {
    "model_type": "wav2vec2",
    "conv_bias": True,
    "conv_dim": [12] * 7,
    "conv_kernel": [10, 3, 3, 3, 3, 2, 2],
    "conv_stride": [5, 2, 2, 2, 2, 2, 2],
    "do_stable_layer_norm": True,
    "feat_extract_norm": "layer",
    "hidden_size": 40,
    "intermediate_size": 24,
    "num_attention_heads": 4,
    "num_conv_pos_embedding_groups": 4,
    "num_conv_pos_embeddings": 16,
    "num_hidden_layers": 18,
}
_RANDOM = np.random.RandomState()  # seeding one is much quicker than making one


def drawn(name, shape, dtype="float32", mean=0.0, std=1.0):
    _RANDOM.seed(zlib.crc32(name.encode()))
    values = _RANDOM.standard_normal(shape) * std + mean
    return torch.from_numpy(np.asarray(values, np.float32)).to(getattr(torch, dtype))


@functools.cache
def defined_weights(path):
    """The tensors that a weights.json defines. They are shared, and must not be changed."""
    return {name: drawn(name, **entry) for name, entry in json.loads(path.read_text()).items()}


def wav2vec2_shapes(config):
    """The tensors of a published checkpoint, which has the heads it was trained with and weight norm's old names."""
    width, inner, taps = config["hidden_size"], config["intermediate_size"], config["num_conv_pos_embeddings"]
    modules, channels = {"encoder.layer_norm": [width]}, 1
    for number, (outputs, kernel) in enumerate(zip(config["conv_dim"], config["conv_kernel"], strict=True)):
        modules[f"feature_extractor.conv_layers.{number}.conv"] = [outputs, channels, kernel]
        modules[f"feature_extractor.conv_layers.{number}.layer_norm"] = [channels := outputs]
    modules |= {"feature_projection.layer_norm": [channels], "feature_projection.projection": [width, channels]}
    layer = {f"attention.{each}_proj": [width, width] for each in ("q", "k", "v", "out")}
    layer |= {"feed_forward.intermediate_dense": [inner, width], "feed_forward.output_dense": [width, inner]}
    layer |= {"layer_norm": [width], "final_layer_norm": [width]}
    for number in range(config["num_hidden_layers"]):
        modules |= {f"encoder.layers.{number}.{name}": shape for name, shape in layer.items()}
    modules = {f"wav2vec2.{name}": shape for name, shape in modules.items()}
    modules |= {"quantizer.weight_proj": [8, channels], "project_q": [8, 8], "project_hid": [8, width]}
    positions = "wav2vec2.encoder.pos_conv_embed.conv"
    return {
        **{f"{name}.weight": shape for name, shape in modules.items()},
        **{f"{name}.bias": shape[:1] for name, shape in modules.items()},
        f"{positions}.weight_g": [1, 1, taps],
        f"{positions}.weight_v": [width, width // config["num_conv_pos_embedding_groups"], taps],
        f"{positions}.bias": [width],
        "wav2vec2.masked_spec_embed": [width],
        "quantizer.codevectors": [1, 8, 4],
    }


def random_weights(shapes):
    """Of sizes that keep a signal near one through many layers."""
    generator, tensors = torch.Generator().manual_seed(0), {}
    for name, shape in shapes.items():
        values = torch.randn(shape, generator=generator)
        if name.endswith("num_batches_tracked"):
            tensors[name] = torch.tensor(0)
        elif name.endswith(("weight_g", "original0")):
            tensors[name] = values.mul_(0.05).add_(0.5)
        elif name.endswith(("alpha", "running_var", "scale.bias")) or (len(shape) == 1 and name.endswith("weight")):
            tensors[name] = values.mul_(0.1).add_(1)
        else:
            tensors[name] = values.mul_(0.1 if len(shape) == 1 else values[0].numel() ** -0.5)
    return tensors


def listed_shapes(path):
    return {name: entry["shape"] for name, entry in json.loads(path.read_text()).items()}


def write_spark_codec(folder):
    """config.yaml, BiCodec/ and wav2vec2's folder, all tiny. Codebooks and rates have their real sizes."""
    for name in ("BiCodec", WAV2VEC2):
        (folder / name).mkdir(parents=True, exist_ok=True)
    (folder / "config.yaml").write_text(yaml.safe_dump(SPARK_AUDIO))
    shutil.copyfile(SPARK_DATA / "config.yaml", folder / "BiCodec/config.yaml")
    save_file(defined_weights(SPARK_DATA / "weights.json"), folder / "BiCodec/model.safetensors")
    (folder / WAV2VEC2 / "config.json").write_text(json.dumps(TINY_WAV2VEC2))
    (folder / WAV2VEC2 / "preprocessor_config.json").write_text('{"do_normalize": true, "sampling_rate": 16000}')
    torch.save(random_weights(wav2vec2_shapes(TINY_WAV2VEC2)), folder / WAV2VEC2 / "pytorch_model.bin")
    return folder


def copy_spark_configs(folder, configs):
    files = ["config.yaml", "BiCodec/config.yaml", f"{WAV2VEC2}/config.json", f"{WAV2VEC2}/preprocessor_config.json"]
    for name in files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(configs / name, folder / name)


def write_real_size_spark_codec(folder, configs):
    """The published size, as 1.9 GB of random weights. ``configs`` is the published folder, which needs no weights."""
    copy_spark_configs(folder, configs)
    save_file(
        random_weights(listed_shapes(SPARK_DATA / "real-size-tensors.json")), folder / "BiCodec/model.safetensors"
    )
    shapes = wav2vec2_shapes(json.loads((folder / WAV2VEC2 / "config.json").read_text()))
    torch.save(random_weights(shapes), folder / WAV2VEC2 / "pytorch_model.bin")
    return folder


def write_drama_codec(folder):
    """A tiny codec.pth and its codec-config.yaml, with codebooks of 64 and 9 x 32."""
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(DRAMA_DATA / "codec-config.yaml", folder / "codec-config.yaml")
    tensors = defined_weights(DRAMA_DATA / "codec-weights.json") | {
        "quantizer.pre_module.freqs_cis": torch.zeros(4, 8, 2, dtype=torch.bfloat16),
        "quantizer.post_module.causal_mask": torch.ones(4, 4, dtype=torch.bool),
    }
    torch.save({"state_dict": {f"generator.{name}": each for name, each in tensors.items()}}, folder / "codec.pth")
    return folder


def loaded(stage, back_end="cpu", part=None):
    """The stage's model, or what its method ``part`` declares."""
    builder = WeightBuilder(
        Checkpoint(stage.table, torch.float32), ModelContext(CPU, torch.float32, kernels_of(back_end))
    )
    model = (part or stage.assemble)(builder)
    builder.load()
    return model


def window(stage, job, first, stop):
    """The job for some frames of a clip, with the context that the stage asks for."""
    start = max(0, first - stage.context[0])
    frames = job[stage.frames][start : stop + stage.context[1]]
    return job | {stage.frames: frames, "keep": [first - start, stop - start], "offset": start}
