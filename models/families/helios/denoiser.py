"""The diffusion stage: the transformer and its denoising loop."""

from collections.abc import Generator
from dataclasses import dataclass

import torch
from torch import Tensor

from polystage.models.checkpoint.files import CheckpointFiles
from polystage.models.checkpoint.tensors import DIFFUSERS
from polystage.models.families.helios.blocks import TransformerSpec
from polystage.models.families.helios.geometry import CHUNK_LATENTS, HISTORY, PROMPT_TOKENS, latent_size
from polystage.models.families.helios.sampling import ChunkInputs, DiffusionSampler, token_count
from polystage.models.families.helios.transformer import Conditioning, Transformer, TransformerInputs
from polystage.models.stage import DenoiseStep, DiffusionModel, DiffusionStage, FrameLimits
from polystage.models.video import DenoiseParams
from polystage.models.weight_builder import WeightBuilder
from polystage.platforms.errors import PolystageError


@dataclass(eq=False)
class DenoiserStage(DiffusionStage):
    spec: TransformerSpec
    sampler: DiffusionSampler

    def assemble(self, builder: WeightBuilder) -> DiffusionModel:
        return Transformer(self.spec, builder)

    @property
    def files(self) -> tuple[CheckpointFiles, ...]:
        return (CheckpointFiles(self.source, stem=DIFFUSERS),)

    @property
    def unused(self) -> tuple[str, ...]:
        return (r"\.norm_added_q\.",)

    @property
    def heads(self) -> int:
        return self.spec.heads

    def prepare(self) -> None:
        """Run the loop over one chunk with a zero flow in place of the model."""
        loop = self.denoise(ChunkInputs(self._conditioning(None), DenoiseParams((3,) * self.sampler.levels, 1), 0, 0))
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

    def dummy_inputs(self, largest: FrameLimits | None) -> TransformerInputs:
        conditioning = self._conditioning(largest)
        return TransformerInputs(conditioning.memory[:, :CHUNK_LATENTS], 0, conditioning)

    def denoise(self, inputs: ChunkInputs) -> Generator[DenoiseStep, Tensor, Tensor]:
        return self.sampler.denoise(inputs)

    def _conditioning(self, largest: FrameLimits | None) -> Conditioning:
        prompts = [torch.zeros(PROMPT_TOKENS if largest else 1, self.spec.text_width)] * (2 if largest else 1)
        return Conditioning(
            prompts, torch.zeros(self.spec.channels, 1 + HISTORY, *latent_size(largest, self.sampler.levels))
        )
