"""The scheduler: continuous batching, chunked prefill, prefix caching, preemption and speculative decoding.

Prefill and decode are one thing. A sequence has tokens, some of which the cache covers, and a step covers more.

Sequences are ordered by priority, then by their index in their group, then by their group's turn. So every group's
first goes before any group's second: one group alone has all the slots, and several have equal shares. The first in
that order is never preempted, one sequence always fits the cache, and only a higher priority can get ahead of a
group's oldest, so every request finishes.

A sequence whose KV cache is being sent or received counts as running: it has a slot and blocks, gets no rows past its
``pause``, and is preempted like any other. Whoever moves the cache resumes or removes it, however that ends.
"""

import bisect
import itertools
from collections import Counter
from collections.abc import Callable
from operator import attrgetter
from typing import NamedTuple

from polystage.engine.kv_cache_manager import NO_COPIES, KVCacheManager, StateCopies
from polystage.engine.request import EngineConfig, Logprob, Output, Request
from polystage.engine.sequence import Precedence, Sequence, SequenceGroup

PLACEHOLDER_TOKEN = -1  # async scheduling: the token that the step before sampled, which only the device knows yet
_REGROW = 1000  # steps after which a budget that was cut doubles again
_HOLD = 64  # steps before a preempted group takes a slot back, or each short request would cost it a recomputation
_PRECEDENCE = attrgetter("precedence")
_NO_POSITIONS = range(0)

Proposer = Callable[[Sequence], list[int]]


class ScheduledSequence(NamedTuple):
    """One sequence's rows in a step."""

    sequence: Sequence
    epoch: int
    start: int
    tokens: list[int]
    samples: int  # how many of the last rows are sampled; all but the first of those are draft tokens
    scored: range = _NO_POSITIONS  # the positions whose logits give prompt logprobs
    copies: StateCopies = NO_COPIES


class SampledTokens(NamedTuple):
    """The results of one sequence's sampled rows. Where they are one token and nothing else, that stands for them."""

    tokens: list[int]
    codes: list[list[int]] | None = None
    error: str | None = None
    refused: bool = False  # the error is the request's own doing
    logprobs: list[Logprob] | None = None
    prompt_logprobs: list[Logprob] | None = None


