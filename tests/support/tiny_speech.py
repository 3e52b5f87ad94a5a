"""Tiny speech models, whole, in their published layouts, and reading back what they say."""

import io

import av
import numpy as np
import torch
import transformers

from benchmarks import spark_tokenizer
from tests.support.drama import write_drama
from tests.support.speech_codecs import write_drama_codec, write_spark_codec
from tests.support.tiny import SIZES, edit_json, randomise


def write_spark(folder):
    sizes = {"vocab_size": spark_tokenizer.SIZE, "eos_token_id": spark_tokenizer.SIZE - 1}
    config = transformers.Qwen2Config(**SIZES | sizes | {"max_position_embeddings": 512})
    randomise(transformers.AutoModelForCausalLM.from_config(config)).save_pretrained(folder / "LLM")
    edit_json(folder / "LLM/config.json", dtype="bfloat16")  # as published: float32, labelled otherwise
    spark_tokenizer.write_tokenizer(folder / "LLM")
    return write_spark_codec(folder)


def write_whole_drama(folder):
    return write_drama_codec(write_drama(folder))


def hum(seconds=1.0, rate=16_000, pitch=150):
    at = np.arange(int(seconds * rate)) / rate
    return (0.3 * np.sin(2 * np.pi * pitch * at * (1 + at)) + 0.1 * np.sin(2 * np.pi * 900 * at)).astype(np.float32)


def wav(samples, rate=16_000):
    with av.open(file := io.BytesIO(), "w", "wav") as container:
        stream = container.add_stream("pcm_f32le", rate, layout="mono")
        frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
        frame.sample_rate = rate
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def samples_of(data):
    """With full scale at one."""
    with av.open(io.BytesIO(data)) as container:
        values = np.concatenate([frame.to_ndarray()[0] for frame in container.decode(audio=0)])
    return torch.from_numpy(values / 32_768 if values.dtype == np.int16 else values).float()
