"""The audio stages of a speech model: the codec decoder (tokens to samples) and the reference audio encoder.

Their weights are never quantised: it would be heard, and most of them are not in linear layers.
"""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any, ClassVar, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from polystage.models.checkpoint.weights import Checkpoint
from polystage.models.stage import BatchModel, BatchStage, FrameLimits
from polystage.models.weight_builder import ModelContext, WeightBuilder
from polystage.platforms.errors import PolystageError

Samples = NDArray[np.float32]  # mono, with full scale at one
CodecJob = dict[str, Any]
CODEC, REFERENCE = "codec", "reference"


class WaveDecoder(Protocol):
    def source(self, keep: range) -> range:
        """The frames that the samples of these depend on, in a clip without ends."""

    def __call__(self, job: CodecJob, keep: range) -> Tensor:
        """The samples of the frames ``keep``."""


@dataclass(eq=False)
class CodecStage(BatchStage):
    """A job is a window of a clip's frames, and ``keep``: the first and the stop of those whose samples are wanted.

    Its result is those samples, as the whole clip would give them if the window reaches ``context`` frames beyond
    ``keep`` or to the end of the clip. Jobs run one after another, so none can affect another.
    """

    frames: ClassVar[str]  # the key of a job's frames
    most_frames: ClassVar[int] = 256  # in ``keep``

    sample_rate: int
    hop: int  # samples in a frame
    _: KW_ONLY
    dtypes: tuple[str, ...] = ("float32",)

    @abstractmethod
    def decoder(self, builder: WeightBuilder) -> WaveDecoder: ...

    @abstractmethod
    def dummy_frames(self, count: int) -> CodecJob:
        """A job without its ``keep``."""

    @cached_property
    def context(self) -> tuple[int, int]:
        """The frames before and after a frame that its samples depend on."""
        builder = WeightBuilder(Checkpoint(None, torch.float32), ModelContext(torch.device("meta"), torch.float32))
        frames = self.decoder(builder).source(range(1))
        return -frames[0], frames[-1]

    def assemble(self, builder: WeightBuilder) -> BatchModel:
        decoder = self.decoder(builder.unquantized)
        return lambda jobs: [decoder(job, self._keep(job)) for job in jobs]

    def size(self, inputs: CodecJob) -> int:
        first, stop = inputs["keep"]
        return stop - first

    def dummy_inputs(self, largest: FrameLimits | None) -> CodecJob:
        (left, right), kept = (self.context, self.most_frames) if largest else ((0, 0), 2)
        return self.dummy_frames(left + kept + right) | {"keep": [left, left + kept]}

    def _keep(self, job: CodecJob) -> range:
        (first, stop), count = job["keep"], len(job[self.frames])
        if not 0 <= first < stop <= min(count, first + self.most_frames):
            raise PolystageError(f"keep is {first} to {stop}. Ask for 1 to {self.most_frames} of the {count} frames.")
        return range(first, stop)


@dataclass(eq=False)
class ReferenceStage(BatchStage):
    """A job is a recording at ``sample_rate``, and its result is the audio tokens that stand for it in a prompt."""

    least_seconds: ClassVar[float] = 0.1
    most_seconds: ClassVar[int] = 30

    sample_rate: int
    _: KW_ONLY
    dtypes: tuple[str, ...] = ("float32",)

    @abstractmethod
    def encoder(self, builder: WeightBuilder) -> Callable[[Samples], dict[str, Tensor]]: ...

    def assemble(self, builder: WeightBuilder) -> BatchModel:
        encoder = self.encoder(builder.unquantized)
        return lambda jobs: [encoder(self._samples(job)) for job in jobs]

    def size(self, inputs: Samples) -> int:
        return len(inputs)

    def dummy_inputs(self, largest: FrameLimits | None) -> Samples:
        return np.zeros(round((self.most_seconds if largest else self.least_seconds) * self.sample_rate), np.float32)

    def _samples(self, job: Samples) -> Samples:
        least, most = self.least_seconds, self.most_seconds
        if job.ndim != 1 or not round(least * self.sample_rate) <= len(job) <= most * self.sample_rate:
            raise PolystageError(f"A recording has shape {list(job.shape)}. Give {least} to {most} seconds of mono.")
        return np.array(job, np.float32)  # what comes off the wire may be read-only
