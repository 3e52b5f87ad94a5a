"""What a family tells the rest of the system about each of its stages."""

import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import torch

from polystage.models.batch import TokenModel
from polystage.models.checkpoint.source import Source
from polystage.models.checkpoint.tensors import Stored, no_weights, read_table, weight_files
from polystage.models.checkpoint.weights import Checkpoint
from polystage.models.decoder import Decoder, DecoderSpec
from polystage.models.scope import Scope, Site


@dataclass(eq=False)
class TokenStage:
    """A decoder and the files it loads from. The engine batches its requests continuously."""

    kind: ClassVar[str] = "token"

    name: str
    source: Source
    spec: DecoderSpec
    declared_dtype: torch.dtype
    dtypes: tuple[str, ...] = ("bfloat16", "float16", "float32")  # the compute types it survives

    @cached_property
    def table(self) -> dict[str, Stored] | None:
        return read_table(self.source)

    @cached_property
    def stored_dtype(self) -> torch.dtype:
        """The type of the largest floating-point tensor; configs are sometimes wrong about it."""
        floats = [
            each for each in (self.table or {}).values() if each.dtype.is_floating_point and each.dtype.itemsize > 1
        ]
        return max(floats, key=lambda each: torch.Size(each.shape).numel()).dtype if floats else self.declared_dtype

    @property
    def packing(self) -> str | None:
        """The format of a quantised checkpoint: "fp8" or "int4"."""
        return None

    @property
    def context(self) -> int:
        return self.spec.rotary.context

    @cached_property
    def layer_kinds(self) -> list[int]:
        """For each layer, the first that is built the same: from the same spec, and tensors of the same types."""
        tensors = defaultdict(set)
        for name, stored in (self.table or {}).items():
            if match := re.search(r"\.layers\.(\d+)\.(.*)", name):
                tensors[int(match[1])].add((match[2], stored.dtype, stored.shape))
        first: dict[object, int] = {}
        return [first.setdefault((each, frozenset(tensors[n])), n) for n, each in enumerate(self.spec.layers)]

    def fetch(self) -> None:
        """Make sure that the weights are on this node."""
        if self.table is None:
            raise no_weights(self.source)
        files = weight_files(self.source)
        if not all((self.source.folder / name).exists() for name in files):
            self.source.fetch(files)
            self.table = read_table(self.source)

    def build(self, site: Site) -> tuple[TokenModel, Scope]:
        """One rank's modules, with their parameters allocated and not yet loaded."""
        scope = Scope(Checkpoint(self.table, self.declared_dtype), site)
        return Decoder(self.spec, scope), scope

    def check(self) -> None:
        """Refuse a checkpoint with a missing, misshapen or unexpected tensor."""
        _, scope = self.build(Site(torch.device("meta"), torch.float32))
        scope.checkpoint.refuse_unclaimed(r"rotary_emb\.inv_freq$" + (r"|^lm_head\.weight$" if self.spec.tied else ""))
