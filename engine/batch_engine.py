"""The batch engine: jobs wait in order, and a step runs as many from the front as the plan has room for."""

import itertools
from collections.abc import Callable
from typing import Any

import torch

from polystage.engine.request import Job, Limits
from polystage.models.stage import BatchModel


class BatchEngine:
    def __init__(self, model: BatchModel, size: Callable[[Any], int], limits: Limits) -> None:
        self.waiting: dict[str, Job] = {}
        self._model, self._size, self._limits = model, size, limits
        self._most = limits.max_num_seqs

    @property
    def busy(self) -> bool:
        return bool(self.waiting)

    def add(self, job: Job) -> None:
        if (size := self._size(job.inputs)) > self._limits.max_model_len:
            raise ValueError(f"its size is {size}, and the plan allows {self._limits.max_model_len}")
        self.waiting[job.id] = job

    def abort(self, job_id: str) -> None:
        self.waiting.pop(job_id, None)

    def upcoming(self) -> tuple[list[Job], int]:
        """The jobs of the next step, and their total size."""
        jobs, total = [], 0
        for job in itertools.islice(self.waiting.values(), self._most):
            if total + (size := self._size(job.inputs)) > self._limits.max_num_batched_tokens:
                break
            jobs.append(job)
            total += size
        return jobs, total

    def retreat(self) -> bool:
        """After a step has run out of memory: take half as many jobs from now on. False if it had only one."""
        count = len(self.upcoming()[0])
        self._most = max(1, count // 2)
        return count > 1

    @torch.inference_mode()
    def step(self) -> dict[str, Any]:
        """The results, by job. If it raises, the jobs are still waiting."""
        jobs, _ = self.upcoming()
        results = self._model([job.inputs for job in jobs]) if jobs else []
        return {self.waiting.pop(job.id).id: result for job, result in zip(jobs, results, strict=True)}
