"""What a family tells the rest of the system about each of its stages."""

import re
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import torch

from polystage.models.batch import TokenModel
from polystage.models.checkpoint.quantization import Quantization
from polystage.models.checkpoint.source import Source
from polystage.models.checkpoint.tensors import Stored, no_weights, read_table, weight_files
from polystage.models.checkpoint.weights import BYTES, WORDS, Checkpoint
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
    quantization: Quantization | None = None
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

    @cached_property
    def packing(self) -> str | None:
        """The format of a quantised checkpoint: "fp8" or "int4"."""
        coded = self.table is None or any(each.dtype in BYTES + WORDS for each in self.table.values())
        return self.quantization.format if self.quantization and coded else None

    @cached_property
    def _paddle_prefix(self) -> str | None:
        """Set if this is a Paddle checkpoint. Its config would not say so."""
        prefix = self.spec.paddle_prefix
        return prefix if prefix and any(name.startswith(f"{prefix}.") for name in self.table or ()) else None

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
        self.source.fetch(weight_files(self.source))
        # Read afresh even if another process did the downloading: a table from the hub says where nothing is.
        self.table = read_table(self.source)
        if self.table is None:
            raise no_weights(self.source)

    def build(self, site: Site) -> tuple[TokenModel, Scope]:
        """One rank's modules, with their parameters allocated and not yet loaded."""
        paddle = self._paddle_prefix
        scope = Scope(Checkpoint(self.table, self.declared_dtype, self.quantization, transposed=bool(paddle)), site)
        return Decoder(replace(self.spec, prefix=paddle or self.spec.prefix), scope), scope

    def check(self) -> None:
        """Refuse a checkpoint with a missing, misshapen or unexpected tensor."""
        _, scope = self.build(Site(torch.device("meta"), torch.float32))
        copies = [r"^lm_head\.weight$"] if self.spec.tied else []
        scope.checkpoint.refuse_unclaimed("|".join([r"rotary_emb\.inv_freq$", *copies, *self.spec.unused]))