class Scheduler:
    def __init__(
        self,
        limits: EngineConfig,
        async_scheduling: bool = False,
        proposer: Proposer | None = None,
        recurrent: bool = False,
    ) -> None:
        """With ``async_scheduling``, a sequence may be scheduled before its last token has been read.

        A ``proposer`` gives draft tokens. They are verified in one step, and accepted where sampling agrees.
        """
        self.limits = limits
        self.cache = KVCacheManager(limits, recurrent)
        self.waiting: list[Sequence] = []  # both in order of precedence
        self.running: list[Sequence] = []
        self.preemptions = self.num_drafts = self.num_draft_tokens = self.num_accepted_tokens = 0
        self.num_accepted_per_position = Counter[int]()
        self._by_id: dict[str, Sequence] = {}
        self._groups: dict[str, SequenceGroup] = {}
        self._shrunk: set[str] = set()  # groups that lost a member, and need renumbering
        self._turns, self._steps = itertools.count(), 0
        self.budget, self._since_restart = limits.max_num_batched_tokens, 0
        self._async_scheduling = async_scheduling
        self._receiving: set[Sequence] = set()  # those of the running that wait for their KV cache
        self._stalled = False  # nothing can be scheduled until a transfer gets further
        self.proposer = proposer  # it may be changed between steps
        self.drafts_under_load = False  # whether drafts are worth their rows even while other sequences wait

    def __len__(self) -> int:
        return len(self._by_id)

    def __getitem__(self, request_id: str) -> Sequence:
        return self._by_id[request_id]

    @property
    def runnable(self) -> bool:
        """Whether ``schedule`` may have something to do."""
        return bool(self._by_id) and not self._stalled

    def add(self, request: Request) -> None:
        sequence = Sequence(request, self.limits.block_size, self.limits.lookahead)
        if request.id in self._by_id:
            raise ValueError(f"the request id {request.id} is in use")
        if not request.prompt or not len(sequence.tokens) < sequence.limit <= self.limits.max_model_len:
            raise ValueError(f"a request needs a prompt, and room to answer within {self.limits.max_model_len} tokens")
        self._by_id[request.id], self._stalled = sequence, False
        group = self._groups.setdefault(sequence.group, SequenceGroup(next(self._turns)))
        sequence.precedence = Precedence(request.priority, len(group.members), group.turn)
        group.members.append(sequence)
        bisect.insort(self.waiting, sequence, key=_PRECEDENCE)

    def remove(self, request_id: str) -> None:
        """Forget a request, if it is still here."""
        sequence = self._by_id.pop(request_id, None)
        if sequence is None:
            return
        self._stalled = False
        if sequence.tables:
            self._suspend(sequence)
        else:
            self.waiting.remove(sequence)
        group = self._groups[sequence.group]
        if group.members[0] is sequence:
            group.turn = next(self._turns)
        group.members.remove(sequence)
        if group.members:
            self._shrunk.add(sequence.group)
        else:
            del self._groups[sequence.group]
            self._shrunk.discard(sequence.group)

    def resume(self, sequence: Sequence, position: int | None) -> None:
        """End the wait of one that was receiving. It goes on from ``position``, or else from the prefix cache."""
        sequence.pause, self._stalled = None, False
        self._receiving.remove(sequence)
        if position is None:
            self._suspend(sequence)
            bisect.insort(self.waiting, sequence, key=_PRECEDENCE)
        else:
            sequence.scheduled = sequence.prefilled = position

    def restart(self, budget: int) -> None:
        """Void the steps in flight, and recompute what they were part of in steps of at most ``budget`` rows."""
        self.budget, self._since_restart, self._stalled = budget, 0, False
        while self.running:
            self._preempt()

    def schedule(self) -> list[ScheduledSequence]:
        """The next step. Empty if everything is waiting for a step in flight."""
        step: list[ScheduledSequence] = []
        self._steps += 1
        self._since_restart += 1
        if self._since_restart % _REGROW == 0:
            self.budget = min(2 * self.budget, self.limits.max_num_batched_tokens)
        self._move_up()
        self._displace()
        budget, preemptions = self.budget, self.preemptions
        # Where sequences must wait for their tokens, steps in flight each take a share, so that none is empty.
        decoding = min(len(self), self.limits.max_num_seqs) - len(self._receiving)
        most = len(self) if self._async_scheduling else -(-decoding // self.limits.steps_in_flight)
        index = 0
        while budget and len(step) < most:
            if not self.may_draft() and (decodes := self._decodes(index, min(budget, most - len(step)))):
                step += decodes
                index, budget = index + len(decodes), budget - len(decodes)
                continue
            if index == len(self.running) and (self.preemptions > preemptions or self._held() or not self._admit()):
                break
            sequence = self.running[index]
            index += 1
            tokens, samples = self._next_rows(sequence, budget)
            if not tokens:
                continue
            start, stop = sequence.scheduled, sequence.scheduled + len(tokens)
            if not self._grow(sequence, stop):
                break
            scored = sequence.prompt_logprob_positions(start, stop)
            copies = self.cache.begin(sequence, stop, drafts=samples > 1)
            step.append(ScheduledSequence(sequence, sequence.epoch, start, tokens, samples, scored, copies))
            sequence.scheduled, sequence.drafting = stop, samples > 1
            budget -= len(tokens)
        idle = not step and self.preemptions == preemptions
        self._stalled = idle and any(each.pause is not None for each in self.running)
        return step

    def commit(self, step: list[ScheduledSequence], results: list[int | SampledTokens]) -> list[Output]:
        """Take in a step's results. Steps are committed in the order they were scheduled."""
        outputs, self._stalled = [], False
        for entry, result in zip(step, results, strict=True):
            sequence, epoch, start, inputs, samples, _, _ = entry
            if epoch != sequence.epoch:
                continue
            output, stop = Output(sequence.request.id, []), start + len(inputs)
            output.cached, output.transferred = sequence.cached or 0, sequence.transferred
            if isinstance(result, int):
                output.tokens.append(result)
                output.finish = sequence.append(result)
                self.cache.commit(sequence, start, stop, stop)
            elif result.error:
                output.finish, output.error = "refused" if result.refused else "error", result.error
            else:
                self._extend(entry, result, output)
                computed = self.cache.commit(sequence, start, stop, stop - samples + len(output.tokens))
                if samples > 1:
                    sequence.scheduled, sequence.drafting = computed, False
                sequence.prefilled = computed
            if output.finish:
                self.remove(output.id)
            if output.tokens or output.finish:
                outputs.append(output)
        return outputs

    def _move_up(self) -> None:
        if not self._shrunk:
            return
        while self._shrunk:
            group = self._groups[self._shrunk.pop()]
            for index_in_group, sequence in enumerate(group.members):
                sequence.precedence = Precedence(sequence.request.priority, index_in_group, group.turn)
        self.running.sort(key=_PRECEDENCE)
        self.waiting.sort(key=_PRECEDENCE)

    def _displace(self) -> None:
        """Admit waiting sequences that go before a running one, preempting it if need be."""
        while self.waiting and self.running and self.waiting[0].precedence < self.running[-1].precedence:
            if not self._admit():
                group = self._groups[self.running[-1].group]
                group.share, group.held_until = self.running[-1].precedence.index_in_group, self._steps + _HOLD
                self._preempt()

    def _held(self) -> bool:
        """Whether the first waiting sequence would take back a slot that its group has just given up."""
        if not self.waiting:
            return False
        group = self._groups[self.waiting[0].group]
        return self._steps < group.held_until and 0 < group.share <= self.waiting[0].precedence.index_in_group

    def _decodes(self, index: int, most: int) -> list[ScheduledSequence]:
        """The running sequences from ``index`` on, for as long as each takes one row that there is a block for.

        Nearly every row is such, and this is what ``schedule`` would make of them at several times the cost.
        """
        decodes, running, cache, ahead = [], self.running, self.cache, self._async_scheduling
        for number in range(index, min(index + most, len(running))):
            sequence = running[number]
            start = sequence.scheduled
            stop, known = start + 1, len(sequence.tokens)
            if stop == known and sequence.pause is None:
                tokens = sequence.tokens[start:]
            elif ahead and known < stop < sequence.limit and not sequence.drafting and sequence.allows_async(stop):
                tokens = [PLACEHOLDER_TOKEN]
            else:
                break
            if stop > sequence.capacity and not cache.grow(sequence, stop):
                break
            copies = cache.begin(sequence, stop, False)
            decodes.append(ScheduledSequence(sequence, sequence.epoch, start, tokens, 1, _NO_POSITIONS, copies))
            sequence.scheduled = stop
        return decodes

    def _next_rows(self, sequence: Sequence, budget: int) -> tuple[list[int], int]:
        start, known = sequence.scheduled, len(sequence.tokens)
        if sequence.pause is not None:
            stop = self.cache.chunk_end(sequence, start, min(start + budget, sequence.pause))
            return sequence.tokens[start:stop], 0
        if start >= known:
            ahead = self._async_scheduling and sequence.allows_async(start + 1)
            ahead = ahead and not sequence.drafting and start + 1 < sequence.limit
            # One with a draft waits for its token instead, and then proposes from there.
            return ([PLACEHOLDER_TOKEN], 1) if ahead and not self._draft_tokens(sequence, 1, 1) else ([], 0)
        stop = known if start + 1 == known else self.cache.chunk_end(sequence, start, min(start + budget, known))
        tokens = sequence.tokens[start:stop]
        if stop < known:
            return tokens, 0
        drafts = self._draft_tokens(sequence, len(tokens), min(budget - len(tokens), sequence.limit - known - 1))
        return tokens + drafts, 1 + len(drafts)

    def may_draft(self) -> bool:
        running = len(self.running) - len(self._receiving)
        if not self.proposer or running > (self.limits.max_drafting_seqs or running):
            return False
        return 2 * running <= self._rows_with_drafts()

    def _rows_with_drafts(self) -> int:
        """Those that drafts may fill a step up to. A sequence that waits for a slot has no use for any."""
        if self.waiting and len(self.running) < self.limits.max_num_seqs:
            return min(self.limits.spare_rows, self.budget // 2) if self.drafts_under_load else 0
        return self.limits.spare_rows

    def _draft_tokens(self, sequence: Sequence, known: int, most: int) -> list[int]:
        if not self.proposer or not self.may_draft() or sequence.request.phases or sequence.request.matcher:
            return []
        share = self._rows_with_drafts() // (len(self.running) - len(self._receiving))
        most = min(most, self.cache.draft_room(sequence, known, share))
        return self.proposer(sequence)[:most] if most > 0 else []

    def _admit(self) -> bool:
        """Start the first waiting sequence, if there is room for it."""
        if not self.waiting or (cached := self.cache.admit(sequence := self.waiting[0])) is None:
            return False
        sequence.scheduled = sequence.prefilled = cached
        if sequence.cached is None:
            sequence.cached = min(cached, len(sequence.request.prompt))
        if sequence.receiving:
            self._receiving.add(sequence)
        bisect.insort(self.running, self.waiting.pop(0), key=_PRECEDENCE)
        return True

    def _grow(self, sequence: Sequence, length: int) -> bool:
        """Get blocks for ``length`` positions, preempting later sequences if need be."""
        while not self.cache.grow(sequence, length):
            if self.running[-1] is sequence:
                return False
            self._preempt()
        return True

    def _preempt(self) -> None:
        last = self.running[-1]
        self._suspend(last)
        bisect.insort(self.waiting, last, key=_PRECEDENCE)
        self.preemptions += 1

    def _suspend(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.cache.free(sequence)
        sequence.drafting, sequence.counted, sequence.drafted = False, 0, None
        sequence.epoch += 1
        if sequence.receiving:
            sequence.pause = None
            self._receiving.remove(sequence)

    def _extend(self, entry: ScheduledSequence, result: SampledTokens, output: Output) -> None:
        sequence = entry.sequence
        drafts = entry.tokens[len(entry.tokens) - entry.samples + 1 :]
        for token, draft in zip(result.tokens, [*drafts, None], strict=False):
            output.tokens.append(token)
            output.finish = sequence.append(token)
            if output.finish or token != draft:
                break
        output.logprobs = (result.logprobs or [])[: len(output.tokens)]
        if sequence.prompt_logprobs is not None:
            sequence.prompt_logprobs += result.prompt_logprobs or []
            if output.tokens:
                output.prompt_logprobs, sequence.prompt_logprobs = sequence.prompt_logprobs, None
        if sequence.codes is not None and result.codes:
            output.codes = result.codes
            sequence.codes += result.codes
        if drafts:
            sequence.proposer.update(len(drafts), accepted := len(output.tokens) - 1)
            self.num_drafts += 1
            self.num_draft_tokens += len(drafts)
            self.num_accepted_tokens += accepted
            self.num_accepted_per_position.update(range(accepted))
