"""The wire format: msgpack, with tensors as raw bytes.

Nothing is pickled, because the two ends may run different releases of torch. Tuples arrive as lists, except in a
dataclass field that is declared as a tuple.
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

_RECORD, _TENSOR, _ARRAY, _PAYLOAD = range(4)


class PayloadRef:
    """An encoded value in Ray's object store. A message can carry it from one stage to the next without opening it."""

    def __init__(self, reference: Any, size: int) -> None:
        self.reference, self.size = reference, size


def encode(value: Any, payloads: list[Any] | None = None) -> bytes:
    """The references of any parcels in it are added to ``parcels``. They must travel beside it, where Ray sees them."""
    return msgpack.packb(value, default=functools.partial(_pack, payloads))


def decode(data: bytes, contents: Sequence[Any] = ()) -> Any:
    """``contents`` are the decoded values of its parcels, which take their places."""
    return msgpack.unpackb(data, ext_hook=functools.partial(_unpack, contents), strict_map_key=False)


def _pack(payloads: list[Any] | None, value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        name = f"{type(value).__module__}:{type(value).__name__}"
        return msgpack.ExtType(_RECORD, encode([name, *(getattr(value, each) for each in _record(name)[1])], payloads))
    if isinstance(value, PayloadRef) and payloads is not None:
        payloads.append(value.reference)
        return msgpack.ExtType(_PAYLOAD, encode([len(payloads) - 1]))
    if isinstance(value, np.ndarray):
        return msgpack.ExtType(_ARRAY, encode([value.dtype.str, value.shape, value.tobytes()]))
    torch = sys.modules.get("torch")  # not imported here, so that an ingress can start its ranks seconds sooner
    if torch and isinstance(value, torch.Tensor):
        raw = value.cpu().contiguous().view(-1).view(torch.uint8).numpy().data
        return msgpack.ExtType(_TENSOR, encode([str(value.dtype).removeprefix("torch."), list(value.shape), raw]))
    raise TypeError(f"{type(value).__name__} has no wire format")


def _unpack(contents: Sequence[Any], code: int, data: bytes) -> Any:
    kind, *rest = decode(data, contents)
    if code == _PAYLOAD:
        return contents[kind]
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
