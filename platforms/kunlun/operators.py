"""Calling kunlun_ops, which is a wheel of its own. Its contracts are known only from the vendor's call sites."""

import functools
import importlib
from typing import Any

import torch
from torch import Tensor

HALVES = (torch.float16, torch.bfloat16)


def call(name: str, on: Tensor, /, *args: Any, **kwargs: Any) -> None:
    """Operators write into tensors that their callers make, so for one on the meta device there is nothing to do."""
    if not on.is_meta:
        getattr(_package(), name)(*args, **kwargs)


def takes(first: Tensor, *others: Tensor) -> bool:
    """Whether these are what the vendor passes: not empty, contiguous, and of one 16-bit type.

    Meta tensors are left to the reference, which needs more memory: a plan must hold even if the wheel is missing.
    """
    alike = all(each.dtype == first.dtype and each.is_contiguous() for each in (first, *others))
    return alike and first.dtype in HALVES and first.numel() > 0 and not first.is_meta


@functools.cache
def _package() -> Any:
    return importlib.import_module("kunlun_ops")
