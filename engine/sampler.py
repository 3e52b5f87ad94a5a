"""From logits to tokens: the check for overflow, penalties, and random draws that a replay repeats."""

from collections import Counter
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from polystage.engine.scheduler import Entry
from polystage.platforms.kernels import Kernels
from polystage.platforms.reference.sampling import Draws

_WORD = (1 << 64) - 1
_LARGEST = 1e30  # logits are held below this, so that differences between them are finite


def _mix(word: int) -> int:
    """SplitMix64's output function."""
    word = (word + 0x9E3779B97F4A7C15) & _WORD
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 & _WORD
    word = (word ^ word >> 27) * 0x94D049BB133111EB & _WORD
    return word ^ word >> 31


def uniform(seed: int, position: int, column: int = 0) -> float:
    """A float32 in [0, 1) that depends on nothing else. ``column`` tells apart several draws at one position."""
    return (_mix(_mix(seed & _WORD) ^ (position | column << 40)) >> 40) / (1 << 24)


class Sampler:
    """Samples the rows of one step."""

    def __init__(self, step: list[Entry], kernels: Kernels) -> None:
        self._kernels = kernels
        # For each sampled row: its entry, and the position of the token it will give.
        self._rows = [
            (entry, entry.start + len(entry.tokens) - back) for entry in step for back in reversed(range(entry.samples))
        ]

    def prepare(self, logits: Tensor) -> Tensor:
        """Make the logits fit to draw from, in place. Returns whether each row was finite; if not, its draw is void."""
        finite = logits.sum(-1).isfinite()
        self._penalize(logits.nan_to_num_(0, 0, 0))
        return finite

    def draw(self, logits: Tensor, column: int) -> Tensor:
        settings = [entry.sequence.request.sampling for entry, _ in self._rows]
        chances = [
            uniform(each.seed, position, column) if each.temperature else 0
            for each, (_, position) in zip(settings, self._rows, strict=True)
        ]
        draws = Draws(
            temperature=np.array([each.temperature for each in settings], np.float32),
            top_k=np.array([each.top_k for each in settings], np.int64),
            top_p=np.array([each.top_p for each in settings], np.float32),
            min_p=np.array([each.min_p for each in settings], np.float32),
            uniform=np.array(chances, np.float32),
        )
        return self._kernels.sample(logits, draws)

    def _penalize(self, logits: Tensor) -> None:
        parts = list(self._penalties(logits.shape[1]))
        if not parts:
            return
        places, factors, costs = (
            torch.from_numpy(np.concatenate(each)).to(logits.device) for each in zip(*parts, strict=True)
        )
        seen = logits.view(-1)[places]
        logits.view(-1)[places] = (torch.where(seen > 0, seen / factors, seen * factors) - costs).clamp(
            -_LARGEST, _LARGEST
        )

    def _penalties(self, vocab_size: int) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """For each row with penalties: where its seen tokens' logits are, their factor, and what comes off them."""
        for row, (entry, position) in enumerate(self._rows):
            request = entry.sequence.request
            if not request.sampling.penalizes:
                continue
            # Guessed rows count the guesses before them as said.
            known = entry.sequence.tokens
            said = Counter(
                known[len(request.prompt) :] + entry.tokens[len(known) - entry.start : position - entry.start]
            )
            seen = np.fromiter(said, np.int64, len(said))
            costs = np.fromiter(said.values(), np.float32, len(said)) * request.sampling.frequency_penalty
            costs += request.sampling.presence_penalty
            if request.sampling.repetition_penalty != 1:
                seen = np.concatenate([seen, np.fromiter(entry.sequence.prompt_tokens - said.keys(), np.int64)])
                costs = np.pad(costs, (0, len(seen) - len(costs)))
            yield seen + row * vocab_size, np.full_like(costs, request.sampling.repetition_penalty), costs
