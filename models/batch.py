"""The input batch that the runner gives a token model, and the interface of such a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from polystage.models.phases import Spans
from polystage.platforms.reference.paged_attention import AttentionMetadata

# From float32 logits, and a number that tells apart one position's draws, to a code for each sampled row.
Draw = Callable[[Tensor, int], Tensor]


@dataclass(frozen=True)
class SlotSpec:
    """Recurrent state of a fixed size that a layer keeps for each request, in place of a paged KV cache."""

    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass
class Batch:
    """Rows from several sequences, packed end to end."""

    tokens: Tensor  # [rows]
    positions: Tensor  # [axes, rows]: rotary positions, which need not be places in the sequence
    layout: AttentionMetadata
    index: Any  # the attention metadata in the platform's own form
    # [sequences]: each one's row in a layer's slot state. That row is stale for a sequence that starts at 0.
    slots: Tensor
    states: list[Any]  # PagedKVCache, or a [slots, *shape] tensor, as each layer declared
    embedded: tuple[Tensor, Tensor] | None = None  # rows, and the vectors that replace their tokens' embeddings
    codes: Tensor | None = None  # [rows, code_width]
    following: Tensor | None = None  # [rows, 1 + code_width]: the next row's token and codes; zeros if it is sampled
    delta_index: Any = None  # the same for the gated-delta kernel. The first such layer fills it in


class TokenModel(ABC):
    """One rank's part of a model that predicts the next position."""

    hidden_size: int
    vocab_size: int
    answers: Spans = ()  # the only tokens it can give, if not all
    axes = 1  # rotary axes
    recurrent = False  # some layer, on this rank or another, keeps state that sums up a whole prefix
    code_width = 0  # codes that accompany each token
    code_values = 0  # each is below this

    @abstractmethod
    def embed(self, batch: Batch) -> Tensor:
        """The input of the first layer, [rows, hidden]."""

    @abstractmethod
    def forward(self, batch: Batch, hidden: Tensor) -> Tensor:
        """Run this rank's layers. May overwrite ``hidden``."""

    @abstractmethod
    def logits(self, hidden: Tensor, spans: Spans = ()) -> Tensor:
        """Float32 logits for rows of the last layer's output: of the tokens in ``spans``, or else of all."""

    def codes(self, batch: Batch, hidden: Tensor, sampled: Tensor, tokens: Tensor, draw: Draw) -> Tensor:
        """With a ``code_width``: the codes that go with the ``tokens`` just drawn for the rows ``sampled``.

        It is given every row's ``hidden``, on every step. If no row is sampled, it must not ``draw``.
        """
        raise NotImplementedError
