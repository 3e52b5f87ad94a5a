"""A request while the engine has it."""

import hashlib
from array import array
from functools import cached_property

from polystage.engine.request import Request
from polystage.models.phases import Spans, allowed_at


class Sequence:
    def __init__(self, request: Request, block_size: int) -> None:
        self.request = request
        self.tokens = request.prompt + request.answer
        self.codes = None if request.codes is None else list(request.codes)
        self.limit = len(request.prompt) + request.max_tokens  # the length at which it ends
        self.stop_tokens = frozenset(request.stop_tokens)
        self.cached: int | None = None  # prompt tokens found in the prefix cache when it was first admitted

        # While it runs:
        self.blocks: list[int] = []
        self.slot = -1
        self.scheduled = 0  # positions that steps have covered, finished or not
        self.published = 0  # leading blocks that the prefix cache has been offered
        self.drafting = False  # a step in flight will add an unknown number of tokens
        self.epoch = 0  # rises each time it stops running, which voids its steps in flight

        self._block_size = block_size
        self._keys: list[bytes] = []
        # What is added to a place in the answer to give its rotary position.
        self.shift = 0 if request.positions is None else max(map(max, request.positions)) + 1 - len(request.prompt)

    @cached_property
    def prompt_tokens(self) -> set[int]:
        return set(self.request.prompt)

    def allowed(self, position: int) -> Spans | None:
        """The tokens that may stand there: empty if any may, and None if that depends on a token not yet read."""
        request = self.request
        return allowed_at(request.phases, self.tokens, len(request.prompt), position) if request.phases else ()

    def may_run_ahead(self, position: int) -> bool:
        """Whether ``position`` can be sampled while the host does not know the token before it."""
        sampling = self.request.sampling
        looks_back = sampling.penalizes or sampling.repeat_window or self.codes is not None
        return not looks_back and self.allowed(position) is not None

    def key(self, block: int) -> bytes:
        """Names everything that the cache's content up to the end of ``block``, a full one, depends on."""
        while len(self._keys) <= block:
            start = len(self._keys) * self._block_size
            stop = start + self._block_size
            digest = hashlib.sha256(self._keys[-1] if self._keys else b"")
            digest.update(array("q", self.tokens[start:stop]))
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
