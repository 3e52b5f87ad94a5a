"""The sampler: overflow check, penalties, logit bias, grammar masks, and seeded sampling that a replay repeats."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from polystage.engine.input_batch import Ints, SamplingGroup
from polystage.engine.logprobs import LogprobsCollector
from polystage.engine.scheduler import ScheduledSequence
from polystage.models.phases import Spans
from polystage.platforms.kernels import Kernels
from polystage.platforms.reference.sampling import SamplingMetadata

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


class SamplerOutput(NamedTuple):
    values: Tensor
    finite: Tensor  # whether each row's logits were; if not, its draw is void


class _Row(NamedTuple):
    entry: ScheduledSequence
    position: int  # of the token that it will give

    def generated(self, most: int | None = None) -> list[int]:
        """The output tokens before this row, or the last ``most`` of them. Earlier draft tokens count as output."""
        entry, known = self.entry, self.entry.sequence.tokens
        first = max(len(entry.sequence.request.prompt), 0 if most is None else self.position - most)
        return known[first:] + entry.tokens[max(first, len(known)) - entry.start : self.position - entry.start]


class Sampler:
    """Samples the rows of one step."""

    def __init__(self, step: list[ScheduledSequence], kernels: Kernels) -> None:
        self.logprobs = LogprobsCollector(step)
        self._kernels = kernels
        self._rows = [
            _Row(entry, entry.start + len(entry.tokens) - back)
            for entry in step
            for back in reversed(range(entry.samples))
        ]

    def choose(self, logits: Tensor, choice: SamplingGroup | None = None) -> SamplerOutput:
        """Tokens for the rows of ``choice``, whose logits cover only its allowed tokens, or else for all rows.

        The logits are overwritten.
        """
        rows = self._rows if choice is None else [self._rows[number] for number in choice.rows]
        spans = choice.spans if choice else ()
        finite = _make_finite(logits)
        self.logprobs.keep(logits)
        _penalize(logits, rows, spans)
        _bias(logits, rows)
        _forbid(logits, rows)
        _drop_unlikely(logits, rows)
        columns = _avoid_repeats(self._draw(logits, rows, 0), logits, rows, spans)
        self.logprobs.add_sampled(columns)
        return SamplerOutput(_tokens(columns, spans), finite)

    def code(self, logits: Tensor, number: int) -> SamplerOutput:
        """One code for every row. The rules that are about tokens do not apply. The logits are overwritten."""
        finite = _make_finite(logits)
        return SamplerOutput(self._draw(logits, self._rows, 1 + number), finite)

    def _draw(self, logits: Tensor, rows: list[_Row], column: int) -> Tensor:
        settings = [entry.sequence.request.sampling for entry, _ in rows]
        chances = [
            uniform(each.seed, position, column) if each.temperature else 0
            for each, (_, position) in zip(settings, rows, strict=True)
        ]
        draws = SamplingMetadata(
            temperature=np.array([each.temperature for each in settings], np.float32),
            top_k=np.array([each.top_k for each in settings], np.int64),
            top_p=np.array([each.top_p for each in settings], np.float32),
            min_p=np.array([each.min_p for each in settings], np.float32),
            uniform=np.array(chances, np.float32),
        )
        return self._kernels.sample(logits, draws)


def _make_finite(logits: Tensor) -> Tensor:
    """In place. Returns whether each row already was."""
    finite = logits.sum(-1).isfinite()
    logits.nan_to_num_(0, 0, 0)
    return finite


def _penalize(logits: Tensor, rows: list[_Row], spans: Spans) -> None:
    parts = list(_penalties(rows, spans, logits.shape[1]))
    if not parts:
        return
    places, factors, costs = (
        torch.from_numpy(np.concatenate(each)).to(logits.device) for each in zip(*parts, strict=True)
    )
    seen = logits.view(-1)[places]
    logits.view(-1)[places] = (torch.where(seen > 0, seen / factors, seen * factors) - costs).clamp(-_LARGEST, _LARGEST)


def _penalties(rows: list[_Row], spans: Spans, width: int) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """For each row with penalties: where its seen tokens' logits are, their factor, and what comes off them."""
    for number, row in enumerate(rows):
        sequence = row.entry.sequence
        sampling = sequence.request.sampling
        if not sampling.penalizes:
            continue
        generated = Counter(row.generated())
        seen = np.fromiter(generated, np.int64, len(generated))
        costs = np.fromiter(generated.values(), np.float32, len(generated)) * sampling.frequency_penalty
        costs += sampling.presence_penalty
        if sampling.repetition_penalty != 1:
            seen = np.concatenate([seen, np.fromiter(sequence.prompt_tokens - generated.keys(), np.int64)])
            costs = np.pad(costs, (0, len(seen) - len(costs)))
        if spans:
            seen = _columns(seen, spans)
            seen, costs = seen[seen >= 0], costs[seen >= 0]
        yield seen + number * width, np.full_like(costs, sampling.repetition_penalty), costs


