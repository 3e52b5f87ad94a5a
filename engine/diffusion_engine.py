"""The engine of a diffusion stage: one job at a time, one denoising step a call, so a job can stop at any step."""

from collections.abc import Callable, Generator, Iterable
from typing import Any

import torch
from torch import Tensor

from polystage.engine.request import JobProgress, Output, StageJob
from polystage.models.stage import DenoiseStep, DiffusionModel
from polystage.platforms.errors import PolystageError

Loop = Generator[DenoiseStep, Tensor, Any]


class DiffusionEngine:
    def __init__(
        self, model: DiffusionModel, denoise: Callable[[Any], Loop], tell_peers: Callable[[DenoiseStep], None]
    ) -> None:
        self.waiting: dict[str, StageJob] = {}
        self._model, self._denoise, self._tell_peers = model, denoise, tell_peers
        self._running: tuple[str, Loop, DenoiseStep] | None = None  # with its next step

    @property
    def busy(self) -> bool:
        return bool(self.waiting)

    def add(self, job: StageJob) -> None:
        self.waiting[job.id] = job

    def abort(self, job_id: str) -> None:
        self.waiting.pop(job_id, None)
        if self._running and self._running[0] == job_id:
            self._running = None

    def shrink_batch(self) -> bool:
        """A denoising step cannot be made smaller."""
        return False

    @torch.inference_mode()
    def step(self) -> JobProgress | Output | tuple[str, Any]:
        """How far the first job has come, or why it failed, or its id and its result."""
        job = next(iter(self.waiting.values()))
        try:
            if self._running is None:
                loop = self._denoise(job.inputs)
                self._running = job.id, loop, next(loop)
            _, loop, upcoming = self._running
            self._tell_peers(upcoming)
            upcoming = loop.send(self._model(upcoming.inputs).cpu())
            self._running = job.id, loop, upcoming
            return JobProgress(job.id, upcoming.done)
        except StopIteration as end:
            self.abort(job.id)
            return job.id, end.value
        except PolystageError as error:
            self.abort(job.id)
            return Output(job.id, [], "error", str(error))


@torch.inference_mode()
def follow_denoise_steps(model: DiffusionModel, commands: Iterable[Any]) -> None:
    """Run on every other rank the steps that rank 0 sends."""
    for command in commands:
        model(command)
