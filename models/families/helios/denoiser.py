"""The denoiser, as a stage."""

from collections.abc import Generator
from dataclasses import dataclass

import torch
from torch import Tensor

from polystage.models.checkpoint.files import Files
from polystage.models.checkpoint.tensors import DIFFUSERS
from polystage.models.families.helios.blocks import TransformerSpec
from polystage.models.families.helios.geometry import CHUNK_LATENTS, HISTORY, PROMPT_TOKENS, latent_size
from polystage.models.families.helios.sampling import Chunk, Sampler, token_count
from polystage.models.families.helios.transformer import Order, Scene, Transformer
from polystage.models.stage import DenoiseStep, DiffusionModel, DiffusionStage, FrameLimits
from polystage.models.video import DenoiseParams
from polystage.models.weight_builder import WeightBuilder
from polystage.platforms.errors import PolystageError


@dataclass(eq=False)
class DenoiserStage(DiffusionStage):
    spec: TransformerSpec
    sampler: Sampler

    def assemble(self, builder: WeightBuilder) -> DiffusionModel:
        return Transformer(self.spec, builder)

    @property
    def files(self) -> tuple[Files, ...]:
        return (Files(self.source, stem=DIFFUSERS),)

    @property
    def unused(self) -> tuple[str, ...]:
        return (r"\.norm_added_q\.",)

    @property
    def heads(self) -> int:
        return self.spec.heads

    def prepare(self) -> None:
        """Runs a chunk in which nothing flows."""
        loop = self.denoise(Chunk(self._scene(None), DenoiseParams((3,) * self.sampler.levels, 1), 0, 0))
        try:
            step = next(loop)
            while True:
                step = loop.send(torch.zeros_like(step.inputs.latents)[None])
        except StopIteration:
            return
        except (ArithmeticError, AssertionError, LookupError, RuntimeError, TypeError, ValueError) as error:
            raise PolystageError(
                f"scheduler/scheduler_config.json does not work ({error!r}). Restore it from the model's source."
            ) from None

    def size(self, bounds: FrameLimits) -> int:
        return token_count(*latent_size(bounds, self.sampler.levels))

    def dummy_inputs(self, largest: FrameLimits | None) -> Order:
        scene = self._scene(largest)
        return Order(scene.memory[:, :CHUNK_LATENTS], 0, scene)

    def denoise(self, inputs: Chunk) -> Generator[DenoiseStep, Tensor, Tensor]:
        return self.sampler.denoise(inputs)

    def _scene(self, largest: FrameLimits | None) -> Scene:
        prompts = [torch.zeros(PROMPT_TOKENS if largest else 1, self.spec.text_width)] * (2 if largest else 1)
        return Scene(prompts, torch.zeros(self.spec.channels, 1 + HISTORY, *latent_size(largest, self.sampler.levels)))