def _bias(logits: Tensor, rows: list[_Row]) -> None:
    for number, row in enumerate(rows):
        if row.entry.sequence.request.sampling.bias:
            tokens, amounts = (torch.from_numpy(each).to(logits.device) for each in row.entry.sequence.bias)
            logits[number].index_add_(0, tokens, amounts)


def _forbid(logits: Tensor, rows: list[_Row]) -> None:
    """Apply the grammar's mask, and mask stop tokens before ``min_tokens`` unless the grammar allows nothing else."""
    for number, row in enumerate(rows):
        request = row.entry.sequence.request
        early = row.position - len(request.prompt) < request.sampling.min_tokens
        if not early and not request.matcher:
            continue
        forbidden = (
            request.matcher.forbidden(row.generated()) if request.matcher else np.zeros(logits.shape[1], np.bool_)
        )
        if early:
            stricter = forbidden.copy()
            stricter[[token for token in request.stop_tokens if token < len(stricter)]] = True
            forbidden = forbidden if stricter.all() else stricter
        if not forbidden.all():  # a grammar that has failed, whose draw is void
            logits[number].masked_fill_(torch.from_numpy(forbidden).to(logits.device), -torch.inf)


def _drop_unlikely(logits: Tensor, rows: list[_Row]) -> None:
    floors = [entry.sequence.request.sampling.min_probability for entry, _ in rows]
    if any(floors):
        probabilities, floor = logits.softmax(-1), torch.tensor(floors).to(logits.device)[:, None]
        logits.masked_fill_(probabilities < torch.minimum(floor, probabilities.amax(-1, keepdim=True)), -torch.inf)


def _avoid_repeats(drawn: Tensor, logits: Tensor, rows: list[_Row], spans: Spans) -> Tensor:
    windows = [entry.sequence.request.sampling.repeat_window for entry, _ in rows]
    if not any(windows):
        return drawn
    recent = np.full((len(rows), max(windows)), -1, np.int64)
    for number, (row, window) in enumerate(zip(rows, windows, strict=True)):
        generated = row.generated(window)
        recent[number, : len(generated)] = generated
    columns = torch.from_numpy(_columns(recent, spans) if spans else recent).to(drawn.device)
    return torch.where((columns == drawn[:, None]).any(1), logits.argmax(-1), drawn)


def _columns(tokens: Ints, spans: Spans) -> Ints:
    """Where each token is among the logits of ``spans``, or -1."""
    columns, before = np.full_like(tokens, -1), 0
    for span in spans:
        columns = np.where((span.start <= tokens) & (tokens < span.stop), tokens - span.start + before, columns)
        before += span.stop - span.start
    return columns


def _tokens(columns: Tensor, spans: Spans) -> Tensor:
    """The reverse, on the device: a column moves up by the gap before each span that it has reached."""
    tokens, end = columns, 0
    for span in spans:
        tokens = torch.where(tokens >= end, tokens + (span.start - end), tokens)
        end = span.stop
    return tokens
