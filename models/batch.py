"""The input batch that the runner gives a token model, and the interface of such a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor

from polystage.models.phases import Spans
from polystage.platforms.reference.paged_attention import AttentionMetadata

# From float32 logits, and a number that tells apart one position's draws, to a code for each sampled row.
Draw = Callable[[Tensor, int], Tensor]


class PagedSpec(Protocol):
    """State that a layer keeps for each position, in blocks. It must be hashable.

    ``kernel`` names the field of ``Kernels`` whose class holds it. That class has the constructor, ``nbytes``,
    ``index``, ``fixed_index`` and ``refill`` of ``PagedKVCache``. If it can hold 8-bit values, the spec is a dataclass
    with a field ``dtype``, which ``--kv-cache-dtype`` sets.
    """

    kernel: ClassVar[str]

    @property
    def window(self) -> int:
        """The positions that a row reads, its own included, or 0 for all.

        With a window, a sequence's table may leave out leading blocks. Its start then counts from the first one kept.
        """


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
    indices: list[Any]  # for each paged state, the attention metadata in its own form. Like layers share one
    # [sequences]: each one's row in a layer's slot state. That row is stale for a sequence that starts at 0.
    slots: Tensor
    states: list[Any]  # pages, or a [slots, *shape] tensor, as each layer declared
    # Rows, and [those rows, (1 + deepstack) * hidden]: what replaces their tokens' embeddings, then further features.
    embedded: tuple[Tensor, Tensor] | None = None
    codes: Tensor | None = None  # [rows, code_width]
    following: Tensor | None = None  # [rows, 1 + code_width]: the next row's token and codes; zeros if it is sampled
    delta_index: Any = None  # the index of the gated-delta kernel. The first such layer fills it in
    selected: Tensor | None = None  # the positions that the latest sparse indexer chose, for layers that have none
    previous: Tensor | None = None  # for a drafter: the hidden state of the position before each row's token

    @property
    def index_fields(self) -> list[Any]:
        """The members of each distinct index, for a ``Replayer``. Where a platform has one, indices are tuples."""
        distinct = {id(index): index for index in self.indices if index is not None}
        return [each for index in distinct.values() for each in index]


class TokenModel(ABC):
    """One rank's part of a model that predicts the next position."""

    hidden_size: int
    vocab_size: int
    answers: Spans = ()  # the only tokens it can give, if not all
    axes = 1  # rotary axes
    deepstack = 0  # the further features of an image token, one for each of so many first layers
    recurrent = False  # some layer, on this rank or another, keeps state that sums up a whole prefix
    shares_prefixes = True  # false if what it keeps for a position depends on a later one
    code_width = 0  # codes that accompany each token
    code_values = 0  # each is below this
    capturable = False  # ``forward`` reads only the positions, the indices and the states, so a graph may replay it
    feeds_drafter = False  # a drafter, on this rank or another, takes the last layer's output for every row
    drafter: "Drafter | None" = None  # only on the first pipeline stage, which has the embedding and the LM head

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


class Drafter(TokenModel):
    """One rank's part of a small model that guesses the next tokens of another, the target.

    Its layers' caches are further ones of the target's, and none is recurrent. Its logits are for the target's tokens.
    If the target ``feeds_drafter``, ``embed`` joins each token with ``Batch.previous``. For the first draft token that
    is the ``condition`` of the target's output, and for each further one it is what ``forward`` gave.
    """

    states: range  # its places in ``Batch.states``. They keep the whole context, even where a layer has a window
    context: int  # beyond so many positions it still runs, but guesses badly
    has_experts = False  # of the kind that attention groups share, so that they must make its passes together

    def condition(self, hidden: Tensor) -> Tensor:
        """From rows of the target's output, which it leaves as they are, to [rows, hidden_size]."""
        raise NotImplementedError

    def fill(self, batch: Batch) -> None:
        """Store in its cache what a whole pass would. It leaves out the last feed-forward, and so any experts."""
        raise NotImplementedError
