"""Repetition, presence and frequency penalties, from token counts that stay on the device."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from polystage.engine.scheduler import PLACEHOLDER_TOKEN, ScheduledSequence
from polystage.engine.sequence import Sequence
from polystage.models.phases import Span, Spans
from polystage.platforms.block_table import Ints
from polystage.platforms.transfer import to_device

_IN_PROMPT = 0.5
_ROWS_AT_ONCE = 128  # so that a full batch's penalties take less memory than its draw
_LARGEST = 1e30  # logits are held below this, so that differences between them are finite


class TokenCounts:
    """For each slot and token: how often it stands in the answer, plus a half if it stands in the prompt.

    A token is counted by the step that has it as an input. So the host need not know it, and nothing is ever undone.
    """

    def __init__(self, vocab_size: int, last_tokens: Tensor) -> None:
        """``last_tokens`` holds, for each slot, the token that a placeholder stands for."""
        self._last_tokens, self._vocab_size, self._device = last_tokens, vocab_size, last_tokens.device
        self._counts = torch.empty(len(last_tokens), vocab_size, dtype=torch.float32, device=self._device)

    @property
    def nbytes(self) -> int:
        return self._counts.nbytes

    def update(self, entries: list[ScheduledSequence]) -> None:
        """Count each one's tokens up to its first sampled row. Steps must come in order."""
        slots: list[int] = []
        tokens: list[int] = []
        for sequence, _, start, inputs, samples, _, _ in entries:
            if not sequence.counted:
                self._begin(sequence)
            stop = start + len(inputs) - samples + 1
            new = inputs if sequence.counted == start and samples == 1 else sequence.tokens[sequence.counted : stop]
            slots += [sequence.slot] * len(new)
            tokens += new
            sequence.counted = stop
        if tokens:
            rows, columns = to_device(np.array([slots, tokens]), self._device)
            if PLACEHOLDER_TOKEN in tokens:
                columns = torch.where(columns == PLACEHOLDER_TOKEN, self._last_tokens[rows], columns)
            _add_one(self._counts, rows, columns)

    def penalize(
        self,
        logits: Tensor,
        spans: Spans,
        rows: Ints,
        slots: Ints,
        penalties: NDArray[np.float32],
        drafts: list[tuple[int, int]],
        inputs: Tensor | None = None,
    ) -> None:
        """In place, for these ``rows`` of the logits of ``spans``, or of all tokens.

        ``penalties`` is [rows, 3]: for repetition, presence and frequency. Each of ``drafts`` is a place in ``rows``
        and a draft token that comes before that row, which counts for it alone. With ``inputs``, its index there.
        """
        spans = spans or (Span(0, logits.shape[1]),)
        if logits.is_cpu:  # the counts can be read without a wait, and few are not zero
            if drafts and inputs is not None:
                tokens = inputs.tolist()
                drafts = [(place, tokens[index]) for place, index in drafts]
            found = [self._seen(slot, [t for at, t in drafts if at == n], spans) for n, slot in enumerate(slots)]
            cells = [row * logits.shape[1] + columns for row, (columns, _) in zip(rows, found, strict=True)]
            seen, counts = (torch.from_numpy(np.concatenate(each)) for each in (cells, [each for _, each in found]))
            settings = torch.from_numpy(penalties.repeat(list(map(len, cells)), 0).T)
            logits.put_(seen, _penalized(logits.take(seen), counts, *settings))
            return
        places, owners = to_device(np.array([rows, slots]), self._device)
        counts, settings = self._counts.index_select(0, owners), to_device(penalties.T, self._device)
        if drafts:
            before, given_as = to_device(np.array(drafts).T, self._device)
            _add_one(counts, before, given_as if inputs is None else inputs.index_select(0, given_as))
        parts = [counts[:, span.start : span.stop] for span in spans]
        counts = torch.cat(parts, 1) if len(parts) > 1 else parts[0]
        for first in range(0, len(rows), _ROWS_AT_ONCE):
            some = slice(first, first + _ROWS_AT_ONCE)
            given = counts[some], *settings[:, some, None]
            logits.index_copy_(0, places[some], _penalized(logits.index_select(0, places[some]), *given))

    def _seen(self, slot: int, drafts: list[int], spans: Spans) -> tuple[Ints, NDArray[np.float32]]:
        """On the CPU: the columns of ``spans`` whose counts are not zero, and those counts."""
        counts = self._counts.numpy()[slot]
        if drafts:
            np.add.at(counts := counts.copy(), drafts, 1)
        parts = [counts[span.start : span.stop] for span in spans]
        counts = np.concatenate(parts) if len(parts) > 1 else parts[0]
        columns = (counts > 0).nonzero()[0]
        return columns, counts[columns]

    def _begin(self, sequence: Sequence) -> None:
        request, counts = sequence.request, self._counts[sequence.slot].zero_()
        if request.sampling.repetition_penalty != 1:
            tokens = np.unique(request.prompt)
            tokens = tokens[(tokens >= 0) & (tokens < self._vocab_size)]  # one that an embedding replaces may be any
            counts.index_fill_(0, to_device(tokens, self._device), _IN_PROMPT)
        sequence.counted = len(request.prompt)


def _add_one(counts: Tensor, rows: Tensor, columns: Tensor) -> None:
    counts.view(-1).index_add_(0, rows * counts.shape[1] + columns, counts.new_ones(len(rows)))


def _penalized(logits: Tensor, counts: Tensor, repetition: Tensor, presence: Tensor, frequency: Tensor) -> Tensor:
    lowered = torch.where(logits > 0, logits / repetition, logits * repetition)
    lowered -= counts.floor().mul_(frequency).add_(presence).masked_fill_(counts < 1, 0)
    return torch.where(counts > 0, lowered.clamp_(-_LARGEST, _LARGEST), logits)
