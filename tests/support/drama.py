"""A tiny Fish Drama 3 with random weights, in the published layout, and what an independent implementation made of it.

The weights are not stored: each is drawn from a generator that its name seeds, as ``weights.json`` describes.
"""

import json
import shutil
import zlib
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from polystage.models.checkpoint.source import Source
from polystage.models.config import Config
from polystage.models.families.drama.backbone import read_stage
from tests.support.tiny import byte_level

DATA = Path(__file__).parents[1] / "data" / "drama-3"
STRUCTURAL = {256 + n: f"<|speaker:{n}|>" for n in range(16)} | {320 + n: f"<|semantic:{n}|>" for n in range(64)}
STRUCTURAL |= {297: "<|voice|>", 298: "<|im_start|>", 299: "<|endoftext|>", 300: "<|im_end|>", 301: "<|audio_pad|>"}


def write_drama(folder):
    """Everything but the codec."""
    shutil.copyfile(DATA / "config.json", folder / "config.json")
    tensors = {name: _draw(name, **entry) for name, entry in json.loads((DATA / "weights.json").read_text()).items()}
    files = {name: f"model-0000{1 + name.startswith('audio')}-of-00002.safetensors" for name in tensors}
    for file in set(files.values()):
        save_file({name: tensor for name, tensor in tensors.items() if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    tokenizer = byte_level(
        [STRUCTURAL.get(token, f"<|reserved_{token}|>") for token in range(256, max(STRUCTURAL) + 1)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def _draw(name, shape, dtype, mean, std):
    values = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape) * std + mean
    return torch.from_numpy(values.astype(np.float32)).to(getattr(torch, dtype))


def token_stage(folder, codebook_sizes=None):
    source = Source.open(str(folder))
    return read_stage(source, Config(source.json("config.json")), codebook_sizes)


def golden():
    return load_file(DATA / "golden.safetensors")
