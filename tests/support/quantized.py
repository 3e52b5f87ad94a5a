"""Quantised twins of a plain checkpoint, written from each format's definition with none of polystage's code.

An encoder takes a matrix, [outputs, inputs], and gives the tensors that spell it and the values they stand for.
"""

import re
import shutil
from functools import partial

import numpy as np
import torch

from tests.support.tiny import edit_json, edit_tensors


def fp8(weight, block=(128, 128), header=torch.float8_e4m3fn, names=("weight", "weight_scale_inv"), shape=None):
    """A ``block`` size of None is the whole axis. Scales differ widely, so that the wrong one is noticed."""
    height, width = (size or whole for size, whole in zip(block, weight.shape, strict=True))
    scales = weight.abs().max() / 448 * (1 + 3 * torch.rand(-(-len(weight) // height), -(-weight.shape[1] // width)))
    spread = scales.repeat_interleave(height, 0).repeat_interleave(width, 1)[: len(weight), : weight.shape[1]]
    codes = (weight / spread).to(torch.float8_e4m3fn)
    stored = codes.view(header), scales if shape is None else scales.reshape(shape)
    return dict(zip(names, stored, strict=True)), codes.float() * spread


def divided(weight, **options):
    """GPTQModel's FP8, whose scales are what the weights were multiplied by."""
    tensors, values = fp8(weight, **options)
    return tensors | {"weight_scale_inv": 1 / tensors["weight_scale_inv"]}, values


def words(codes, order):
    """Eight columns to an int32: nibble k holds column ``order[k]``."""
    eights = codes.numpy().astype(np.uint32).reshape(len(codes), -1, 8)
    return torch.from_numpy(
        sum(eights[..., column] << np.uint32(4 * k) for k, column in enumerate(order)).view(np.int32)
    )


def int4(weight, group=64, layout="gptq", symmetric=False, shuffled=False, scale_type=torch.float16):
    outputs, inputs = weight.shape
    g_idx = (torch.randperm(inputs) if shuffled else torch.arange(inputs)) // (inputs if group == -1 else group)
    shape = (int(g_idx.max()) + 1, outputs)
    scales = (weight.std() / 4 * (1 + torch.rand(shape))).to(scale_type)
    zeros = torch.full(shape, 8) if symmetric else torch.randint(6, 11, shape)
    if not symmetric:
        zeros[0, :2] = torch.tensor([0, 15])
    codes = (weight.T / scales[g_idx] + zeros[g_idx]).round().clamp(0, 15).long()
    values = ((codes - zeros[g_idx]) * scales[g_idx].float()).T
    if layout == "awq":
        order = (0, 2, 4, 6, 1, 3, 5, 7)
        return {"qweight": words(codes, order), "qzeros": words(zeros, order), "scales": scales}, values
    zeros = (zeros - 1) % 16 if layout == "gptq" else zeros
    tensors = {"qweight": words(codes.T, range(8)).T, "qzeros": words(zeros, range(8)), "scales": scales}
    return tensors | {"g_idx": g_idx.int()}, values


def compressed(**weights):
    scheme = {"num_bits": 8, "type": "float", "symmetric": True, "dynamic": False, "observer": "minmax"}
    group = {"targets": ["Linear"], "weights": scheme | weights, "input_activations": scheme | {"strategy": "token"}}
    config = {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": {"group_0": group}}
    return config | {"ignore": ["lm_head", "re:.*o_proj"], "quantization_status": "compressed"}


def gptqmodel(method, layout, **settings):
    """What GPTQModel writes from 6.0 on."""
    names = {"method": method, "quant_method": method, "format": layout, "checkpoint_format": layout}
    fixed = {"desc_act": False, "lm_head": False, "pack_dtype": "int32", "meta": {"quantizer": ["gptqmodel:6.0.0"]}}
    return names | fixed | {"bits": 4, "group_size": 64} | settings


BLOCKS = {"activation_scheme": "dynamic", "weight_block_size": [128, 128]}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": False, "desc_act": False, "damp_percent": 0.01}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "gemm", "zero_point": True}
scaled = partial(fp8, names=("weight", "weight_scale"))
# For each: its quantization_config, its encoder, and a pattern for the modules that it encodes.
SCHEMES = {
    "fp8-blocks": ({"quant_method": "fp8", "fmt": "e4m3", **BLOCKS}, fp8, "_proj"),
    "fp8-odd-blocks": (
        {"quant_method": "fp8", "weight_block_size": [24, 40], "modules_to_not_convert": ["k_proj", "model.layers.1"]},
        partial(fp8, block=(24, 40), header=torch.int8),
        r"layers\.[^1].*[^k]_proj",
    ),
    "fp8-fish": ({"quant_method": "bsgemm-moe", **BLOCKS}, partial(fp8, header=torch.uint8), r"\.experts\."),
    "fp8-tensor": ({"quant_method": "fp8"}, partial(scaled, block=(None, None), shape=()), "_proj"),
    "fp8-fbgemm": ({"quant_method": "fbgemm_fp8"}, partial(scaled, block=(1, None), shape=(-1,)), "_proj"),
    "fp8-channel": (compressed(strategy="channel"), partial(scaled, block=(1, None)), "[^o]_proj"),
    "fp8-compressed-blocks": (compressed(strategy="block", block_structure=[128, 128]), scaled, "[^o]_proj"),
    "gptq": (GPTQ, int4, "_proj"),
    "gptq-v2-head": (
        GPTQ | {"checkpoint_format": "gptq_v2", "lm_head": True, "dynamic": {"-:.*down_proj": {}}},
        partial(int4, layout="gptq_v2", scale_type=torch.bfloat16),
        "[^n]_proj|lm_head",
    ),
    "gptq-one-group": (GPTQ | {"group_size": -1, "sym": True}, partial(int4, group=-1, symmetric=True), "_proj"),
    "gptq-act-order": (GPTQ | {"desc_act": True}, partial(int4, shuffled=True), "_proj"),
    "awq": (AWQ, partial(int4, layout="awq"), "_proj"),
}
# Other configs for the same layouts. They need no kernel or split that those above do not.
SPELLINGS = {
    "fp8-torch-name": ({"quant_method": "fp8", "fmt": "float8_e4m3fn", **BLOCKS}, fp8, "_proj"),
    "fp8-gptqmodel": (
        gptqmodel("fp8", "float8_e4m3fn", bits=8, group_size=-1)
        | {"weight_scale_method": "row", "weight_scale_semantics": "inverse"},
        partial(divided, block=(1, None), shape=(-1,)),
        "_proj",
    ),
    "gptq-empty-overrides": (
        GPTQ | {"dynamic": {"lm_head": {}, "model.language_model.embed_tokens": {}, "-:.*attn.*": {}}},
        int4,
        r"mlp\..*_proj",
    ),
    "gptq-gptqmodel": (gptqmodel("gptq", "gptq", sym=False, dynamic={"+:.*": {"bits": 4, "mse": 2}}), int4, "_proj"),
    "awq-gptqmodel": (
        gptqmodel("awq", "gemm", version="gemm", zero_point=False, lm_head=True, dynamic={"-:.*down_proj": {}}),
        partial(int4, layout="awq", symmetric=True),
        "[^n]_proj|lm_head",
    ),
}


def write_twins(plain, folder, scheme):
    """Returns a quantised copy of the one-file checkpoint ``plain``, and a float32 one of exactly its values."""
    config, encode, modules = (SCHEMES | SPELLINGS)[scheme]
    quantized, exact = (shutil.copytree(plain, folder / name) for name in ("quantized", "exact"))
    values = {}

    def quantize(tensors):
        values.update({name: tensor.float() for name, tensor in tensors.items()})
        for name in [name for name in tensors if re.search(modules, name) and name.endswith(".weight")]:
            encoded, values[name] = encode(tensors.pop(name).float())
            tensors |= {name.removesuffix("weight") + key: tensor for key, tensor in encoded.items()}

    with torch.random.fork_rng():
        torch.manual_seed(0)
        edit_tensors(quantized, quantize)
    edit_json(quantized / "config.json", quantization_config=config)
    edit_tensors(exact, lambda tensors: tensors.update(values))
    edit_json(exact / "config.json", ["torch_dtype"], dtype="float32")
    return quantized, exact
