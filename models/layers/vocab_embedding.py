"""The embedding and the LM head, sharded by vocabulary."""

import torch
import torch.nn.functional as F
from torch import Tensor

from polystage.models.phases import Spans
from polystage.models.weight_builder import WeightBuilder


class VocabParallelEmbedding:
    def __init__(
        self, builder: WeightBuilder, size: int, hidden: int, head: bool = False, held: range | None = None
    ) -> None:
        """A ``head`` is stored as the checkpoint stores its linear layers. Only the tokens in ``held`` are loaded."""
        group = self._group = builder.ctx.mesh.tensor
        self.name = f"{builder.prefix}weight"  # of its tensor
        held = held or range(size)
        runs = (group.share(len(held), rank=rank) for rank in range(group.size))
        self._shares = [held[run.start : run.stop] for run in runs]
        whole = builder.linear("", size, hidden) if head else builder.weight("weight", size, hidden)
        self.weight = builder.table(whole.narrow(rows=self._shares[group.rank]))

    def embed(self, tokens: Tensor) -> Tensor:
        if self._group.size == 1:
            return self.weight.lookup(tokens)
        mine = self._shares[self._group.rank]
        local = tokens - mine.start
        found = self.weight.lookup(local.clamp(0, len(mine) - 1))
        return self._group.all_reduce(found.masked_fill_(((local < 0) | (local >= len(mine)))[:, None], 0))

    def logits(self, hidden: Tensor, spans: Spans = ()) -> Tensor:
        """For the tokens in ``spans``, in order, or else for all that are held."""
        if spans:
            runs = [_within(share, spans) for share in self._shares]
            mine = [self.weight.only(run, hidden) for run in runs[self._group.rank]]
            logits = torch.cat(mine, 1) if mine else hidden.new_empty((len(hidden), 0))
            widths = [sum(map(len, each)) for each in runs]
        else:
            logits, widths = self.weight(hidden), list(map(len, self._shares))
        if self._group.size > 1:
            parts = self._group.all_gather(F.pad(logits, (0, max(widths) - logits.shape[1])))
            logits = torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], 1)
        return logits.float()


def _within(share: range, spans: Spans) -> list[range]:
    """The parts of ``spans`` that are in ``share``, counted from its start."""
    first = share.start
    runs = (range(max(span.start, first) - first, min(span.stop, share.stop) - first) for span in spans)
    return [run for run in runs if run]
