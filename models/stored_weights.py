"""The checkpoint of a stage or of a drafter: its files, and the table of its tensors."""

import re
from dataclasses import KW_ONLY, dataclass
from functools import cached_property

import torch

from polystage.models.checkpoint.files import CheckpointFiles
from polystage.models.checkpoint.layouts import BYTES, WORDS
from polystage.models.checkpoint.quantization import Quantization
from polystage.models.checkpoint.source import Source
from polystage.models.checkpoint.tensors import StoredTensor
from polystage.models.checkpoint.weights import Checkpoint


@dataclass(eq=False)
class StoredWeights:
    name: str
    source: Source
    declared_dtype: torch.dtype
    quantization: Quantization | None
    _: KW_ONLY
    tensors: str = ""  # where stages share files, a pattern for the names that are this one's

    @property
    def files(self) -> tuple[CheckpointFiles, ...]:
        """The checkpoints that its tensors come from."""
        return (CheckpointFiles(self.source),)

    @property
    def transposed(self) -> bool:
        """Whether linear layers are stored as [inputs, outputs]."""
        return False

    @cached_property
    def table(self) -> dict[str, StoredTensor] | None:
        """None unless every one of its checkpoints can be listed without downloading it."""
        tables = [each.table() for each in self.files]
        return None if None in tables else self._join([each for each in tables if each])

    @cached_property
    def stored_dtype(self) -> torch.dtype:
        """The type of the largest floating-point tensor; configs are sometimes wrong about it."""
        floats = [
            each for each in (self.table or {}).values() if each.dtype.is_floating_point and each.dtype.itemsize > 1
        ]
        return max(floats, key=lambda each: torch.Size(each.shape).numel()).dtype if floats else self.declared_dtype

    @cached_property
    def packing(self) -> str | None:
        """The format of a quantised checkpoint, or its narrowest."""
        coded = self.table is None or any(each.dtype in BYTES + WORDS for each in self.table.values())
        return self.quantization.format if self.quantization and coded else None

    def fetch(self) -> None:
        """Make sure that the weights are on this node."""
        # Read afresh even if another process did the downloading: a table from the hub says where nothing is.
        self.table = self._join([each.fetch() for each in self.files])

    def checkpoint(self) -> Checkpoint:
        """With no tensor claimed yet."""
        return Checkpoint(self.table, self.declared_dtype, self.quantization, self.transposed)

    def _join(self, tables: list[dict[str, StoredTensor]]) -> dict[str, StoredTensor]:
        mine = re.compile(self.tensors).match
        return {name: stored for table in tables for name, stored in table.items() if mine(name)}
