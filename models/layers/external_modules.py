"""Loading modules of transformers and diffusers through ``WeightBuilder``, so that they are planned as ours are."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from polystage.models.checkpoint.weights import Weight
from polystage.models.weight_builder import WeightBuilder

_SMALL_TABLE = 128  # rows; such a one holds biases rather than tokens, and stays exact


class MatrixWeight:
    """Replaces the weight of a linear layer or an embedding, so that it uses our kernels and can be quantised."""

    def __init__(self, matrix: Any, shape: torch.Size, builder: WeightBuilder) -> None:
        """``matrix`` is a ``Matrix``, or has the product or the ``lookup`` of one."""
        self.matrix, self.shape, self.dtype, self.device = matrix, shape, builder.ctx.dtype, builder.ctx.device

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is F.embedding:
            ids, held = args[:2]
            return held.matrix.lookup(ids.flatten()).unflatten(0, ids.shape)
        if function is F.linear:
            x, held = args[:2]
            bias = args[2] if len(args) > 2 else (kwargs or {}).get("bias")
        elif function is torch.addmm:
            bias, x, held = args
        else:
            return NotImplemented
        rows = x.flatten(0, -2).to(held.dtype).contiguous()
        return held.matrix(rows, bias).unflatten(0, x.shape[:-1]).to(x.dtype)


def bind_weights(module: nn.Module, builder: WeightBuilder, adopted: dict[nn.Parameter, Any] | None = None) -> None:
    """Give a module whose parameters are on the meta device the checkpoint's tensors of the same names.

    A parameter that several modules share is read under its first name.
    """
    module.eval()
    adopted = {} if adopted is None else adopted
    for name, parameter in list(module.named_parameters(recurse=False)):
        if parameter not in adopted:
            held = _matrix(module, parameter.shape, builder) if name == "weight" else None
            adopted[parameter] = held or builder.tensor(name, *parameter.shape)
        delattr(module, name)
        setattr(module, name, adopted[parameter])
    for name, buffer in list(module.named_buffers(recurse=False)):
        stored = name not in module._non_persistent_buffers_set and buffer.is_floating_point() and builder.find(name)
        given = builder.tensor(name, *buffer.shape, dtype=buffer.dtype) if stored else buffer.to(builder.ctx.device)
        setattr(module, name, given)
    if isinstance(module, nn.Conv3d) and (module.padding, module.dilation, module.groups) == ((0,) * 3, (1,) * 3, 1):
        builder.uses("convolve")
        convolve, stride = builder.ctx.kernels.convolve, module.stride
        vars(module)["_conv_forward"] = lambda x, weight, bias: convolve(x, weight, bias, stride)
    for name, child in module.named_children():
        bind_weights(child, builder / name, adopted)


def linear_weight(module: Any, builder: WeightBuilder) -> Weight | None:
    """None unless it is a linear layer, as GPT-2's Conv1D is."""
    if isinstance(module, nn.Linear):
        return builder.linear("", *module.weight.shape)
    return builder.weight("weight", *module.weight.shape).flipped() if type(module).__name__ == "Conv1D" else None


def is_table(module: nn.Module) -> bool:
    return isinstance(module, nn.Embedding) and module.num_embeddings > _SMALL_TABLE


def _matrix(module: nn.Module, shape: torch.Size, builder: WeightBuilder) -> MatrixWeight | None:
    if is_table(module):
        return MatrixWeight(builder.table(builder.weight("weight", *shape)), shape, builder)
    weight = linear_weight(module, builder)
    return MatrixWeight(builder.matrix(weight), shape, builder) if weight else None
