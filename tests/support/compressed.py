"""Checkpoints that the compressed-tensors package writes, and the logits that its own arithmetic gives them.

``python -m tests.support.compressed MODEL SCHEME`` compares ours with those for a whole real model.
"""

import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers
from compressed_tensors import quantization
from compressed_tensors.compressors import BaseCompressor, ModelCompressor
from compressed_tensors.quantization.lifecycle.forward import forward_quantize
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import save_file
from torch import nn

from tests.support.logits import logits_in_steps
from tests.support.real import Widened
from tests.support.thread_ranks import load_ranks

TEXT = "The capital of France is Paris, which lies on the Seine. Japan's is Tokyo, and that of Peru is Lima."


def group(preset, targets=("Linear",), inputs=None, **weights):
    """One of the package's own schemes, with changes."""
    scheme = quantization.preset_name_to_scheme(preset, list(targets)).model_dump()
    scheme["weights"] |= weights | {"zp_dtype": None}
    return scheme | ({"input_activations": scheme["input_activations"] | inputs} if inputs else {})


# SmolLM2 is 576 wide, which the preset's groups of 128 do not divide.
REAL = {"W8A8": [group("W8A8")], "W4A16": [group("W4A16", group_size=64)]}


class _LinearExperts(nn.ModuleList):
    """The package quantises only linear layers, so its users give each expert three, as llm-compressor does."""

    def __init__(self, stacked):
        super().__init__()
        for inward, down in zip(stacked.gate_up_proj.data, stacked.down_proj.data, strict=True):
            self.append(expert := nn.ModuleDict())
            for name, weight in zip(("gate_proj", "up_proj", "down_proj"), (*inward.chunk(2), down), strict=True):
                expert[name] = nn.Linear(*weight.shape[::-1], bias=False, device="meta")
                expert[name].weight = nn.Parameter(weight)

    def forward(self, x, ids, weights):
        out = torch.zeros_like(x)
        for number in ids.unique().tolist():
            (rows, places), expert = torch.where(ids == number), self[number]
            inner = F.silu(expert.gate_proj(x[rows])) * expert.up_proj(x[rows])
            out.index_add_(0, rows, expert.down_proj(inner) * weights[rows, places, None])
        return out


@torch.no_grad()
def write_compressed(name, folder, groups, ignore=("lm_head",), **changes):
    """Returns the compressed model. ``changes`` are to the config."""
    model = transformers.AutoModelForCausalLM.from_pretrained(name, attn_implementation="eager", **changes)
    for module in list(model.modules()):
        if hasattr(module, "experts"):
            module.experts = _LinearExperts(module.experts)
    groups = {f"group_{number}": each for number, each in enumerate(groups)}
    config = quantization.QuantizationConfig(config_groups=groups, ignore=list(ignore))
    quantization.apply_quantization_config(model, config)
    for module in _quantized(model):
        _calibrate(module)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    compressor.remove_decompression_hook(model)
    tensors = {name: tensor.contiguous() for name, tensor in model.state_dict().items()}
    if model.config.tie_word_embeddings:
        del tensors["lm_head.weight"]
    model.config.save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    compressor.update_config(folder)
    return model


def _quantized(model):
    return [module for module in model.modules() if hasattr(module, "quantization_scheme")]


def _calibrate(module):
    """The package leaves observing ranges to its users."""
    args = module.quantization_scheme.weights
    shape = module.weight_scale.shape
    scale, zero = calculate_qparams(*module.weight.view(*shape, -1).aminmax(dim=-1), args)
    module.weight_scale.copy_(scale)
    module.weight_zero_point.copy_(zero)
    if hasattr(module, "input_scale"):
        module.input_scale.fill_(1 / 16)


@torch.no_grad()
def package_logits(model, prompts, round_inputs=False):
    """In float32. The package decompresses each matrix as it is used, since a whole real model would not fit."""
    for module in _quantized(model):
        module.forward = partial(_product, module, round_inputs)
    with Widened():
        return torch.cat([model(torch.tensor([each])).logits[0] for each in prompts])


def _product(module, round_inputs, x):
    scheme = module.quantization_scheme
    state = {key: value.float() if value.is_floating_point() else value for key, value in module.state_dict().items()}
    weight = BaseCompressor.get_value_from_registry(scheme.format.value).decompress(state, scheme)["weight"]
    if round_inputs and scheme.input_activations:
        x = forward_quantize(module, x, "input", scheme.input_activations)
    return F.linear(x, weight, state.get("bias"))


def real_logits(name, scheme, folder, **changes):
    """Ours, the package's, and the package's with activations rounded where the scheme has that."""
    prompts = [transformers.AutoTokenizer.from_pretrained(name).encode(TEXT)]
    model = write_compressed(name, folder, REAL[scheme], **changes)
    exact = package_logits(model, prompts)
    rounded = package_logits(model, prompts, round_inputs=True) if scheme == "W8A8" else exact
    del model
    return logits_in_steps(load_ranks(folder, "cpu", "packed")[0], prompts, [(len(prompts[0]),)]), exact, rounded


def divergence(logits, from_these):
    """Kullback-Leibler, in nats for each token."""
    return float(F.kl_div(logits.log_softmax(1), from_these.log_softmax(1), log_target=True, reduction="batchmean"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as place:
        ours, *theirs = real_logits(sys.argv[1], sys.argv[2], Path(place))
    for label, each in zip(("not rounded", "rounded"), theirs, strict=True):
        miss, same = (ours - each).abs().max() / each.abs().max(), int((ours.argmax(1) == each.argmax(1)).sum())
        print(f"Activations {label}: {miss:.1e} of the largest logit, KL {divergence(ours, each):.4f},", end=" ")
        print(f"same top token at {same} of {len(ours)}")
