"""A digest that tells one model's files from another's, wherever they are kept, without reading all of the weights.

Stored work holds these digests, so any change to what they cover starts that work again.
"""

import hashlib
import json
import math
import os
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from polystage.models.checkpoint.files import CheckpointFiles
from polystage.models.checkpoint.modelslim import DESCRIPTIONS
from polystage.models.checkpoint.source import PROMPT_ENCODERS, Source
from polystage.platforms.errors import PolystageError

# By name, since people keep other things beside a model: notes, scores, a trainer's state.
_CONFIGS = ("*config.json", "*config.yaml", "model_index.json", "*.jinja", "chat_template.json", DESCRIPTIONS)
_TOKENIZER = ("tokenizer.json", "vocab.json", "merges.txt", "*_tokens*.json", "*.model", "*.tiktoken")
_WEIGHTLESS = ("tokenizer", "scheduler", "additional_chat_templates")  # folders that no checkpoint leads to
_SAMPLE = 4096  # bytes
_SAMPLES = 1024  # for a checkpoint, shared among its tensors by size. Each tensor has at least one


class _Span(NamedTuple):
    """The bytes of one tensor, or of a whole pickle."""

    label: str
    path: Path
    offset: int
    size: int


def fingerprint(
    source: Source,
    checkpoints: Iterable[CheckpointFiles],
    settings: object,
    patterns: tuple[str, ...] = (*_CONFIGS, *_TOKENIZER, PROMPT_ENCODERS),
) -> str:
    """``settings`` is whatever else decides the results, as JSON. It blocks, and downloads nothing.

    A hub model's commit stands for its files, which this node need not have.
    """
    try:
        files = source.revision or _contents(source, list(dict.fromkeys(checkpoints)), patterns)
    except OSError as error:
        raise PolystageError(f"Cannot read {error.filename or source.name}: {error.strerror}.") from None
    overrides = [source.overrides] if source.overrides else []
    return _digest(json.dumps([files, settings, *overrides], sort_keys=True).encode())[:24]


def weights_fingerprint(source: Source, checkpoints: Iterable[CheckpointFiles]) -> str:
    """Of only what a rank reads."""
    return fingerprint(source, checkpoints, None, ("config.json", "config.yaml", DESCRIPTIONS))


def _contents(source: Source, checkpoints: list[CheckpointFiles], patterns: tuple[str, ...]) -> dict[str, str]:
    folders = {source, *map(source.within, _WEIGHTLESS), *(each.source for each in checkpoints)}
    found = {
        folder.subfolder + path.name: _digest(path.read_bytes())
        for folder in folders
        for pattern in patterns + ("*.py",) * source.trusted
        for path in folder.folder.glob(pattern)
        if path.is_file() and not path.name.startswith(".")
    }
    for checkpoint in checkpoints:
        found |= _sampled(_spans(checkpoint))
    return found


def _spans(checkpoint: CheckpointFiles) -> list[_Span]:
    where = checkpoint.source.subfolder
    if checkpoint.pickle:
        path = checkpoint.source.folder / checkpoint.pickle
        return [_Span(where + checkpoint.pickle, path, 0, path.stat().st_size)] if path.exists() else []
    return [
        _Span(
            f"{where}{name} {each.dtype} {each.shape}",
            each.path,
            each.offset,
            math.prod(each.shape) * each.dtype.itemsize,
        )
        for name, each in (checkpoint.table() or {}).items()
    ]


def _sampled(spans: list[_Span]) -> dict[str, str]:
    """Every tensor is sampled, since a merged adapter changes only some. How they are sharded makes no difference."""
    total, by_file = sum(each.size for each in spans), defaultdict(list)
    for span in sorted(spans, key=lambda each: each.offset):
        by_file[span.path].append(span)

    def read(path: Path) -> dict[str, str]:
        with path.open("rb", buffering=0) as file:
            return {each.label: _digest(_samples(file.fileno(), each, total)) for each in by_file[path]}

    with ThreadPoolExecutor(16) as pool:
        return {label: digest for digests in pool.map(read, by_file) for label, digest in digests.items()}


def _samples(descriptor: int, span: _Span, total: int) -> bytes:
    """From the middles of its equal parts."""
    count = max(1, _SAMPLES * span.size // max(1, total))
    if span.size <= count * _SAMPLE:
        return os.pread(descriptor, span.size, span.offset)
    middles = (span.offset + (2 * part + 1) * span.size // (2 * count) for part in range(count))
    return b"".join(os.pread(descriptor, _SAMPLE, middle - _SAMPLE // 2) for middle in middles)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
