"""The autoregressive engine. Its driver schedules, starts and reads steps, and its other ranks follow."""

import dataclasses
import itertools
import time
from collections import deque
from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor

from polystage.engine.data_parallel import agree
from polystage.engine.dp_coordinator import Coordinator
from polystage.engine.draft_scheduler import Clock, DraftScheduler
from polystage.engine.grammar_matcher import GrammarMatcher
from polystage.engine.input_batch import PackedStep, pack
from polystage.engine.model_runner import ModelRunner
from polystage.engine.request import EngineConfig, Output, Request
from polystage.engine.sampler import Sampler
from polystage.engine.scheduler import Proposer, SampledTokens, ScheduledSequence, Scheduler
from polystage.models.batch import TokenModel
from polystage.models.phases import Phase, Span, check_phases

# What the driver tells its peers: a step to start, or None to finish the oldest one in the pipeline.
StepCommand = PackedStep | None


@dataclasses.dataclass
class _PendingStep:
    step: list[ScheduledSequence]
    packed: PackedStep
    sampler: Sampler
    hidden: Tensor | None  # until it is sampled; in a pipeline, never here
    drafts: int  # that a drafter was asked for, for each sequence
    results: Callable[[], Tensor] | None = None  # on their way from the device


class TokenEngine:
    def __init__(
        self,
        runner: ModelRunner,
        limits: EngineConfig,
        proposer: Proposer | None = None,
        tell_peers: Callable[[StepCommand], None] = lambda command: None,
        coordinator: Coordinator | None = None,
        clock: Clock = time.perf_counter,
    ) -> None:
        model = runner.model
        caching = limits.prefix_caching and model.shares_prefixes
        limits = dataclasses.replace(limits, prefix_caching=caching, lookahead=int(model.feeds_drafter))
        if model.code_width or model.drafter:
            proposer = None
        elif limits.max_draft_tokens:
            proposer = proposer or (
                lambda sequence: sequence.proposer.propose(sequence.tokens)[: limits.max_draft_tokens]
            )
        self.scheduler = Scheduler(limits, runner.async_scheduling, proposer, model.recurrent)
        self.drafts = DraftScheduler(self.scheduler, model, clock) if model.drafter else None
        self._runner = runner
        self._tell_peers = tell_peers
        self._coordinator = coordinator
        self._depth = limits.steps_in_flight
        self._rows = 0  # in the latest step
        self._pending: deque[_PendingStep] = deque()

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.runnable or self._pending or (self._coordinator and self._coordinator.due))

    def add(self, request: Request) -> None:
        """Raises ValueError for a request that cannot be run."""
        self.scheduler.add(validate_request(compile_grammar(request), self._runner.model))

    def abort(self, request_id: str) -> None:
        self.scheduler.remove(request_id)

    def shrink_batch(self) -> bool:
        """After a step has run out of memory: begin again with steps half its size. False if it had only one row."""
        self._pending.clear()
        self.scheduler.restart(self._rows // 2 or 1)
        if self.drafts:
            self.drafts.restart()
        return self._rows > 1

    @torch.inference_mode()
    def step(self) -> list[Output]:
        """Start as many steps as may be in flight, and commit the oldest."""
        if self.drafts:
            self.drafts.prepare()
        while self._sample_newest() and self._may_start() and self._start():
            pass
        if not self._pending:
            return []
        oldest = self._pending.popleft()
        if self._runner.pipelined:
            self._tell_peers(None)
            self._finish(oldest)
        outputs = self.scheduler.commit(oldest.step, self._read(oldest)) if oldest.step else []
        if self.drafts:
            self.drafts.observe(oldest.step, oldest.packed, oldest.drafts)
        return outputs

    def _may_start(self) -> bool:
        """Where a draft starts depends on what the step before accepts, so that step must have been read."""
        drafting = self.drafts and self.drafts.count and self._runner.async_scheduling
        if drafting and any(each.packed.samples.any() for each in self._pending):
            return False
        return len(self._pending) < self._depth

    def _start(self) -> bool:
        """The next step, if there is one. Where another attention group has one, it may be a dummy."""
        runner, drafts, step = self._runner, self.drafts, self.scheduler.schedule()
        packed = pack(step, runner.model.axes) if step else None
        if drafts and packed:
            drafts.pack(step, packed)
        if self._coordinator and (step or self.busy):
            offer = drafts.offer(packed) if drafts else ()
            packed = agree(self._coordinator, packed, runner.model, self.scheduler.limits, *offer)
            if drafts and packed:
                drafts.keep_step(packed)
        if packed is None:
            return False
        self._rows = max(len(each.tokens) for each in (packed, *packed.draft_passes))
        self._tell_peers(packed)
        sampler = Sampler(step, packed, runner.ctx.kernels, runner.token_counts)
        hidden = runner.start(packed, sampler)
        self._pending.append(_PendingStep(step, packed, sampler, hidden, drafts.count if drafts else 0))
        return True

    def _sample_newest(self) -> bool:
        """Unless that is done. False if a grammar must first be given the tokens of the step before.

        Its forward pass runs meanwhile. No later step can start, since that would need this one's tokens.
        """
        if self._pending and (newest := self._pending[-1]).hidden is not None:
            if not newest.sampler.ready:
                return False
            self._finish(newest)
        return True

    def _finish(self, pending: _PendingStep) -> None:
        read = self._runner.ctx.kernels.read
        results, pending.hidden = self._runner.finish(pending.packed, pending.hidden, pending.sampler), None
        pending.results = None if results is None else read(results)
        pending.sampler.logprobs.copy_to_host(read)

    def _read(self, pending: _PendingStep) -> list[int | SampledTokens]:
        samples, logprobs = pending.packed.samples, pending.sampler.logprobs.read()
        rows = np.zeros((1, 2), np.int64) if pending.results is None else pending.results().numpy()
        if pending.sampler.inputs is not None:  # the drafts take the places that were kept for them
            rows, inputs = rows[:, :-1], iter(rows[:, -1].tolist())
            for entry in pending.step:
                entry.tokens[len(entry.tokens) - entry.samples :] = itertools.islice(inputs, entry.samples)
        firsts = samples.cumsum() - samples
        tokens, finite, *codes = rows.take(firsts, 0, mode="clip").T
        results = tokens.tolist()
        # Those for which one token is not the whole result.
        others = ((samples != 1) | (finite == 0) | bool(codes)).nonzero()[0].tolist()
        for number in {*others, *logprobs}:
            mine = rows[firsts[number] : firsts[number] + samples[number]]
            drawn = SampledTokens(mine[:, 0].tolist(), mine[:, 2:].tolist(), None, False, *logprobs.get(number, ()))
            results[number] = drawn if mine[:, 1].all() else SampledTokens([], error=self._overflow())
        for number, error in pending.sampler.grammar_errors.items():
            results[number] = SampledTokens([], error=f"The answer cannot be held to its format: {error}", refused=True)
        return results

    def _overflow(self) -> str:
        if self._runner.ctx.dtype == torch.float16:
            hint = "It probably overflows in float16: serve it with --dtype float32, or bfloat16 where the card has it."
        else:
            hint = "Its weights may be damaged: download them again, and check the hardware with polystage doctor."
        return f"The model produced logits that are not finite. {hint}"


def compile_grammar(request: Request) -> Request:
    """The request with a matcher, advanced past its output so far. Any thread may do this before ``add``."""
    if request.grammar is None:
        return request
    matcher = GrammarMatcher(request.grammar)
    matcher.forbidden(request.answer)
    return dataclasses.replace(request, grammar=None, matcher=matcher)


def validate_request(request: Request, model: TokenModel) -> Request:
    """The request with the model's default phases and codes. Raises ValueError for one that would fail a step."""
    sampling = request.sampling
    if request.phases:
        check_phases(request.phases, model.answers or (Span(0, model.vocab_size),))
    elif model.answers:
        request = dataclasses.replace(request, phases=[Phase(model.answers)])
    scored = request.top_logprobs is not None or request.prompt_top_logprobs is not None
    if (request.phases or model.code_width) and (scored or request.matcher or sampling.bias or sampling.min_tokens):
        raise ValueError("scores, grammars and biases need the whole vocabulary")
    if not all(0 <= token < model.vocab_size for token in sampling.bias):
        raise ValueError("a biased token is outside the vocabulary")
    width, values, codes = model.code_width, model.code_values, request.codes
    if not width:
        if codes is not None:
            raise ValueError("this model takes no codes")
    elif codes is None and not request.answer:
        request = dataclasses.replace(request, codes=[[0] * width] * len(request.prompt))
    elif len(codes or ()) != len(request.prompt) + len(request.answer) or not all(
        len(row) == width and min(row) >= 0 and max(row) < values for row in codes or ()
    ):
        raise ValueError(f"each token of the prompt and the answer needs {width} codes from 0 to {values - 1}")
    return request


@torch.inference_mode()
def follow_driver(runner: ModelRunner, commands: Iterable[StepCommand]) -> None:
    """Do on another rank what the driver does."""
    started: deque[PackedStep] = deque()
    for step in commands:
        if not runner.ctx.mesh.first:
            if step is not None:
                runner.start(step)
        elif step is None:
            runner.finish(started.popleft(), None, None)
        elif runner.pipelined:
            runner.start(step)
            started.append(step)
        else:
            runner.finish(step, runner.start(step), None)
