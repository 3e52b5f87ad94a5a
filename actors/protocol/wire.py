"""The wire format: msgpack, with tensors as raw bytes.

Nothing is pickled, because the two ends may run different releases of torch. Any polystage dataclass can be sent,
also inside a field of type ``Any``. Tuples arrive as lists, except in a dataclass field that is declared as a tuple.
"""

import dataclasses
import functools
import pkgutil
import sys
import typing
from collections.abc import Sequence
from typing import Any

import msgpack
import numpy as np

# A value that msgpack lacks travels as {_TAG: [kind, *parts]}. No dictionary made from JSON has bytes for a key.
_TAG = b""
_TENSOR, _ARRAY, _PAYLOAD = range(3)  # the kind of a dataclass is its name


class PayloadRef:
    """An encoded value in Ray's object store. A message can carry it from one stage to the next without fetching it."""

    def __init__(self, reference: Any, size: int) -> None:
        self.reference, self.size = reference, size


def encode(value: Any, payloads: list[Any] | None = None) -> bytes:
    """Each ``PayloadRef``'s reference is added to ``payloads``. They must travel beside it, where Ray sees them."""
    return msgpack.packb(value, default=functools.partial(_pack, payloads))


def decode(data: bytes, contents: Sequence[Any] = ()) -> Any:
    """``contents`` are the decoded values of its payloads, which take their places."""
    return msgpack.unpackb(data, object_hook=functools.partial(_unpack, contents), strict_map_key=False)


def _pack(payloads: list[Any] | None, value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        name = f"{type(value).__module__}:{type(value).__name__}"
        return {_TAG: [name, *[getattr(value, each) for each in _schema(name)[1]]]}
    if isinstance(value, PayloadRef) and payloads is not None:
        payloads.append(value.reference)
        return {_TAG: [_PAYLOAD, len(payloads) - 1]}
    if isinstance(value, np.ndarray):
        return {_TAG: [_ARRAY, value.dtype.str, value.shape, value.tobytes()]}
    torch = sys.modules.get("torch")  # not imported here, so that an ingress can start its ranks seconds sooner
    if torch and isinstance(value, torch.Tensor):
        raw = value.cpu().contiguous().view(-1).view(torch.uint8).numpy().data
        return {_TAG: [_TENSOR, str(value.dtype).removeprefix("torch."), list(value.shape), raw]}
    raise TypeError(f"{type(value).__name__} has no wire format")


def _unpack(contents: Sequence[Any], mapping: dict[Any, Any]) -> Any:
    if _TAG not in mapping:
        return mapping
    kind, *parts = mapping[_TAG]
    if isinstance(kind, str):
        cls, _, tuple_fields = _schema(kind)
        for index in tuple_fields:
            parts[index] = tuple(parts[index])
        return cls(*parts)
    if kind == _PAYLOAD:
        return contents[parts[0]]
    dtype, shape, raw = parts
    if kind == _ARRAY:
        return np.frombuffer(raw, dtype).reshape(shape).copy()
    import torch

    tensor = torch.empty(shape, dtype=getattr(torch, dtype))
    tensor.view(-1).view(torch.uint8).numpy()[:] = np.frombuffer(raw, np.uint8)
    return tensor


@functools.cache
def _schema(name: str) -> tuple[Any, list[str], list[int]]:
    """One of our dataclasses, its fields' names, and the indices of those that are tuples."""
    cls = pkgutil.resolve_name(name) if name.startswith("polystage.") else None
    if not dataclasses.is_dataclass(cls):
        raise TypeError(f"{name} has no wire format")
    fields = dataclasses.fields(cls)
    tuple_fields = [index for index, each in enumerate(fields) if typing.get_origin(each.type) is tuple]
    return cls, [each.name for each in fields], tuple_fields
