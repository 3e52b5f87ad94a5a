"""The P800's kernels. Each leaves a call to the reference if its operator is not known to take it."""

import torch
from torch import Tensor

from polystage.platforms.kernels import Kernels
from polystage.platforms.kunlun import operators
from polystage.platforms.kunlun.latent_attention import KunlunLatentCache
from polystage.platforms.kunlun.matrix import KunlunMatrix
from polystage.platforms.kunlun.paged_attention import KunlunKVCache
from polystage.platforms.kunlun.rowwise import route
from polystage.platforms.reference import rowwise


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    x = x.contiguous()
    if not operators.takes(x, weight):
        return rowwise.rms_norm(x, weight, eps)
    out = torch.empty_like(x)
    operators.call("rmsnorm", x, x.view(-1, len(weight)), weight, out.view(-1, len(weight)), eps)
    return out


def add_rms_norm(residual: Tensor, update: Tensor, scale: float, weight: Tensor, eps: float) -> Tensor:
    if not operators.takes(residual, update, weight):
        return rowwise.add_rms_norm(residual, update, scale, weight, eps)
    update, out = update if scale == 1 else update * scale, torch.empty_like(residual)
    operators.call("add_rmsnorm", out, update, residual, residual_output=residual, weight=weight, eps=eps, output=out)
    return out


KERNELS = Kernels(
    matrix=KunlunMatrix,
    pages=KunlunKVCache,
    latents=KunlunLatentCache,
    rms_norm=rms_norm,
    add_rms_norm=add_rms_norm,
    route=route,
)
