"""The Transformers backend's stage: its KV cache, its context limit, and the check of its logits at load."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from polystage.models.batch import Batch, TokenModel
from polystage.models.checkpoint.quantization import read_quantization
from polystage.models.checkpoint.source import Source
from polystage.models.checkpoint.tensors import StoredTensor
from polystage.models.checkpoint.weights import Checkpoint
from polystage.models.config import Config
from polystage.models.families.transformers_backend import modules, rotary
from polystage.models.families.transformers_backend.model import TransformersModel
from polystage.models.layers.external_modules import bind_weights
from polystage.models.layers.rotary import LongContext
from polystage.models.model import Model
from polystage.models.stage import TokenStage
from polystage.models.weight_builder import ModelContext, WeightBuilder
from polystage.platforms.reference.paged_attention import AttentionMetadata, KVCacheSpec

# Settings of attention that ours implements, or that change nothing.
_KNOWN = {"scaling", "sliding_window", "dropout", "position_ids", "use_cache", "cache_position", "output_attentions"}
_KNOWN |= {"return_dict", "output_hidden_states", "output_router_logits", "is_causal"}
# A multimodal checkpoint's names for its text model's tensors, and the text model's own.
_NESTED = (("language_model.", ""), ("model.language_model.", "model."))
_TOLERANCE = {torch.float32: 2e-3, torch.float16: 3e-2, torch.bfloat16: 0.15}  # of the logits' spread
_STEPS = ((9, 14), (1, 7), (1, 1))  # the rows of two sequences in the steps of the check
_BLOCK = 128


class _Outline(NamedTuple):
    pages: list[KVCacheSpec]
    windowed: bool


@dataclass(eq=False)
class TransformersStage(TokenStage):
    config: Any  # transformers'

    @property
    def vocab_size(self) -> int:
        return self.config.vocab_size

    @property
    def layer_kinds(self) -> list[int]:
        """It cannot be split into pipeline stages, so it counts as one layer."""
        return [0]

    @property
    def caveat(self) -> str:
        return f"{self.config.model_type} runs through transformers' own code, on one device for each replica."

    @cached_property
    def context(self) -> int:
        """Capped at any attention window or chunk that only transformers' masks apply."""
        config = self.config
        limits = [rotary.most_positions(config), getattr(config, "attention_chunk_size", None)]
        if not self._outline.windowed and getattr(config, "use_sliding_window", True):
            limits.append(getattr(config, "sliding_window", None))
        return min(filter(None, limits), default=2048)

    @property
    def long_context(self) -> LongContext | None:
        long = rotary.long_context(self.config)
        return long if long and long.trained < self.context else None

    def _lengthened(self) -> TokenStage:
        return replace(self, config=rotary.lengthened(self.config))

    @property
    def unused(self) -> tuple[str, ...]:
        """Old checkpoints hold their causal masks, and some hold a head that is tied."""
        return r"\.(attn|attention)\.(masked_)?bias$", r"^lm_head\.weight$"

    @property
    def tied_embedding(self) -> str | None:
        with modules.explained(self.source):
            module = modules.build(self.config, self.source)
            table, head = module.get_input_embeddings().weight, getattr(module.get_output_embeddings(), "weight", None)
        return next(name for name, each in module.named_parameters() if each is table) if head is table else None

    def assemble(self, builder: WeightBuilder) -> TokenModel:
        with modules.explained(self.source):
            whole = builder.ctx.mesh.layers is None or bool(builder.ctx.mesh.layers)
            for spec in self._outline.pages if whole else ():
                builder.state(spec)
            return self._build_model(builder if whole else self._nowhere())

    def verify(self, model: TokenModel, builder: WeightBuilder) -> None:
        """Two sequences, packed together and cut into steps, must give the logits that each does alone and eagerly."""
        assert isinstance(model, TransformersModel)
        ctx, steps = builder.ctx, np.array(_STEPS)
        lengths = steps.sum(0).clip(max=self.context)
        prompts = [torch.from_numpy(np.random.default_rng(n).integers(self.vocab_size, size=n)) for n in lengths]
        states = [ctx.kernels.pages(spec, 2, _BLOCK, ctx.dtype, ctx.device) for spec in self._outline.pages]
        ours: list[list[Tensor]] = [[], []]
        with modules.explained(self.source), torch.inference_mode():
            for starts, counts in zip(steps.cumsum(0) - steps, steps, strict=True):
                if (starts + counts > lengths).any():
                    break
                batch = _batch(prompts, AttentionMetadata(starts, counts, np.array([[0], [1]])), states, ctx)
                logits = model.logits(model.forward(batch, model.embed(batch))).cpu()
                for kept, part in zip(ours, logits.split(counts.tolist()), strict=True):
                    kept.append(part)
            pairs = [(torch.cat(got), prompt) for got, prompt in zip(ours, prompts, strict=True) if got]
            misses = [
                _relative_error(got, model.eager_logits(prompt[: len(got)].to(ctx.device)).cpu())
                for got, prompt in pairs
            ]
        if not all(miss <= _TOLERANCE[ctx.dtype] for miss in misses):
            why = f"batched in {ctx.dtype}, its logits differ from its own eager ones by {max(misses):.1%}"
            raise modules.unsupported(self.source, why.replace("torch.", ""))

    def _build_model(self, builder: WeightBuilder) -> TransformersModel:
        module = modules.build(self.config, self.source)
        bind_weights(module, builder)
        return TransformersModel(module)

    def _nowhere(self) -> WeightBuilder:
        return WeightBuilder(Checkpoint(None, self.declared_dtype), ModelContext(torch.device("meta"), torch.float32))

    @cached_property
    def _outline(self) -> _Outline:
        """What its attention is asked to do, found by running two tokens through it with no values."""
        pages = []

        def attend(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Any, settings: dict[str, Any]) -> Tensor:
            odd = [name for name, value in settings.items() if value is not None and name not in _KNOWN]
            odd += ["a mask of its own"] * (mask is not None) + ["values of another size"] * (k.shape != v.shape)
            odd += ["a view of later tokens"] * (not getattr(module, "is_causal", True))
            if odd:
                raise modules.unsupported(self.source, f"its attention needs {odd[0]}")
            pages.append(KVCacheSpec(k.shape[1], k.shape[3], settings.get("sliding_window") or 0))
            return q.transpose(1, 2)

        with modules.explained(self.source):
            tokens = torch.zeros(2, dtype=torch.int64, device="meta")
            self._build_model(self._nowhere()).through(tokens, tokens[None], attend)
        if len(pages) < self.config.num_hidden_layers:
            raise modules.unsupported(self.source, "not every layer has attention that transformers lets us replace")
        return _Outline(pages, any(each.window for each in pages))

    def _join(self, tables: list[dict[str, StoredTensor]]) -> dict[str, StoredTensor]:
        """Under the text model's own names."""
        table = super()._join(tables)
        for theirs, own in _NESTED:
            if any(name.startswith(theirs) for name in table):
                kept = re.compile(rf"{re.escape(theirs)}|lm_head\.").match
                return {name.replace(theirs, own, 1): each for name, each in table.items() if kept(name)}
        with modules.explained(self.source):
            module = modules.build(self.config, self.source)
        if not hasattr(module, "embed_out"):  # GPT-NeoX's head, in later releases
            table = {re.sub(r"^embed_out\.", "lm_head.", name): each for name, each in table.items()}
        prefix = f"{module.base_model_prefix}."
        bare = not any(name.startswith(prefix) for name in table)  # it was saved without its head
        return {prefix * (bare and not name.startswith("lm_head.")) + name: each for name, each in table.items()}


def _batch(prompts: list[Tensor], layout: AttentionMetadata, states: list[Any], ctx: ModelContext) -> Batch:
    runs = [torch.arange(start, start + count) for start, count in zip(layout.starts, layout.counts, strict=True)]
    tokens = torch.cat([prompt[run] for prompt, run in zip(prompts, runs, strict=True)]).to(ctx.device)
    index = ctx.kernels.pages.index(layout, _BLOCK, ctx.device)
    return Batch(tokens, torch.cat(runs)[None].to(ctx.device), layout, [index] * len(states), tokens[:0], states)


def _relative_error(got: Tensor, wanted: Tensor) -> float:
    """In the worst row."""
    return float(((got - wanted).std(-1) / wanted.std(-1)).max())


def transformers_backend(source: Source, config: Config) -> Model:
    config.expect("transformers_weights", "model.safetensors")
    theirs = modules.read_config(source)
    # Those that were trained in bfloat16 often overflow float16, as Gemma does.
    dtypes = ("bfloat16", "float32") if config.dtype == torch.bfloat16 else ("bfloat16", "float16", "float32")
    return Model.of(
        source, TransformersStage("language", source, config.dtype, read_quantization(config), theirs, dtypes=dtypes)
    )
