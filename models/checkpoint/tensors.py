"""A checkpoint's table of tensors, read from safetensors headers, and reading part of one tensor."""

import json
import math
import mmap
import struct
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from polystage.models.checkpoint.source import Source
from polystage.platforms.errors import PolystageError

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
MAPPED_BYTES = 1 << 22  # the most of a file that is mapped at once; its pages count as this process's memory
_INDEX = ".safetensors.index.json"
_AGAIN = "Download or copy it again."


@dataclass(frozen=True)
class Stored:
    """One tensor in a file."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    path: Path
    offset: int

    def read(self, rows: range, columns: range | None = None) -> Tensor:
        """A copy of part of the tensor, seen as a matrix whose columns are its last axis."""
        size = self.dtype.itemsize
        pitch = (self.shape[-1] if self.shape else 1) * size
        start, length = self.offset + rows.start * pitch, len(rows) * pitch
        wanted = slice(0, pitch) if columns is None else slice(columns.start * size, columns.stop * size)
        out = torch.empty(len(rows), wanted.stop - wanted.start, dtype=torch.uint8)
        with self.path.open("rb") as file:
            if file.seek(0, 2) < start + length:
                raise PolystageError(f"{self.path} is truncated: it ends inside {self.name}. {_AGAIN}")
            if out.shape[1] == pitch:
                file.seek(start)
                file.readinto(out.numpy().data)
            else:
                # Mapped, so that the pages of other ranks' columns are never read.
                for part in out.split(max(1, MAPPED_BYTES // pitch)):
                    length, skip = len(part) * pitch, start % mmap.ALLOCATIONGRANULARITY
                    with mmap.mmap(file.fileno(), skip + length, offset=start - skip, access=mmap.ACCESS_READ) as view:
                        part.numpy()[:] = np.frombuffer(view, np.uint8, length, skip).reshape(-1, pitch)[:, wanted]
                    start += length
        return out.view(self.dtype)


def weight_files(source: Source, stem: str) -> list[str]:
    """The files that should hold the weights, whether or not they are here."""
    index = source.json(name := stem + _INDEX)
    if index is None:
        return [f"{stem}.safetensors"]
    files = index.get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(each, str) for each in files.values()):
        raise PolystageError(f"{source.folder / name} has no valid weight_map. {_AGAIN}")
    return sorted(set(files.values()))


def read_table(source: Source, stem: str) -> dict[str, Stored] | None:
    """Every tensor by name, or None if there are configs and no weights. Nothing is downloaded."""
    files = weight_files(source, stem)
    with ThreadPoolExecutor(8) as pool:
        tables = list(pool.map(lambda name: _read_file(source, name), files))
    if all(table is None for table in tables):
        return None
    found: dict[str, Stored] = {}
    for name, table in zip(files, tables, strict=True):
        if table is None:
            index = stem + _INDEX
            raise PolystageError(f"The shard {source.folder / name} is missing, though {index} lists it. {_AGAIN}")
        found |= table
    return found


def no_weights(source: Source, stem: str) -> PolystageError:
    name = source.subfolder + weight_files(source, stem)[0]
    if any(source.folder.glob("*.bin")):
        return PolystageError(f"{source.name} has no {name}. Convert its .bin weights with save_pretrained.")
    return PolystageError(f"{source.name} has no weights: {name} is missing. Add the model's safetensors files.")


def _read_file(source: Source, name: str) -> dict[str, Stored] | None:
    path = source.folder / name
    if not path.exists():
        header = source.remote_header(name) if source.revision else None
        return None if header is None else _parse(header, path, 0)
    size = path.stat().st_size
    try:
        with path.open("rb") as file:
            start = 8 + struct.unpack("<Q", file.read(8))[0]
            if start > size:
                raise ValueError("its header is cut short")
            table = _parse(json.loads(file.read(start - 8)), path, start)
    except (OSError, struct.error, ValueError, KeyError, TypeError, AttributeError) as error:
        raise PolystageError(f"{path} is truncated or is not a safetensors file ({error}). {_AGAIN}") from None
    needed = max((each.offset + math.prod(each.shape) * each.dtype.itemsize for each in table.values()), default=0)
    if size < needed:
        raise PolystageError(f"{path} is truncated: it has {size:,} of {needed:,} bytes. {_AGAIN}")
    return table


def _parse(header: dict[str, Any], path: Path, start: int) -> dict[str, Stored]:
    table = {}
    for name, entry in header.items():
        if name == "__metadata__":
            continue
        if entry["dtype"] not in _DTYPES:
            raise PolystageError(
                f"{name} in {path} has the unsupported type {entry['dtype']}. Use a 16-bit checkpoint."
            )
        table[name] = Stored(
            name, _DTYPES[entry["dtype"]], tuple(entry["shape"]), path, start + entry["data_offsets"][0]
        )
    return table
