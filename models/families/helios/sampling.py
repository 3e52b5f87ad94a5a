"""The loop that denoises one chunk. It runs on the host with diffusers' schedulers, which need float64."""

import hashlib
import inspect
import math
from collections.abc import Generator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from polystage.models.config import Config
from polystage.models.families.helios.geometry import CHUNK_LATENTS, MEMORIES, PATCH
from polystage.models.families.helios.transformer import Conditioning, TransformerInputs
from polystage.models.stage import DenoiseStep
from polystage.models.video import DenoiseParams
from polystage.platforms.errors import PolystageError

_STILL_STEPS = 2  # with zero-star guidance, the first steps have no flow


@dataclass
class ChunkInputs:
    conditioning: Conditioning
    recipe: DenoiseParams
    seed: int
    number: int


def chunk_generator(seed: int, chunk: int) -> torch.Generator:
    """Each chunk has its own random generator, so that a video can be resumed at any chunk."""
    digest = hashlib.blake2b(f"{seed} {chunk}".encode(), digest_size=8).digest()
    return torch.Generator().manual_seed(int.from_bytes(digest, "little"))


def token_count(height: int, width: int, shrink: int = 1) -> int:
    """In a pass over latents of this size, at a level of the pyramid that is ``shrink`` times smaller."""
    memories = (
        len(times) // each * -(-height // (PATCH * each)) * -(-width // (PATCH * each))
        for each, times in MEMORIES.values()
    )
    return sum(memories) + CHUNK_LATENTS * height * width // (PATCH * shrink) ** 2


def patch_noise(shape: torch.Size, gamma: float, generator: torch.Generator) -> Tensor:
    """Unit noise in which the values of a patch have a correlation of minus ``gamma``.

    At the published 1/3 they sum to zero. Their covariance is then singular, and float32 cannot factor it.
    """
    covariance = torch.eye(PATCH**2, dtype=torch.float64) * (1 + gamma + 1e-12) - gamma
    *leading, height, width = shape
    white = torch.randn(shape.numel() // PATCH**2, PATCH**2, generator=generator)
    noise = white @ torch.linalg.cholesky(covariance).float().T
    return noise.view(*leading, height // PATCH, width // PATCH, PATCH, PATCH).transpose(-3, -2).reshape(shape)


@dataclass(frozen=True)
class DiffusionSampler:
    config: dict[str, Any]  # the scheduler's
    pyramid: bool
    distilled: bool
    zero_star: bool
    levels: int

    @classmethod
    def read(cls, config: Config, index: Config, pyramid: bool) -> "DiffusionSampler":
        distilled = pyramid and index.flag("is_distilled")
        config.choice("_class_name", "HeliosDMDScheduler" if distilled else "HeliosScheduler")
        if not distilled:
            config.choice("scheduler_type", "unipc", "euler")
        levels = config.count("stages", 3)
        if levels > 1 and not pyramid:
            raise config.refuse("stages", "this pipeline has no pyramid")
        if levels > 1 and config.number("gamma", 1 / 3) > 1 / 3:
            raise config.refuse("gamma", "no noise can have more than 1/3")
        return cls(config.values, pyramid, distilled, pyramid and index.flag("is_cfg_zero_star"), levels)

    def scheduler(self) -> Any:
        import diffusers

        kind: Any = diffusers.HeliosDMDScheduler if self.distilled else diffusers.HeliosScheduler
        known = inspect.signature(kind).parameters  # it would warn of any other key, for every chunk
        return kind.from_config({key: value for key, value in self.config.items() if key in known})

    def denoise(self, chunk: ChunkInputs) -> Generator[DenoiseStep, Tensor, Tensor]:
        recipe, scheduler, generator = chunk.recipe, self.scheduler(), chunk_generator(chunk.seed, chunk.number)
        conditioning: Conditioning | None = chunk.conditioning
        channels, _, height, width = chunk.conditioning.memory.shape
        amplified = recipe.amplify_first_chunk and chunk.number == 0
        latents = torch.randn(channels, CHUNK_LATENTS, height, width, generator=generator)
        for _ in range(self.levels - 1):
            latents = 2 * F.interpolate(latents, scale_factor=0.5, mode="bilinear")

        tokens = [token_count(height, width, 1 << self.levels - 1 - level) for level in range(self.levels)]
        costs = [len(chunk.conditioning.prompts) * each * (1 + each / 32_768) for each in tokens]
        total, done = sum(cost * steps for cost, steps in zip(costs, recipe.steps, strict=True)) * (1 + amplified), 0.0
        for level, steps in enumerate(recipe.steps):
            self._schedule(scheduler, steps, level, amplified, latents)  # by the size of the level before
            start = latents = _enlarged(latents, scheduler, level, generator) if level else latents
            for step, timestep in enumerate(scheduler.timesteps):
                if self.zero_star and recipe.guidance > 1 and level == 0 and step < _STILL_STEPS:
                    flow = torch.zeros_like(latents)
                else:
                    inputs = TransformerInputs(
                        latents, int(timestep) if self.pyramid else float(timestep), conditioning
                    )
                    flows = yield DenoiseStep(inputs, costs[level], done / total)
                    flow, conditioning = self._guided(flows.float(), recipe.guidance), None
                latents, done = self._step(scheduler, flow, step, latents, start), done + costs[level]
        return latents

    def _schedule(self, scheduler: Any, steps: int, level: int, amplified: bool, latents: Tensor) -> None:
        """More tokens shift the steps towards the noisy end."""
        setting, tokens = self.config.get, latents[0].numel() // PATCH**2
        short, long = setting("base_image_seq_len", 256), setting("max_image_seq_len", 4096)
        least, most = setting("base_shift", 0.5), setting("max_shift", 1.15)
        shift = least + (most - least) * (tokens - short) / (long - short)
        if self.pyramid:
            scheduler.set_timesteps(steps, level, mu=shift, is_amplify_first_chunk=amplified)
        else:
            sigmas = torch.linspace(0.999, 0, steps + 1, dtype=torch.float64)[:-1].numpy()
            scheduler.set_timesteps(steps, sigmas=sigmas, mu=shift)

    def _guided(self, flows: Tensor, guidance: float) -> Tensor:
        if not flows.isfinite().all():
            raise PolystageError("The denoiser gave values that are not finite. Serve it with --dtype float32.")
        if len(flows) == 1:
            return flows[0]
        wanted, unwanted = flows
        if self.zero_star:
            unwanted = unwanted * ((wanted * unwanted).sum() / (unwanted.square().sum() + 1e-8))
        return unwanted + guidance * (wanted - unwanted)

    def _step(self, scheduler: Any, flow: Tensor, step: int, latents: Tensor, start: Tensor) -> Tensor:
        times, extra = scheduler.timesteps, {}
        if self.distilled:
            extra = {"cur_sampling_step": step, "dmd_noisy_tensor": start[None], "dmd_sigmas": scheduler.sigmas}
            extra |= {"dmd_timesteps": times, "all_timesteps": times}
        return scheduler.step(flow[None], times[step], latents[None], **extra).prev_sample[0]


def _enlarged(latents: Tensor, scheduler: Any, level: int, generator: torch.Generator) -> Tensor:
    """Twice the size, with fresh noise that undoes the correlation of the copies."""
    latents, gamma = F.interpolate(latents, scale_factor=2), scheduler.config.gamma
    sigma = scheduler.ori_start_sigmas[level]
    kept = 1 / (math.sqrt(1 + 1 / gamma) * sigma + 1 - sigma)
    return kept * latents + kept * sigma / math.sqrt(gamma) * patch_noise(latents.shape, gamma, generator)
