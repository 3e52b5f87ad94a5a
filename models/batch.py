"""What the engine gives a token model on each step, and what it expects of one."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from polystage.platforms.reference.pages import Layout


@dataclass(frozen=True)
class SlotSpec:
    """State of a fixed size that a layer keeps for each request, in place of pages."""

    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass
class Batch:
    """Rows from several sequences, packed end to end."""

    tokens: Tensor  # [rows]
    positions: Tensor  # [axes, rows]: rotary positions, which need not be places in the sequence
    layout: Layout
    index: Any  # the layout as the platform's attention wants it
    # [sequences]: each one's row in a layer's slot state. That row is stale for a sequence that starts at 0.
    slots: Tensor
    states: list[Any]  # Pages, or a [slots, *shape] tensor, as each layer declared
    embedded: tuple[Tensor, Tensor] | None = None  # rows, and the vectors that replace their tokens' embeddings
    codes: Tensor | None = None  # [rows, code_width]


class TokenModel(ABC):
    """One rank's part of a model that predicts the next position."""

    hidden_size: int
    axes = 1  # rotary axes
    code_width = 0  # codes that accompany each token

    @abstractmethod
    def embed(self, batch: Batch) -> Tensor:
        """The input of the first layer, [rows, hidden]."""

    @abstractmethod
    def forward(self, batch: Batch, hidden: Tensor) -> Tensor:
        """Run this rank's layers. May overwrite ``hidden``."""

    @abstractmethod
    def logits(self, hidden: Tensor) -> Tensor:
        """Float32 logits for rows of the last layer's output."""

    def codes(self, hidden: Tensor, tokens: Tensor, draw: Callable[[Tensor, int], Tensor]) -> Tensor:
        """With a ``code_width``: the codes for the ``tokens`` just sampled. ``draw(logits, column)`` samples one."""
        raise NotImplementedError
