"""Restricting the tokens allowed in each phase of an output, as speech models need. Plain data, sent between nodes."""

import contextlib
import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Span:
    """A run of token ids."""

    start: int
    stop: int


Spans = tuple[Span, ...]  # in ascending order, and apart


def spans_of(*tokens: int | range) -> Spans:
    """The fewest spans that hold these ids and runs of ids."""
    runs = (range(each, each + 1) if isinstance(each, int) else each for each in tokens)
    spans: list[Span] = []
    for start, stop in sorted((run.start, run.stop) for run in runs if run):
        if spans and start <= spans[-1].stop:
            spans[-1] = Span(spans[-1].start, max(stop, spans[-1].stop))
        else:
            spans.append(Span(start, stop))
    return tuple(spans)


@dataclass(frozen=True)
class Phase:
    """A stretch of an answer. It ends after ``count`` tokens or with the token ``until``, whichever comes first.

    An answer's last phase has neither, and lasts until the request stops.
    """

    allowed: tuple[Span, ...]
    count: int | None = None
    until: int | None = None

    @classmethod
    def of(cls, *tokens: int | range, count: int | None = None, until: int | None = None) -> "Phase":
        """One that allows these ids and runs of ids, and ``until``."""
        return cls(spans_of(*tokens, *([] if until is None else [until])), count, until)


def check_phases(phases: list[Phase], possible: Spans) -> None:
    """Raise ValueError unless they follow one another, and allow only ``possible`` tokens."""
    for number, phase in enumerate(phases, 1):
        allowed = phase.allowed
        if not allowed or allowed != spans_of(*(range(span.start, span.stop) for span in allowed)):
            raise ValueError(f"phase {number} needs spans of tokens that ascend and do not touch")
        if not all(any(each.start <= span.start and span.stop <= each.stop for each in possible) for span in allowed):
            raise ValueError(f"phase {number} allows tokens that this model cannot give")
        if (phase.count is None and phase.until is None) != (number == len(phases)):
            raise ValueError("each phase but the last needs a count or a token to end on, and the last has neither")
        if phase.count is not None and phase.count < 1:
            raise ValueError(f"phase {number} needs a count of at least 1")
        if phase.until is not None and not any(span.start <= phase.until < span.stop for span in allowed):
            raise ValueError(f"phase {number} ends on a token that it does not allow")


def allowed_at(phases: list[Phase], tokens: list[int], start: int, position: int) -> Spans | None:
    """What may stand at ``position``, in an answer that begins at ``tokens[start]``.

    None if that depends on tokens beyond those given.
    """
    for phase in phases[:-1]:
        end = math.inf if phase.count is None else start + phase.count
        if phase.until is not None:
            with contextlib.suppress(ValueError):
                end = tokens.index(phase.until, start, int(min(end, position))) + 1
            if max(start, len(tokens)) < min(end - 1, position):
                return None
        if position < end:
            return phase.allowed
        start = int(end)
    return phases[-1].allowed
