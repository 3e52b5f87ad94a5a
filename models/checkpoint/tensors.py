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
    "F8_E8M0": torch.uint8,  # a scale's exponent
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
MAPPED_BYTES = 1 << 22  # the most of a file that is mapped at once; its pages count as this process's memory
INDEX = ".safetensors.index.json"
TRANSFORMERS, DIFFUSERS = "model", "diffusion_pytorch_model"  # how each library's names for weight files begin
_SAMPLED_ROWS = 64
_AGAIN = "Download or copy it again."


@dataclass(frozen=True)
class StoredTensor:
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


def differ(one: StoredTensor, other: StoredTensor) -> bool:
    """Whether a sample of two matrices' rows differs by more than their types explain. False until both are here."""
    if one.shape != other.shape:
        return True
    if not (one.path.exists() and other.path.exists()):
        return False
    rows = range(0, one.shape[0], -(-one.shape[0] // _SAMPLED_ROWS))
    first, second = (torch.cat([each.read(range(row, row + 1)) for row in rows]) for each in (one, other))
    return not (torch.equal(first.to(second.dtype), second) or torch.equal(first, second.to(first.dtype)))


def weight_files(source: Source, stem: str) -> list[str]:
    """The files that should hold the weights, whether or not they are here."""
    return _files(_weight_map(source, stem), stem)


def tensor_names(source: Source, stem: str) -> set[str]:
    """From the index where there is one, so that no shard is opened. Empty if there are configs and no weights."""
    return set(_weight_map(source, stem) or read_table(source, stem) or ())


def read_table(source: Source, stem: str) -> dict[str, StoredTensor] | None:
    """Every tensor by name, or None if there are configs and no weights. Nothing is downloaded."""
    weight_map, index = _weight_map(source, stem), stem + INDEX
    files = _files(weight_map, stem)
    with ThreadPoolExecutor(8) as pool:
        tables = list(pool.map(lambda name: _read_file(source, name), files))
    if all(table is None for table in tables):
        return None
    copies: dict[str, dict[str, StoredTensor]] = {}  # of each tensor, by file
    for file, table in zip(files, tables, strict=True):
        if table is None:
            raise PolystageError(f"The shard {source.folder / file} is missing, though {index} lists it. {_AGAIN}")
        for name, stored in table.items():
            copies.setdefault(name, {})[file] = stored
    return {name: _meant(name, each, weight_map.get(name), source, index) for name, each in copies.items()}


def _weight_map(source: Source, stem: str) -> dict[str, str]:
    """The shard of each tensor. It is empty if the weights are one file."""
    index = source.json(name := stem + INDEX)
    if index is None:
        return {}
    found = index.get("weight_map")
    if not isinstance(found, dict) or not all(isinstance(each, str) for each in found.values()):
        raise PolystageError(f"{source.folder / name} has no valid weight_map. {_AGAIN}")
    return {} if _index_is_stale(source, stem, set(found.values())) else found


def _index_is_stale(source: Source, stem: str, shards: set[str]) -> bool:
    """Saving one file over shards can leave their index, or them too. Saving shards over one file leaves the file."""
    single = f"{stem}.safetensors"
    if single in shards:
        return False
    beside, here = (source.folder / single).exists(), [(source.folder / each).exists() for each in shards]
    if source.revision:
        # A repository is what its library reads: transformers looks for the one file first, diffusers for the index.
        return stem == TRANSFORMERS and (beside if all(here) else source.has(single))
    if beside and any(here):
        raise PolystageError(
            f"{source.folder} has both {single} and the shards of {stem}{INDEX}. Move the outdated weights away."
        )
    return beside


def _files(weight_map: dict[str, str], stem: str) -> list[str]:
    return sorted(set(weight_map.values())) or [f"{stem}.safetensors"]


def _meant(name: str, copies: dict[str, StoredTensor], listed: str | None, source: Source, index: str) -> StoredTensor:
    """The copy of a tensor in the shard that the index lists, or else the only one."""
    first, *others = copies
    if listed in copies:
        return copies[listed]
    if others:
        cause = f"{name} is in both {first} and {others[0]}, and {source.folder / index} names neither."
        raise PolystageError(f"{cause} Correct the index, or download the model again.")
    return copies[first]


def no_weights(source: Source, stem: str) -> PolystageError:
    name = source.subfolder + weight_files(source, stem)[0]
    if any(source.folder.glob("*.bin")):
        return PolystageError(f"{source.name} has no {name}. Convert its .bin weights with save_pretrained.")
    return PolystageError(f"{source.name} has no weights: {name} is missing. Add the model's safetensors files.")


def _read_file(source: Source, name: str) -> dict[str, StoredTensor] | None:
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


def _parse(header: dict[str, Any], path: Path, start: int) -> dict[str, StoredTensor]:
    table = {}
    for name, entry in header.items():
        if name == "__metadata__":
            continue
        if entry["dtype"] not in _DTYPES:
            raise PolystageError(
                f"{name} in {path} has the unsupported type {entry['dtype']}. Use a 16-bit checkpoint."
            )
        table[name] = StoredTensor(
            name, _DTYPES[entry["dtype"]], tuple(entry["shape"]), path, start + entry["data_offsets"][0]
        )
    return table
