"""The autoregressive engine. Rank 0 drives: it schedules, starts and reads steps, and the other ranks follow."""

import dataclasses
from collections import deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from polystage.engine.grammar_matcher import GrammarMatcher
from polystage.engine.input_batch import PackedStep, pack
from polystage.engine.model_runner import ModelRunner
from polystage.engine.request import EngineConfig, Output, Request
from polystage.engine.sampler import Sampler
from polystage.engine.scheduler import Proposer, SampledTokens, ScheduledSequence, Scheduler
from polystage.models.batch import TokenModel
from polystage.models.phases import Phase, Span, check_phases

# What rank 0 tells its peers: a step to start, or None to finish the oldest one in the pipeline.
StepCommand = PackedStep | None


class _PendingStep(NamedTuple):
    step: list[ScheduledSequence]
    packed: PackedStep
    sampler: Sampler
    results: Callable[[], Tensor] | None  # on their way from the device; in a pipeline, not yet made


class TokenEngine:
    def __init__(
        self,
        runner: ModelRunner,
        limits: EngineConfig,
        proposer: Proposer | None = None,
        tell_peers: Callable[[StepCommand], None] = lambda command: None,
    ) -> None:
        if not runner.model.shares_prefixes:
            limits = dataclasses.replace(limits, prefix_caching=False)
        if runner.model.code_width:
            proposer = None
        elif limits.max_draft_tokens:
            proposer = proposer or (
                lambda sequence: sequence.proposer.propose(sequence.tokens)[: limits.max_draft_tokens]
            )
        self.scheduler = Scheduler(limits, runner.async_scheduling, proposer, runner.model.recurrent)
        self._runner = runner
        self._tell_peers = tell_peers
        self._depth = limits.steps_in_flight
        self._rows = 0  # in the latest step
        self._pending: deque[_PendingStep] = deque()

    @property
    def busy(self) -> bool:
        return bool(len(self.scheduler) or self._pending)

    def add(self, request: Request) -> None:
        """Raises ValueError for a request that cannot be run."""
        self.scheduler.add(validate_request(compile_grammar(request), self._runner.model))

    def abort(self, request_id: str) -> None:
        self.scheduler.remove(request_id)

    def shrink_batch(self) -> bool:
        """After a step has run out of memory: begin again with steps half its size. False if it had only one row."""
        self._pending.clear()
        self.scheduler.restart(self._rows // 2 or 1)
        return self._rows > 1

    @torch.inference_mode()
    def step(self) -> list[Output]:
        runner = self._runner
        while len(self._pending) < self._depth and (step := self.scheduler.schedule()):
            packed = pack(step, runner.model.axes, self.scheduler.limits)
            self._rows = len(packed.tokens)
            self._tell_peers(packed)
            hidden, sampler = runner.start(packed), Sampler(step, runner.ctx.kernels)
            results = None if runner.pipelined else self._finish(packed, hidden, sampler)
            self._pending.append(_PendingStep(step, packed, sampler, results))
        if not self._pending:
            return []
        step, packed, sampler, results = self._pending.popleft()
        if runner.pipelined:
            self._tell_peers(None)
            results = self._finish(packed, None, sampler)
        return self.scheduler.commit(step, self._read(step, sampler, results))

    def _finish(self, packed: PackedStep, hidden: Tensor | None, sampler: Sampler) -> Callable[[], Tensor] | None:
        results = self._runner.finish(packed, hidden, sampler)
        return None if results is None else self._runner.ctx.kernels.read(results)

    def _read(
        self, step: list[ScheduledSequence], sampler: Sampler, results: Callable[[], Tensor] | None
    ) -> list[SampledTokens]:
        rows, read = iter([] if results is None else results().tolist()), []
        for entry, logprobs in zip(step, sampler.logprobs.read(), strict=True):
            mine, matcher = [next(rows) for _ in range(entry.samples)], entry.sequence.request.matcher
            if not all(row[1] for row in mine):
                read.append(SampledTokens([], error=self._overflow()))
            elif matcher and (error := matcher.error):
                read.append(SampledTokens([], error=f"The answer cannot be held to its format: {error}", refused=True))
            else:
                read.append(SampledTokens([row[0] for row in mine], [row[2:] for row in mine], None, False, *logprobs))
        return read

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
    """Do on another rank what rank 0 does."""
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
