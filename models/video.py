"""The interface of a video model: its stages, its size rules, and the inputs that each stage takes."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from polystage.models.stage import BatchStage, DiffusionStage

Frames = NDArray[np.uint8]  # [frames, height, width, RGB]
State = dict[str, Tensor]  # all that the next chunk needs of what went before. It does not grow, and jobs store it


@dataclass(frozen=True)
class DenoiseParams:
    """How each chunk is denoised."""

    steps: tuple[int, ...]  # at each level of a pyramid, smallest first; one number where there is no pyramid
    guidance: float
    amplify_first_chunk: bool = False  # it takes twice the steps


@dataclass(frozen=True)
class VideoParams:
    """A video as it was asked for."""

    width: int
    height: int
    frames: int
    seed: int
    recipe: DenoiseParams


@dataclass(frozen=True)
class VideoPipeline(ABC):
    text: BatchStage  # from a prompt's tokens
    encoder: BatchStage
    denoiser: DiffusionStage
    decoder: BatchStage  # to ``Frames``
    recipe: DenoiseParams  # what suits this variant
    distilled: bool  # it needs no guidance, and can amplify its first chunk
    grid: int  # it generates sides that are multiples of this
    trained: tuple[int, int]  # width and height
    fps: int
    chunk_frames: int
    prompt_tokens: int

    def canvas(self, width: int, height: int) -> tuple[int, int]:
        """The size that is generated. The video is cut from its middle."""
        return -(-width // self.grid) * self.grid, -(-height // self.grid) * self.grid

    def chunks(self, params: VideoParams) -> int:
        return -(-params.frames // self.chunk_frames)

    @abstractmethod
    def tokenizer(self) -> Callable[[str], tuple[list[int], int]]:
        """Takes seconds. Gives a function from a prompt to its tokens, and how many more it had that do not fit."""

    @abstractmethod
    def reference_runs(self, count: int) -> list[list[int]]:
        """The frames of a reference that matter, in runs that are each encoded. A picture has one frame."""

    @abstractmethod
    def encoder_inputs(self, frames: Frames) -> Any:
        """The encoder's job for one of those runs, at the size of the canvas."""

    @abstractmethod
    def initial_state(self, params: VideoParams, prompts: list[Tensor], encoded: list[Tensor]) -> State:
        """``prompts`` are the text stage's results for the prompt and, with guidance, the negative prompt."""

    @abstractmethod
    def denoiser_inputs(self, params: VideoParams, state: State, chunk: int) -> Any:
        """The denoiser's job."""

    @abstractmethod
    def next_state(self, state: State, latents: Tensor) -> State:
        """The state once the denoiser has given these."""

    @abstractmethod
    def decoder_inputs(self, params: VideoParams, latents: Tensor, chunk: int) -> Any:
        """The decoder's job."""
