"""A draft model: any smaller text model with the target's tokenizer."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from polystage.models.batch import Batch, Drafter, TokenModel
from polystage.models.drafters.spec import DrafterSpec
from polystage.models.phases import Spans
from polystage.models.stage import TokenStage
from polystage.models.text import Text, has_tokenizer
from polystage.models.weight_builder import WeightBuilder
from polystage.platforms.collectives import Group, Mesh
from polystage.platforms.errors import PolystageError
from polystage.platforms.parallel_config import ParallelConfig


def own_mesh(builder: WeightBuilder, splits: Callable[[ParallelConfig], bool]) -> WeightBuilder:
    """For a drafter that is no part of the target: it is in no pipeline, and shares no experts with other engines.

    It is split among the tensor-parallel ranks if it can be, and otherwise whole on each.
    """
    tensor = builder.ctx.mesh.tensor
    mesh = Mesh(tensor if splits(ParallelConfig(tensor.size)) else Group())
    return replace(builder, ctx=replace(builder.ctx, mesh=mesh))


class ModelDrafter(Drafter):
    """It fits the target's tokens and positions to a model that may have fewer of either, or more."""

    def __init__(self, model: TokenModel, target: TokenModel, context: int) -> None:
        self.model, self.context, self.capturable = model, context, model.capturable
        self.hidden_size, self.vocab_size, self.axes = model.hidden_size, target.vocab_size, target.axes

    def embed(self, batch: Batch) -> Tensor:
        return self.model.embed(self._fitted(batch))

    def forward(self, batch: Batch, hidden: Tensor) -> Tensor:
        positions = batch.positions[:1].clamp(max=self.context - 1).expand(self.model.axes, -1)
        return self.model.forward(replace(self._fitted(batch), positions=positions), hidden)

    def logits(self, hidden: Tensor, spans: Spans = ()) -> Tensor:
        assert not spans
        logits, more = self.model.logits(hidden), self.vocab_size - self.model.vocab_size
        return F.pad(logits, (0, more), value=-torch.inf) if more > 0 else logits[:, : self.vocab_size].contiguous()

    def _fitted(self, batch: Batch) -> Batch:
        size = self.model.vocab_size
        return replace(batch, tokens=batch.tokens.clamp(max=size - 1)) if size < self.vocab_size else batch


@dataclass(eq=False)
class DraftModel(DrafterSpec):
    method: ClassVar[str] = "draft_model"
    takes_hidden_states: ClassVar[bool] = False
    weights: TokenStage

    def assemble(self, stage: TokenStage, target: TokenModel, builder: WeightBuilder) -> Drafter:
        model = self.weights.assemble(own_mesh(builder, self.weights.splits))
        if model.recurrent:
            raise PolystageError(
                f"{self.weights.source.name} cannot be a draft model: its recurrent layers cannot take back a "
                "rejected token. Give one with attention in every layer, or use the method mtp."
            )
        return ModelDrafter(model, target, self.weights.default_context)

    def unused(self, stage: TokenStage) -> tuple[str, ...]:
        return self.weights.unused

    def check(self, stage: TokenStage, target: TokenModel, builder: WeightBuilder) -> None:
        super().check(stage, target, builder)
        # Configs alone can be planned. Whatever has weights needs a tokenizer.
        if all(each.table is not None or has_tokenizer(each.source) for each in (stage, self.weights)):
            _refuse_other_tokens(stage, self.weights)


def _refuse_other_tokens(target: TokenStage, draft: TokenStage) -> None:
    """Added tokens may differ, as they do between a base model and its tuned ones. They only cost a few drafts."""
    texts = Text(target.source), Text(draft.source)
    added = {token for each in texts for token in each.added.values()}
    theirs, mine = ({token: name for name, token in each.tokenizer.get_vocab().items()} for each in texts)
    differing = (token for token in (theirs.keys() | mine.keys()) - added if theirs.get(token) != mine.get(token))
    if (token := min(differing, default=None)) is not None:
        raise PolystageError(
            f"{draft.source.name} cannot draft for {target.source.name}: its token {token} is {mine.get(token)!r}, "
            f"not {theirs.get(token)!r}. Give a draft model with the same tokenizer."
        )
