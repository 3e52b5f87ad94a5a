"""Helios's video pipeline: each stage's inputs, and the history that a chunk has of those before it."""

import html
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from polystage.models.checkpoint.source import Source
from polystage.models.families.helios.geometry import CHUNK_FRAMES, CHUNK_LATENTS, HISTORY, PROMPT_TOKENS, SPACE, TIME
from polystage.models.families.helios.sampling import ChunkInputs, chunk_generator
from polystage.models.families.helios.transformer import Conditioning
from polystage.models.families.helios.vae import DecoderInputs, EncoderInputs, LatentStats
from polystage.models.text import Text
from polystage.models.video import Frames, State, VideoParams, VideoPipeline

_BLUR = (0.111, 0.135)  # the least and most of a reference's latents that is replaced by noise, as in training
_PROMPTS = ("prompt", "negative_prompt")


@dataclass(frozen=True)
class HeliosVideoPipeline(VideoPipeline):
    source: Source
    latents: LatentStats

    def tokenizer(self) -> Callable[[str], tuple[list[int], int]]:
        import ftfy

        text = Text(self.source.within("tokenizer"))

        def tokens(prompt: str) -> tuple[list[int], int]:
            cleaned = " ".join(html.unescape(html.unescape(ftfy.fix_text(prompt))).split())
            *body, end = text.encode_escaped(text.controls.escape(cleaned))
            return [*body[: PROMPT_TOKENS - 1], end], max(0, len(body) + 1 - PROMPT_TOKENS)

        return tokens

    def reference_runs(self, count: int) -> list[list[int]]:
        """A video's first frame, and as many whole chunks from its end as the history can hold."""
        if count == 1:
            return [[0] * CHUNK_FRAMES]
        chunks = min(count // CHUNK_FRAMES, -(-HISTORY // CHUNK_LATENTS))
        starts = range(count - chunks * CHUNK_FRAMES, count, CHUNK_FRAMES)
        return [[0], *(list(range(start, start + CHUNK_FRAMES)) for start in starts)]

    def encoder_inputs(self, frames: Frames) -> EncoderInputs:
        still = (frames == frames[0]).all()
        return EncoderInputs(frames[:1], len(frames)) if still else EncoderInputs(frames, 1)

    def initial_state(self, params: VideoParams, prompts: list[Tensor], encoded: list[Tensor]) -> State:
        width, height = self.canvas(params.width, params.height)
        history = torch.zeros(len(self.latents.mean), HISTORY, height // SPACE, width // SPACE)
        state = dict(zip(_PROMPTS, prompts, strict=False))
        if not encoded:
            return state | {"history": history}
        generator, picture = chunk_generator(params.seed, -1), len(encoded) == 1
        # The encoder is causal, so the first latent of a still chunk is also that of the picture by itself.
        first, *rest = (self._drawn(each, generator) for each in [encoded[0][:, :1]] * picture + encoded)
        state["first"] = _blurred(first, generator)
        rest = [_blurred(each[:, -1:] if picture else each, generator) for each in rest]
        return state | {"history": torch.cat([history, *rest], 1)[:, -HISTORY:]}

    def denoiser_inputs(self, params: VideoParams, state: State, chunk: int) -> ChunkInputs:
        history = state["history"]
        memory = torch.cat([state.get("first", torch.zeros_like(history[:, :1])), history], 1)
        return ChunkInputs(
            Conditioning([state[each] for each in _PROMPTS if each in state], memory), params.recipe, params.seed, chunk
        )

    def next_state(self, state: State, latents: Tensor) -> State:
        history = torch.cat([state["history"][:, CHUNK_LATENTS:], latents], 1)
        return {"first": latents[:, :1].clone()} | state | {"history": history}

    def decoder_inputs(self, params: VideoParams, latents: Tensor, chunk: int) -> DecoderInputs:
        """The decoder is causal too, so the last chunk stops at the latent that has the last frame."""
        count = min(CHUNK_FRAMES, params.frames - chunk * CHUNK_FRAMES)
        return DecoderInputs(latents[:, : 1 + -(-(count - 1) // TIME)], (count, params.height, params.width))

    def _drawn(self, moments: Tensor, generator: torch.Generator) -> Tensor:
        mean, spread = moments.chunk(2)
        drawn = mean + (spread.clamp(-30, 20) / 2).exp() * torch.randn(mean.shape, generator=generator)
        return (drawn - self.latents.mean) / self.latents.deviation


def _blurred(latents: Tensor, generator: torch.Generator) -> Tensor:
    least, most = _BLUR
    share = least + (most - least) * torch.rand(latents.shape[1], 1, 1, generator=generator)
    return share * torch.randn(latents.shape, generator=generator) + (1 - share) * latents
