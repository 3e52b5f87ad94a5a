"""The wire format: msgpack, with tensors as raw bytes.

Nothing is pickled, because the two ends may run different releases of torch. Tuples arrive as lists, except in a
dataclass field that is declared as a tuple.
"""

import dataclasses
import functools
import pkgutil
import sys
import typing
from typing import Any

import msgpack
import numpy as np

_RECORD, _TENSOR, _ARRAY = range(3)


def encode(value: Any) -> bytes:
    return msgpack.packb(value, default=_pack)


def decode(data: bytes) -> Any:
    return msgpack.unpackb(data, ext_hook=_unpack, strict_map_key=False)


def _pack(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        name = f"{type(value).__module__}:{type(value).__name__}"
        return msgpack.ExtType(_RECORD, encode([name, *(getattr(value, field) for field in _record(name)[1])]))
    if isinstance(value, np.ndarray):
        return msgpack.ExtType(_ARRAY, encode([value.dtype.str, value.shape, value.tobytes()]))
    torch = sys.modules.get("torch")  # not imported here, so that an ingress can start its ranks seconds sooner
    if torch and isinstance(value, torch.Tensor):
        raw = value.cpu().contiguous().view(-1).view(torch.uint8).numpy().data
        return msgpack.ExtType(_TENSOR, encode([str(value.dtype).removeprefix("torch."), list(value.shape), raw]))
    raise TypeError(f"{type(value).__name__} has no wire format")


def _unpack(code: int, data: bytes) -> Any:
    kind, *rest = decode(data)
    if code == _RECORD:
        record, fields = _record(kind)
        return record(*(tuple(v) if is_tuple else v for v, is_tuple in zip(rest, fields.values(), strict=True)))
    shape, raw = rest
    if code == _ARRAY:
        return np.frombuffer(raw, kind).reshape(shape).copy()
    import torch

    tensor = torch.empty(shape, dtype=getattr(torch, kind))
    tensor.view(-1).view(torch.uint8).numpy()[:] = np.frombuffer(raw, np.uint8)
    return tensor


@functools.cache
def _record(name: str) -> tuple[Any, dict[str, bool]]:
    """One of our dataclasses, and for each of its fields whether it is a tuple."""
    record = pkgutil.resolve_name(name) if name.startswith("polystage.") else None
    if not dataclasses.is_dataclass(record):
        raise TypeError(f"{name} has no wire format")
    return record, {each.name: typing.get_origin(each.type) is tuple for each in dataclasses.fields(record)}
