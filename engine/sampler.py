"""The sampler: overflow check, penalties, logit bias, grammar masks, and seeded sampling that a replay repeats."""

from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from polystage.engine.input_batch import PackedStep, SamplingGroup, runs
from polystage.engine.logprobs import LogprobsCollector
from polystage.engine.penalties import TokenCounts
from polystage.engine.scheduler import ScheduledSequence
from polystage.engine.sequence import SETTINGS
from polystage.models.phases import Spans
from polystage.platforms.block_table import Ints
from polystage.platforms.kernels import Kernels
from polystage.platforms.reference.sampling import SamplingMetadata
from polystage.platforms.transfer import to_device

_WORD = (1 << 64) - 1
_Words = TypeVar("_Words", int, NDArray[np.uint64])


def _mix(word: Any) -> Any:
    """SplitMix64's output function."""
    word = (word + 0x9E3779B97F4A7C15) & _WORD
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 & _WORD
    word = (word ^ word >> 27) * 0x94D049BB133111EB & _WORD
    return word ^ word >> 31


def uniform(seed: _Words, position: _Words, column: int = 0) -> Any:
    """A float32 in [0, 1) that depends on nothing else. ``column`` tells apart several draws at one position."""
    return (_mix(_mix(seed & _WORD) ^ (position | column << 40)) >> 40) / (1 << 24)


class SamplerOutput(NamedTuple):
    values: Tensor
    finite: Tensor  # whether each row's logits were; if not, its draw is void


class _Rows(NamedTuple):
    """Sampled rows, in the order of their logits."""

    owners: Ints  # each one's sequence, by its place in the step
    positions: Ints  # of the token that each will give
    settings: NDArray[np.void]


class _Row(NamedTuple):
    number: int  # among the logits
    entry: ScheduledSequence
    position: int

    def generated(self, most: int) -> list[int]:
        """The last ``most`` output tokens before this row. Earlier draft tokens count as output."""
        entry, known = self.entry, self.entry.sequence.tokens
        first = max(len(entry.sequence.request.prompt), self.position - most)
        return known[first:] + entry.tokens[max(first, len(known)) - entry.start : self.position - entry.start]


class Sampler:
    """Samples the rows of one step. Steps are sampled in order."""

    def __init__(
        self, step: list[ScheduledSequence], packed: PackedStep, kernels: Kernels, counts: TokenCounts
    ) -> None:
        self.logprobs = LogprobsCollector(step)
        self.grammar_errors: dict[int, str] = {}  # by place in the step
        self.inputs: Tensor | None = None  # each sampled row's token, if some are drafts that only the device knows
        self._step, self._slots, self._kernels, self._counts = step, packed.slots, kernels, counts
        settings = np.frombuffer(b"".join([entry.sequence.settings for entry in step]), SETTINGS)
        owners = np.arange(len(step)).repeat(packed.samples)
        self._rows = _Rows(owners, runs(packed.starts + packed.counts + 1, packed.samples), settings.take(owners))

    @property
    def ready(self) -> bool:
        """False while some grammar's mask depends on a token that has not been committed."""
        rows = self._restricted(self._rows)
        return not any(
            row.entry.sequence.request.matcher and row.position > len(row.entry.sequence.tokens) for row in rows
        )

    def choose(self, logits: Tensor, choice: SamplingGroup | None = None) -> SamplerOutput:
        """Tokens for the rows of ``choice``, whose logits cover only its allowed tokens, or else for all rows.

        The logits are overwritten.
        """
        rows = self._rows if choice is None else _Rows._make(each[choice.rows] for each in self._rows)
        spans, restricted = choice.spans if choice else (), self._restricted(rows)
        finite = _make_finite(logits)
        self.logprobs.keep(logits)
        self._penalize(logits, rows, spans)
        _bias(logits, restricted)
        _forbid(logits, restricted)
        for number, entry, _ in restricted:
            if (matcher := entry.sequence.request.matcher) and (error := matcher.error):
                self.grammar_errors[int(rows.owners[number])] = error
        _drop_unlikely(logits, rows.settings["min_probability"])
        columns = _avoid_repeats(self._draw(logits, rows, 0), logits, restricted, spans)
        self.logprobs.add_sampled(columns)
        return SamplerOutput(_tokens(columns, spans), finite)

    def code(self, logits: Tensor, number: int) -> SamplerOutput:
        """One code for every row. The rules that are about tokens do not apply. The logits are overwritten."""
        finite = _make_finite(logits)
        return SamplerOutput(self._draw(logits, self._rows, 1 + number), finite)

    def draft(self, logits: Tensor, places: Ints) -> Tensor:
        """Guesses of what these sampled rows will give, from a drafter's logits, which are overwritten.

        They are drawn with those rows' own noise, so a drafter with the target's distribution is always right.
        """
        return self._draw(logits.nan_to_num_(0, 0), _Rows._make(each[places] for each in self._rows), 0)

    def _restricted(self, rows: _Rows) -> list[_Row]:
        """Void rows are left out, since the tokens before them may never be known."""
        numbers = rows.settings["restricts"].nonzero()[0]
        if not len(numbers):
            return []
        found = zip(numbers.tolist(), rows.owners[numbers].tolist(), rows.positions[numbers].tolist(), strict=True)
        return [
            _Row(number, entry, position)
            for number, owner, position in found
            if (entry := self._step[owner]).epoch == entry.sequence.epoch
        ]

    def _penalize(self, logits: Tensor, rows: _Rows, spans: Spans) -> None:
        numbers = rows.settings["penalizes"].nonzero()[0]
        if not len(numbers):
            return
        owners, updated, drafts = rows.owners[numbers], [], []
        for place, (owner, position) in enumerate(zip(owners.tolist(), rows.positions[numbers].tolist(), strict=True)):
            sequence, epoch, start, inputs, samples, _, _ = entry = self._step[owner]
            known = len(inputs) - samples + 1
            if (count := position - start - known) > 0:
                after = int(numbers[place]) + 1
                earlier = inputs[known : known + count] if self.inputs is None else range(after - count, after)
                drafts += [(place, each) for each in earlier]
            elif epoch == sequence.epoch:  # or else its slot may be another's by now
                updated.append(entry)
        self._counts.update(updated)
        slots, penalties = self._slots[owners], rows.settings["penalties"][numbers]
        self._counts.penalize(logits, spans, numbers, slots, penalties, drafts, self.inputs)

    def _draw(self, logits: Tensor, rows: _Rows, column: int) -> Tensor:
        settings = rows.settings
        temperature, top_k, top_p, min_p = (settings[name].copy() for name in SamplingMetadata._fields[:4])
        chances = (
            uniform(settings["seed"], rows.positions.view(np.uint64), column) if temperature.any() else temperature
        )
        draws = SamplingMetadata(temperature, top_k, top_p, min_p, chances.astype(np.float32))
        return self._kernels.sample(logits, draws)


