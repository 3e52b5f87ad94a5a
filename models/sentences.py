"""Cutting a long text into segments that can be spoken one after another."""

import bisect
import re
import unicodedata
from collections.abc import Callable, Iterator

# Chinese and Japanese put no space after a mark. Closing quotes and brackets stay with what they close.
_WIDE_STOPS, _WIDE_PAUSES = "\u3002\uff01\uff1f\uff61\u0964\u0965", "\u3001\uff0c\uff1a\uff1b\uff64\u2014\u2026"
_CLOSERS = "\"')\\]}\u2019\u201d\u00bb\u300b\u300d\u300f\u3011\uff09"
_WIDE = "\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
_SENTENCE = re.compile(
    rf"[{_WIDE_STOPS}][{_WIDE_STOPS}!?]*[{_CLOSERS}]*\s*|[.!?\u2026\u061f][{_CLOSERS}]*(?:\s+|(?=[{_WIDE}]))|\n\s*\n\s*"
)
_CLAUSE = re.compile(rf"[{_WIDE_PAUSES}]+[{_CLOSERS}]*\s*|[,;:\u060c][{_CLOSERS}]*(?:\s+|(?=[{_WIDE}]))|\n\s*")
_WORD = re.compile(rf"\s+|[{_WIDE}](?=\w)")
_ABBREVIATION = re.compile(
    r"(?<![\w'\u2019])(?:Mrs?|Ms|Dr|Prof|Sr|Jr|St|Mt|Gen|Gov|Sen|Rep|Rev|Capt|Col|Lt|Sgt|vs|cf|approx|[A-HJ-Z]"
    r"|(?:[A-Za-z]\.){1,8}[A-Za-z]|Ph\.D)\.\s"
    r"|\b(?:Nos?|Fig|Vol|pp?|Jan|Feb|Mar|Apr|Aug|Sept?|Oct|Nov|Dec)\.\s+(?=\d)"
    r"|^\d{1,3}\.\s",  # a number in a list
    re.MULTILINE,
)
_JOINER = "\u200d"


def split_text(text: str, limit: int, count: Callable[[str], int]) -> list[str]:
    """Segments that join up to ``text``, each of at most ``limit`` tokens as ``count`` has them.

    Each takes as many whole sentences as fit. A sentence that is too long is cut at a clause, or else at a word, or
    else anywhere. Only a single character can exceed the limit, and only a long run of spaces gives a blank segment.
    """
    tiers = [list(_sentence_ends(text)), *([each.end() for each in mark.finditer(text)] for mark in (_CLAUSE, _WORD))]
    segments, start = [], 0
    while start < len(text):
        stop = _cut(text, start, tiers, lambda part: count(part) <= limit)
        segments.append(text[start:stop])
        start = stop
    return segments


def _sentence_ends(text: str) -> Iterator[int]:
    abbreviated = {each.start() + each[0].rindex(".") for each in _ABBREVIATION.finditer(text)}
    for mark in _SENTENCE.finditer(text):
        goes_on = mark[0][0] in ".!?\u2026" and text[mark.end() : mark.end() + 1].islower()
        if mark[0].count("\n") > 1 or not (goes_on or mark.start() in abbreviated):
            yield mark.end()


def _cut(text: str, start: int, tiers: list[list[int]], fits: Callable[[str], bool]) -> int:
    """Where the segment that begins at ``start`` ends."""
    size = 64
    while fits(text[start : start + size]):
        if start + size >= len(text):
            return len(text)
        size *= 2
    stops = range(start + 1, min(start + size, len(text)))
    furthest = start + bisect.bisect_left(stops, True, key=lambda stop: not fits(text[start:stop]))
    places = [ends[bisect.bisect_right(ends, start) : bisect.bisect_right(ends, furthest)] for ends in tiers]
    places.append([stop for stop in range(start + 1, furthest + 1) if not _joined(text[stop - 1], text[stop])])
    # A shorter text can have more tokens, so each place is tried.
    for stop in (stop for ends in places for stop in reversed(ends)):
        if not text[start:stop].isspace() and fits(text[start:stop]):
            return stop
    return max(furthest, start + 1)


def _joined(before: str, after: str) -> bool:
    """Whether two characters are drawn as one."""
    return _JOINER in (before, after) or unicodedata.category(after).startswith("M")
