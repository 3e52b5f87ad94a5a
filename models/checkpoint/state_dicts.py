"""State dicts from ``torch.save`` (.bin, .pth). They are opened with ``weights_only``, so no code in them runs."""

import pickle
import threading
import zipfile
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from polystage.models.checkpoint.tensors import StoredTensor
from polystage.platforms.errors import PolystageError


class StateDictFile:
    """One file, open from the first read until ``close``. It is mapped, unless it has the format of torch 1.5."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._mapped = zipfile.is_zipfile(path)
        self._tensors: dict[str, Tensor] | None = None
        self._lock = threading.Lock()

    @property
    def overhead(self) -> int:
        """The host memory that it holds while it is open, and that the system cannot take back."""
        return 0 if self._mapped else self._path.stat().st_size

    def table(self) -> dict[str, StoredTensor]:
        tensors = self._open("cpu" if self._mapped else "meta")
        return {
            name: StateDictTensor(name, each.dtype, tuple(each.shape), self._path, 0, self, name)
            for name, each in tensors.items()
        }

    def __getitem__(self, key: str) -> Tensor:
        with self._lock:
            self._tensors = self._tensors or self._open("cpu")
            return self._tensors[key]

    def close(self) -> None:
        self._tensors = None

    def _open(self, device: str) -> dict[str, Tensor]:
        path = self._path
        try:
            content = torch.load(str(path), map_location=device, weights_only=True, mmap=self._mapped)
        except pickle.UnpicklingError:  # torch's message suggests turning the protection off
            raise PolystageError(
                f"{path} is damaged, or holds objects other than tensors, which are never loaded. Download it again."
            ) from None
        except Exception as error:  # a damaged file can fail in any part of the reader
            cause = str(error).strip().partition("\n")[0].partition(". ")[0] or type(error).__name__
            raise PolystageError(
                f"{path} is truncated or is not a torch checkpoint ({cause}). Download or copy it again."
            ) from None
        if isinstance(content, dict):
            content = content.get("state_dict", content)
        if not isinstance(content, dict) or not any(isinstance(each, Tensor) for each in content.values()):
            raise PolystageError(f"{path} holds no state dict. Restore it from the model's source.")
        return {str(name): each.detach() for name, each in content.items() if isinstance(each, Tensor)}


@dataclass(frozen=True)
class StateDictTensor(StoredTensor):
    pickle: StateDictFile
    key: str  # its name in the file

    def read(self, rows: range, columns: range | None = None) -> Tensor:
        part = self.pickle[self.key].reshape(-1, self.shape[-1] if self.shape else 1)[rows.start : rows.stop]
        part = part if columns is None else part[:, columns.start : columns.stop]
        return part.clone(memory_format=torch.contiguous_format)
