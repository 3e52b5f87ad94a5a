"""The engine of a batch stage (an encoder or a codec): each step runs as many waiting jobs as fit, by priority."""

import heapq
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch

from polystage.engine.request import EngineConfig, StageJob
from polystage.models.stage import BatchModel

_REGROW = 100  # steps after which a batch that was cut doubles again


class BatchEngine:
    def __init__(self, model: BatchModel, size: Callable[[Any], int], limits: EngineConfig) -> None:
        self.waiting: dict[str, StageJob] = {}
        self._model, self._size, self._limits = model, size, limits
        self._most, self._since_shrink = limits.max_num_seqs, 0

    @property
    def busy(self) -> bool:
        return bool(self.waiting)

    def add(self, job: StageJob) -> None:
        if (size := self._size(job.inputs)) > self._limits.max_model_len:
            raise ValueError(f"its size is {size}, and the plan allows {self._limits.max_model_len}")
        self.waiting[job.id] = job

    def abort(self, job_id: str) -> None:
        self.waiting.pop(job_id, None)

    def upcoming(self) -> tuple[list[StageJob], int]:
        """The jobs of the next step, and their total size."""
        jobs, total = [], 0
        for job in heapq.nsmallest(self._most, self.waiting.values(), key=attrgetter("precedence")):
            if total + (size := self._size(job.inputs)) > self._limits.max_num_batched_tokens:
                break
            jobs.append(job)
            total += size
        return jobs, total

    def shrink_batch(self) -> bool:
        """After a step has run out of memory: take half as many jobs for a while. False if it had only one."""
        count = len(self.upcoming()[0])
        self._most, self._since_shrink = max(1, count // 2), 0
        return count > 1

    @torch.inference_mode()
    def step(self) -> dict[str, Any]:
        """The results, by job. If it raises, the jobs are still waiting."""
        jobs, _ = self.upcoming()
        results = self._model([job.inputs for job in jobs]) if jobs else []
        self._since_shrink += bool(jobs)
        if self._since_shrink == _REGROW:
            self._most, self._since_shrink = min(2 * self._most, self._limits.max_num_seqs), 0
        return {self.waiting.pop(job.id).id: result for job, result in zip(jobs, results, strict=True)}