def _make_finite(logits: Tensor) -> Tensor:
    """In place. Returns whether each row already was."""
    finite = logits.sum(-1).isfinite()
    if not logits.is_cpu or not finite.all():  # a card's answer would have to be waited for
        logits.nan_to_num_(0, 0, 0)
    return finite


def _bias(logits: Tensor, rows: list[_Row]) -> None:
    biases = [(row.number, *row.entry.sequence.bias) for row in rows if row.entry.sequence.request.sampling.bias]
    if biases:
        cells = np.concatenate([tokens + number * logits.shape[1] for number, tokens, _ in biases])
        amounts = np.concatenate([amounts for _, _, amounts in biases])
        logits.view(-1).index_add_(0, to_device(cells, logits.device), to_device(amounts, logits.device))


def _forbid(logits: Tensor, rows: list[_Row]) -> None:
    """Apply the grammar's mask, and mask stop tokens before ``min_tokens`` unless the grammar allows nothing else."""
    for number, entry, position in rows:
        request = entry.sequence.request
        early = position - len(request.prompt) < request.sampling.min_tokens
        if request.matcher:
            forbidden = request.matcher.forbidden(entry.sequence.tokens, len(request.prompt))
        elif early:
            forbidden = np.zeros(logits.shape[1], np.bool_)
        else:
            continue
        if early:
            stricter = forbidden.copy()
            stricter[[token for token in request.stop_tokens if token < len(stricter)]] = True
            forbidden = forbidden if stricter.all() else stricter
        if not forbidden.all():  # a grammar that has failed, whose draw is void
            logits[number].masked_fill_(to_device(forbidden, logits.device), -torch.inf)


def _drop_unlikely(logits: Tensor, floors: NDArray[np.float32]) -> None:
    if floors.any():
        probabilities, floor = logits.softmax(-1), to_device(floors.copy(), logits.device)[:, None]
        logits.masked_fill_(probabilities < torch.minimum(floor, probabilities.amax(-1, keepdim=True)), -torch.inf)


def _avoid_repeats(drawn: Tensor, logits: Tensor, rows: list[_Row], spans: Spans) -> Tensor:
    windows = [row.entry.sequence.request.sampling.repeat_window for row in rows]
    if not any(windows):
        return drawn
    recent = np.full((len(logits), max(windows)), -1, np.int64)
    for row, window in zip(rows, windows, strict=True):
        generated = row.generated(window) if window else []
        recent[row.number, : len(generated)] = generated
    columns = to_device(_columns(recent, spans) if spans else recent, drawn.device)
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
