"""A request's state inside the scheduler: its tokens, cache blocks and block hashes."""

import hashlib
from array import array
from collections import deque
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from polystage.engine.ngram_proposer import NgramProposer
from polystage.engine.request import Logprob, Request
from polystage.models.phases import Spans, allowed_at

# A sequence's sampling settings as one record. A step's records are joined, and read as arrays.
SETTINGS = np.dtype(
    [
        ("seed", np.uint64),
        ("top_k", np.int64),
        *((name, np.float32) for name in ("temperature", "top_p", "min_p", "min_probability")),
        ("penalties", np.float32, (3,)),  # for repetition, presence and frequency
        ("penalizes", np.bool_),
        ("restricts", np.bool_),  # it has a bias, a least length, a grammar or a repeat window
    ],
    align=True,
)


class Precedence(NamedTuple):
    """The least goes first."""

    priority: int
    index_in_group: int  # unfinished sequences of its group that came before it
    turn: int  # its group's


@dataclass
class SequenceGroup:
    """The unfinished choices of one API request."""

    turn: int  # its place in line, which it gives up each time its oldest leaves
    members: list["Sequence"] = field(default_factory=list)  # oldest first
    # Once it has been preempted: how many slots it kept, and the step until which it takes no more.
    share: int = 0
    held_until: int = 0


@dataclass
class BlockTable:
    """A sequence's blocks in one group of the KV cache."""

    blocks: list[int]
    first: int = 0  # how many come before these, behind a sliding window
    unsent: int = 0  # how many of the last are not yet in the ranks' own tables


class Sequence:
    def __init__(self, request: Request, block_size: int, lookahead: int = 0) -> None:
        self.request = request
        self.group = request.group or request.id
        self.precedence = Precedence(request.priority, 0, 0)
        self.tokens = request.prompt + request.answer
        self.codes = None if request.codes is None else list(request.codes)
        self.limit = len(request.prompt) + request.max_tokens  # the length at which it ends
        self.stop_tokens = frozenset(request.stop_tokens)
        self.settings = _settings(request)
        self.wants_logprobs = request.top_logprobs is not None or request.prompt_top_logprobs is not None
        # A step needs nothing of it but its tokens and blocks.
        self.plain = not (request.embeddings or request.phases) and all(
            each is None for each in (request.positions, request.codes, request.prompt_top_logprobs)
        )
        # The host needs each of its tokens in order to start the next step.
        self.synchronous = request.codes is not None or request.sampling.repeat_window > 0
        self.cached: int | None = None  # prompt tokens found in the prefix cache when it was first admitted
        # Those so far, while any are still to be given out. A resumed request has had them.
        self.prompt_logprobs: list[Logprob] | None = (
            None if request.prompt_top_logprobs is None or request.answer else []
        )

        # KV transfer: no step goes past this position, and none samples. It is 0 while the cache is to be received.
        self.pause: int | None = None
        self.transferred = 0  # positions that have been

        # While it runs:
        self.scheduled = 0  # positions that steps have covered, finished or not
        self.prefilled = 0  # those that are in the cache for certain, until it first samples
        self.drafting = False  # a step in flight will add an unknown number of tokens
        self.counted = 0  # positions that its slot's ``TokenCounts`` cover
        self.drafted: int | None = None  # positions that the drafter has been given, once it has met the sequence
        self.epoch = 0  # rises each time it stops running, which voids its steps in flight

        # The same, but the ``KVCacheManager``'s:
        self.tables: list[BlockTable] = []  # for each paged group
        self.capacity = 0  # positions that every one of them is known to reach
        self.slot = -1
        self.full_blocks = 0  # leading blocks that committed steps have filled
        # Where later requests are likely to resume, in blocks: the ends of its shared prefix and of its prompt.
        self.checkpoints: list[int] = []
        self.restore: int | None = None  # the snapshot that its next step starts from, in place of its slot's state
        # For each step in flight, the snapshots that it holds: of the state before it, and of the state after.
        self.snapshots: deque[tuple[int | None, int | None]] = deque()
        self.latest_snapshot: bytes | None = None  # its key, unless it is at a checkpoint

        self._block_size, self._lookahead = block_size, lookahead
        self._keys: list[bytes] = []
        # What is added to a place in the answer to give its rotary position.
        self.shift = 0 if request.positions is None else max(map(max, request.positions)) + 1 - len(request.prompt)

    @cached_property
    def proposer(self) -> NgramProposer:
        return NgramProposer()

    @cached_property
    def bias(self) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
        given = self.request.sampling.bias
        return np.array(list(given), np.int64), np.array(list(given.values()), np.float32)

    @property
    def receiving(self) -> bool:
        """It waits for another engine's KV cache of all its tokens but the last."""
        return self.pause == 0

    @property
    def reusable(self) -> int:
        """The leading positions whose logits are not needed, so that the prefix cache can stand in for them."""
        return len(self.tokens) - 1 if self.prompt_logprobs is None else len(self.prompt_logprobs)

    def prompt_logprob_positions(self, start: int, stop: int) -> range:
        """Those of these positions whose logits give a prompt logprob that is still missing."""
        if self.prompt_logprobs is None:
            return range(0)
        return range(max(start, len(self.prompt_logprobs)), min(stop, len(self.request.prompt) - 1))

    def allowed(self, position: int) -> Spans | None:
        """The tokens that may stand there: empty if any may, and None if that depends on a token not yet read."""
        request = self.request
        return allowed_at(request.phases, self.tokens, len(request.prompt), position) if request.phases else ()

    def allows_async(self, position: int) -> bool:
        """Whether the step that samples ``position`` can start while the host does not know the token before it."""
        return not self.synchronous and (not self.request.phases or self.allowed(position) is not None)

    def append(self, token: int) -> str | None:
        """Returns the reason that it ends with this token, if it does."""
        self.tokens.append(token)
        return "stop" if token in self.stop_tokens else "length" if len(self.tokens) == self.limit else None

    def key(self, block: int) -> bytes:
        """The prefix cache's hash of a full ``block``: of everything that the KV cache up to its end depends on."""
        while len(self._keys) <= block:
            start = len(self._keys) * self._block_size
            stop = start + self._block_size
            digest = hashlib.sha256(
                self._keys[-1] if self._keys else hashlib.sha256(self.request.salt.encode()).digest()
            )
            digest.update(array("q", self.tokens[start : stop + self._lookahead]))
            for each in self.request.embeddings:
                if each.start < stop and start < each.start + len(each.values):
                    digest.update(repr((each.start, each.digest)).encode())
            if self.request.positions is not None:
                shift = self.shift if stop > len(self.request.prompt) else None
                digest.update(repr((self.request.positions[start:stop], shift)).encode())
            if self.codes is not None:
                digest.update(repr(self.codes[start:stop]).encode())
            self._keys.append(digest.digest())
        return self._keys[block]


def _settings(request: Request) -> bytes:
    each = request.sampling
    drawing = each.seed % 2**64, each.top_k, each.temperature, each.top_p, each.min_p, each.min_probability
    penalties = each.repetition_penalty, each.presence_penalty, each.frequency_penalty
    restricts = bool(each.bias or each.min_tokens or request.matcher or each.repeat_window)
    return np.array((*drawing, penalties, each.penalizes, restricts), SETTINGS).tobytes()
