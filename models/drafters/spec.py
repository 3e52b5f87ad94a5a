"""What a token stage knows of its drafter: where its weights are, and how to build a rank's part of it."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar

from polystage.models.batch import Drafter, TokenModel
from polystage.models.checkpoint.fingerprint import weights_fingerprint
from polystage.models.stored_weights import StoredWeights
from polystage.models.weight_builder import WeightBuilder

if TYPE_CHECKING:
    from polystage.models.stage import TokenStage

# A method of --speculative-config, and the hub id or folder and the revision of its weights, if they are apart.
DrafterOrigin = tuple[str, str | None, str | None]


class DrafterSpec(ABC):
    """Its methods take the target's ``stage``, and the ``target`` that a rank has built of that."""

    method: ClassVar[str]
    takes_hidden_states: ClassVar[bool] = True
    weights: StoredWeights | None  # its checkpoint, unless its tensors are among the target's

    @abstractmethod
    def assemble(self, stage: "TokenStage", target: TokenModel, builder: WeightBuilder) -> Drafter:
        """Declare one rank's parameters and cache. ``builder`` reads the checkpoint that has its tensors."""

    @abstractmethod
    def unused(self, stage: "TokenStage") -> tuple[str, ...]:
        """Patterns for the tensors of that checkpoint that it need not take."""

    @property
    def origin(self) -> DrafterOrigin:
        """What opens the same drafter on any node."""
        source = self.weights and self.weights.source
        return (self.method, source.name, source.revision) if source else (self.method, None, None)

    @property
    def fingerprint(self) -> str | None:
        """That of a checkpoint of its own. It is no part of the model's, since no answer depends on a drafter."""
        return weights_fingerprint(self.weights.source, self.weights.files) if self.weights else None

    def fetch(self) -> None:
        if self.weights:
            self.weights.fetch()

    def build(self, stage: "TokenStage", target: TokenModel, builder: WeightBuilder) -> Drafter:
        """It adds to the declarations of the target's ``builder``."""
        first = len(builder.states)
        drafter = self.assemble(stage, target, self._reading(builder))
        drafter.states = range(first, len(builder.states))
        return drafter

    def check(self, stage: "TokenStage", target: TokenModel, builder: WeightBuilder) -> None:
        """Refuse a missing, misshapen or unexpected tensor."""
        builder = self._reading(builder)
        self.assemble(stage, target, builder)
        builder.checkpoint.refuse_unclaimed("|".join([r"inv_freq$", *self.unused(stage)]))

    def _reading(self, builder: WeightBuilder) -> WeightBuilder:
        if self.weights is None:
            return builder
        builder.checkpoint.others.append(checkpoint := self.weights.checkpoint())
        return replace(builder, checkpoint=checkpoint)
