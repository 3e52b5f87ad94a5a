"""The diffusion transformer. What stays the same from one step to the next is computed once and cached."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from polystage.models.config import Config
from polystage.models.families.helios.blocks import Block, PromptKV, StepContext, TransformerSpec
from polystage.models.families.helios.geometry import CHUNK_LATENTS, HISTORY, MEMORIES, PATCH, PROMPT_TOKENS
from polystage.models.families.helios.patchify import SequenceShards, patchify, rotary_angles, share, unpatchify
from polystage.models.layers.encoder import Linear
from polystage.models.weight_builder import WeightBuilder
from polystage.platforms.reference.rowwise import Rotation

_FIXED = {
    "added_kv_proj_dim": None,
    "cross_attn_norm": True,
    "guidance_cross_attn": True,
    "has_multi_term_memory_patch": True,
    "is_amplify_history": False,
    "patch_size": [1, PATCH, PATCH],
    "qk_norm": "rms_norm_across_heads",
    "zero_history_timestep": True,
}
_CHUNK_TIMES = range(HISTORY + 1, HISTORY + 1 + CHUNK_LATENTS)


@dataclass
class Conditioning:
    """What all the denoising steps of a chunk share."""

    prompts: list[Tensor]  # the prompt's rows, and with guidance the negative prompt's
    memory: Tensor  # the first latent and the history: [channels, time, height, width]


@dataclass
class TransformerInputs:
    latents: Tensor
    timestep: float
    conditioning: Conditioning | None  # comes with a chunk's first step


def read_transformer(config: Config) -> TransformerSpec:
    config.choice("_class_name", "HeliosTransformer3DModel")
    for key, value in _FIXED.items():
        config.expect(key, value)
    size, widths = config.count("attention_head_dim"), config.items("rope_dim", int)
    if len(widths) != 3 or sum(widths) != size or any(each % 2 or each < 0 for each in widths):
        raise config.refuse("rope_dim", f"must be three even numbers that add up to a head's {size} channels")
    config.expect("out_channels", channels := config.count("in_channels"))
    return TransformerSpec(
        layers=config.count("num_layers"),
        heads=config.count("num_attention_heads"),
        head_size=size,
        ffn_width=config.count("ffn_dim"),
        channels=channels,
        text_width=config.count("text_dim"),
        time_width=config.count("freq_dim"),
        eps=config.number("eps", 1e-6),
        rotary_widths=tuple(widths),
        theta=config.number("rope_theta", 10_000),
    )


class _ConditionEmbedder:
    """The embeddings of the timestep and the prompt."""

    def __init__(self, spec: TransformerSpec, builder: WeightBuilder) -> None:
        hidden, self._ctx = spec.hidden, builder.ctx
        wide = replace(builder, ctx=replace(builder.ctx, dtype=torch.float32))
        self._frequencies = torch.exp(-math.log(10_000) * torch.arange(half := spec.time_width // 2) / half)
        self.time_1 = Linear(wide, {"time_embedder.linear_1": hidden}, spec.time_width)
        self.time_2 = Linear(wide, {"time_embedder.linear_2": hidden}, hidden)
        self.time_proj = Linear(builder, {"time_proj": 6 * hidden}, hidden)
        self.text_1 = Linear(builder, {"text_embedder.linear_1": hidden}, spec.text_width)
        self.text_2 = Linear(builder, {"text_embedder.linear_2": hidden}, hidden)

    def time(self, timestep: float) -> tuple[Tensor, Tensor]:
        """Its embedding, and ``StepContext.modulation``."""
        angles = torch.tensor([[0.0], [timestep]]) * self._frequencies
        embedded = self.time_2(F.silu(self.time_1(torch.cat([angles.cos(), angles.sin()], 1).to(self._ctx.device))))
        return embedded[1], self.time_proj(F.silu(embedded).to(self._ctx.dtype)).float().view(2, 6, -1)

    def text(self, prompt: Tensor) -> tuple[Tensor, Tensor]:
        """Its rows and their bias. Identical padding tokens are merged into one key, weighted by their count."""
        padding = PROMPT_TOKENS - len(prompt)
        rows, bias = F.pad(prompt, (0, 0, 0, min(1, padding))), [0.0] * len(prompt)
        bias += [math.log(padding)] if padding else []
        rows, biases = (each.to(self._ctx.dtype).to(self._ctx.device) for each in (rows, torch.tensor(bias)))
        return self.text_2(F.gelu(self.text_1(rows), approximate="tanh")), biases


class Transformer:
    def __init__(self, spec: TransformerSpec, builder: WeightBuilder) -> None:
        self._spec, self._ctx, self._group = spec, builder.ctx, builder.ctx.mesh.sequence
        ends, hidden, layers = builder.unquantized, spec.hidden, builder.ctx.mesh.layers
        coarseness = {"embedding": 1} | {name: each for name, (each, _) in MEMORIES.items()}
        self.patch = {
            name: Linear(ends, {f"patch_{name}": hidden}, spec.channels, each, PATCH * each, PATCH * each)
            for name, each in coarseness.items()
        }
        self.conditions = _ConditionEmbedder(spec, ends / "condition_embedder")
        self.blocks = [Block(spec, builder / "blocks" / number) for number in layers or range(spec.layers)]
        self.scale_shift_table = builder.tensor("norm_out.scale_shift_table", 1, 2, hidden, dtype=torch.float32)[0]
        self.proj_out = Linear(ends, {"proj_out": spec.channels * PATCH**2}, hidden)
        self._prompts: list[Tensor] = []
        self._prompt_kv: list[list[PromptKV]] = []  # by prompt, then layer
        self._history: list[Tensor] = []  # this rank's rows of each kind of memory,
        self._angles: list[Tensor] = []  # their angles,
        self._runs: list[int] = []  # and how many all ranks have

    @property
    def cache_bytes(self) -> int:
        """The keys and values of two prompts."""
        return sum(4 * PROMPT_TOKENS * len(each.attn2.norm_k) for each in self.blocks) * self._ctx.dtype.itemsize

    def __call__(self, inputs: TransformerInputs) -> Tensor:
        """The flow under each prompt, as [prompts, channels, time, height, width]."""
        if inputs.conditioning:
            self._embed_prompts(inputs.conditioning.prompts)
            self._embed_history(inputs.conditioning.memory)
        rows, angles, count = self._tokens("embedding", inputs.latents, _CHUNK_TIMES, 1)
        cos, sin = torch.cat([*self._angles, angles]).transpose(0, 1).contiguous()
        embedded, modulation = self.conditions.time(inputs.timestep)
        history, shards = sum(map(len, self._history)), SequenceShards(self._group, [*self._runs, count])
        step = StepContext(history, modulation, Rotation(cos, sin, interleaved=True), shards)
        shift, scale = self.scale_shift_table + embedded
        flows = []
        for prompt_kv in self._prompt_kv:
            stream = torch.cat([*self._history, rows]).float()
            for block, each in zip(self.blocks, prompt_kv, strict=True):
                block(stream, step, each, last=block is self.blocks[-1])
            stream = F.layer_norm(stream[history:], shift.shape, 1 + scale, shift, self._spec.eps).to(self._ctx.dtype)
            flows.append(
                unpatchify(SequenceShards(self._group, [count]).gather(self.proj_out(stream)), inputs.latents.shape)
            )
        return torch.stack(flows)

    def _embed_prompts(self, prompts: list[Tensor]) -> None:
        """Once for a whole video, unless another's chunks come between its own."""
        if len(prompts) != len(self._prompts) or not all(map(torch.equal, prompts, self._prompts)):
            self._prompts, self._prompt_kv = [], []
            for rows, bias in map(self.conditions.text, prompts):
                self._prompt_kv.append([PromptKV(*each.attn2.keys_and_values(rows), bias) for each in self.blocks])
            self._prompts = prompts

    def _embed_history(self, memory: Tensor) -> None:
        self._history, self._angles, self._runs = [], [], []
        for name, (coarseness, times) in MEMORIES.items():
            rows, angles, count = self._tokens(name, memory[:, list(times)], times, coarseness)
            self._history.append(rows)
            self._angles.append(angles)
            self._runs.append(count)

    def _tokens(self, name: str, latents: Tensor, times: Sequence[int], coarseness: int) -> tuple[Tensor, Tensor, int]:
        """This rank's share of the embedded patches and of their angles, and how many there are in all."""
        spec, ctx = self._spec, self._ctx
        rows = patchify(latents, coarseness)
        angles = rotary_angles(times, latents.shape[-2:], coarseness, spec.rotary_widths, spec.theta)
        embedded = self.patch[name](share(self._group, rows).to(ctx.dtype).to(ctx.device))
        return embedded, share(self._group, angles).to(ctx.device), len(rows)
