"""A model as its family declares it: its stages, and its vision, speech or video processing."""

from dataclasses import dataclass
from typing import Any

from polystage.models.checkpoint.source import Source
from polystage.models.drafters.spec import DrafterSpec
from polystage.models.speech import Speech
from polystage.models.stage import DiffusionStage, Stage, TokenStage
from polystage.models.video import VideoPipeline
from polystage.models.vision import Vision


@dataclass(frozen=True)
class Model:
    source: Source
    stages: dict[str, Stage[Any]]  # in the order that a request goes through them
    task: str = "text"  # what it gives, which chooses the handler that serves it
    vision: Vision | None = None
    speech: Speech | None = None
    video_pipeline: VideoPipeline | None = None

    @classmethod
    def of(cls, source: Source, *stages: Stage[Any], **abilities: Any) -> "Model":
        return cls(source, {stage.name: stage for stage in stages}, **abilities)

    @property
    def main(self) -> TokenStage | DiffusionStage:
        """The stage that is large enough to split. The parallel and batching flags are about this one."""
        return next(stage for stage in self.stages.values() if isinstance(stage, TokenStage | DiffusionStage))

    @property
    def drafter(self) -> DrafterSpec | None:
        return self.main.drafter if isinstance(self.main, TokenStage) else None

    def needs_long_rotary(self, max_model_len: int | None) -> bool:
        """Whether that length changes its results at every position."""
        return isinstance(self.main, TokenStage) and self.main.needs_long_rotary(max_model_len)

    @property
    def language(self) -> TokenStage:
        """The main stage of a model that gives text or speech."""
        assert isinstance(self.main, TokenStage)
        return self.main
