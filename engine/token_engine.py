"""The token engine: schedule a step, start it, and read the oldest one in flight."""

import dataclasses
from collections import deque
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from polystage.engine.packing import pack
from polystage.engine.request import Limits, Output, Request
from polystage.engine.runner import Runner
from polystage.engine.sampler import Sampler
from polystage.engine.scheduler import Drafter, Entry, Sampled, Scheduler


class _Flight(NamedTuple):
    step: list[Entry]
    results: Tensor | None  # [sampled rows, 2 + codes] on the device: token, whether it is sound, codes


class TokenEngine:
    def __init__(self, runner: Runner, limits: Limits, drafter: Drafter | None = None) -> None:
        if runner.has_slots:
            # Such state sums up a whole prefix: it cannot be shared by block, or wound back after a wrong guess.
            limits = dataclasses.replace(limits, prefix_caching=False)
        if runner.has_slots or runner.model.code_width:
            drafter = None
        self.scheduler = Scheduler(limits, run_ahead=limits.steps_in_flight > 1, drafter=drafter)
        self._runner = runner
        self._depth = limits.steps_in_flight
        self._flights: deque[_Flight] = deque()

    @property
    def busy(self) -> bool:
        return bool(len(self.scheduler) or self._flights)

    def add(self, request: Request) -> None:
        self.scheduler.add(request)

    def abort(self, request_id: str) -> None:
        self.scheduler.remove(request_id)

    @torch.inference_mode()
    def step(self) -> list[Output]:
        while len(self._flights) < self._depth and (step := self.scheduler.schedule()):
            self._flights.append(self._start(step))
        if not self._flights:
            return []
        flight = self._flights.popleft()
        return self.scheduler.commit(flight.step, self._read(flight))

    def _start(self, step: list[Entry]) -> _Flight:
        """Queue a step's work on the device without waiting for any of it."""
        runner, model = self._runner, self._runner.model
        packed = pack(step, model.axes)
        hidden = runner.forward(packed)
        if not len(packed.sampled):
            return _Flight(step, None)
        hidden = hidden.index_select(0, runner.put(packed.sampled))
        sampler = Sampler(step, runner.site.kernels)
        tokens, finite = sampler.sample(model.logits(hidden))
        if self._depth > 1:
            runner.remember(np.repeat(packed.slots, [entry.samples for entry in step]), tokens)
        columns = [tokens[:, None], finite[:, None].to(tokens.dtype)]
        if model.code_width:
            columns.append(model.codes(hidden, tokens, lambda logits, column: sampler.draw(logits, 1 + column)))
        return _Flight(step, torch.cat(columns, 1))

    def _read(self, flight: _Flight) -> list[Sampled]:
        rows = iter([] if flight.results is None else flight.results.tolist())
        results = []
        for entry in flight.step:
            mine = [next(rows) for _ in range(entry.samples)]
            error = None if all(row[1] for row in mine) else self._overflow()
            results.append(Sampled([row[0] for row in mine], [row[2:] for row in mine], error))
        return results

    def _overflow(self) -> str:
        if self._runner.site.dtype == torch.float16:
            hint = "It probably overflows in float16: serve it with --dtype float32, or bfloat16 where the card has it."
        else:
            hint = "Its weights may be damaged: download them again, and check the hardware with polystage doctor."
        return f"The model produced logits that are not finite. {hint}"
