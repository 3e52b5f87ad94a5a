"""What each vendor's cards refuse, and in which words. They are the vendor's own wherever those are known."""

from dataclasses import dataclass

import torch

from polystage.platforms.cards import GIB, Card

FLOAT8 = frozenset(
    each
    for each in vars(torch).values()
    if isinstance(each, torch.dtype) and each.is_floating_point and each.itemsize == 1
)
_WIDE = frozenset({torch.float64, torch.complex32, torch.complex64, torch.complex128})
_COMMON = frozenset({torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float32})
_NCCL = _COMMON | {torch.bool, torch.int8, torch.uint8, torch.float64}


@dataclass(frozen=True)
class VendorRules:
    extension: str | None  # the module that brings its devices to torch
    lacks: frozenset[torch.dtype]  # on all its cards, even to store
    reduces: frozenset[torch.dtype]  # what its collectives can add up
    moves: frozenset[torch.dtype]  # what they can pass along
    bad_dtype: str
    bad_index: str
    bad_collective: str
    bad_call: str = "{operator} failed: {rule}"  # of a fused operator

    def missing(self, card: Card) -> frozenset[torch.dtype]:
        return self.lacks | {getattr(torch, name) for name in ("bfloat16", "float16") if name not in card.dtypes}

    def refuse_dtype(self, operator: str, dtype: torch.dtype) -> RuntimeError:
        name = str(dtype).removeprefix("torch.")
        cann = {"float64": "DOUBLE"}.get(name, name.upper())
        aten = {"bfloat16": "BFloat16", "float16": "Half", "float64": "Double"}.get(name, name.capitalize())
        return RuntimeError(self.bad_dtype.format(operator=operator, cann=cann, aten=aten))


_CUDA_TEXTS = (
    "\"{operator}\" not implemented for '{aten}'",
    "CUDA error: invalid device ordinal",
    "Input tensor data type is not supported for NCCL process group: {dtype}",
)
_BKCL = _COMMON | {torch.uint8, torch.float64}
RULES = {
    "ascend": VendorRules(
        "torch_npu",
        FLOAT8 | _WIDE,
        _COMMON | {torch.int8, torch.int16},
        _COMMON | {torch.int8, torch.int16, torch.uint8, torch.bool},
        "call {operator} failed, detail:EZ1001: self not implemented for DT_{cann}, should be in dtype support list",
        "NPU function error: c10_npu::SetDevice({index}), error code is 107001\n[Error]: Invalid device ID.",
        "Unsupported data type for HCCL process group: {dtype}",
        "call {operator} failed, detail:EZ1001: {rule}",
    ),
    "kunlun": VendorRules("torch_xmlir", FLOAT8 | _WIDE, _BKCL, _BKCL, *_CUDA_TEXTS),
    "nvidia": VendorRules(None, frozenset(), _NCCL, _NCCL | FLOAT8, *_CUDA_TEXTS),
}


def out_of_memory(device: torch.device, wanted: int, capacity: int, live: int) -> torch.OutOfMemoryError:
    return torch.OutOfMemoryError(
        f"{device.type.upper()} out of memory. Tried to allocate {_size(wanted)} (simulated {device}; "
        f"{_size(capacity)} total capacity; {_size(live)} already allocated; {_size(capacity - live)} free)"
    )


def mixed_devices(operator: str, first: object, second: object) -> RuntimeError:
    return RuntimeError(
        "Expected all tensors to be on the same device, but found at least two devices, "
        f"{first} and {second}! (when checking the arguments of {operator})"
    )


def _size(count: int) -> str:
    return f"{count / GIB:.2f} GiB" if count >= GIB else f"{count / (1 << 20):.2f} MiB"
