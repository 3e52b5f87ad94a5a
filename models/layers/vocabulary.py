"""The embedding table and the output head, split among ranks by token."""

import torch
import torch.nn.functional as F
from torch import Tensor

from polystage.models.scope import Scope


class Vocabulary:
    def __init__(self, scope: Scope, size: int, hidden: int, head: bool = False) -> None:
        """A ``head`` is stored as the checkpoint stores its linear layers."""
        group = self._group = scope.site.mesh.tensor
        self._shares = [group.share(size, rank=rank) for rank in range(group.size)]
        whole = scope.linear("", size, hidden) if head else scope.weight("weight", size, hidden)
        # An error here reaches the logits with nothing to average it out, so four bits are too few.
        weights = "int8" if scope.site.weights == "int4" else None
        self.weight = scope.matrix(whole.narrow(rows=self._shares[group.rank]), weights=weights)

    def embed(self, tokens: Tensor) -> Tensor:
        if self._group.size == 1:
            return self.weight.lookup(tokens)
        mine = self._shares[self._group.rank]
        local = tokens - mine.start
        found = self.weight.lookup(local.clamp(0, len(mine) - 1))
        return self._group.all_reduce(found.masked_fill_(((local < 0) | (local >= len(mine)))[:, None], 0))

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self.weight(hidden)
        if self._group.size > 1:
            parts = self._group.all_gather(F.pad(logits, (0, len(self._shares[0]) - logits.shape[1])))
            logits = torch.cat([part[:, : len(share)] for part, share in zip(parts, self._shares, strict=True)], 1)
        return logits.float()
