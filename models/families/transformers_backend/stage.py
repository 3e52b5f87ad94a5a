"""The Transformers backend's stage: how it splits, and its context limit."""

import copy
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from polystage.models.batch import TokenModel
from polystage.models.checkpoint.quantization import read_quantization
from polystage.models.checkpoint.tensors import StoredTensor
from polystage.models.checkpoint.weights import Checkpoint
from polystage.models.config import Config
from polystage.models.families.transformers_backend import rotary
from polystage.models.families.transformers_backend.architecture import Architecture
from polystage.models.families.transformers_backend.experts import experts_spec, find_experts, is_replaceable
from polystage.models.families.transformers_backend.model import TransformersModel
from polystage.models.families.transformers_backend.outline import Outline, trace
from polystage.models.families.transformers_backend.sharding import bind_shard
from polystage.models.families.transformers_backend.tensor_names import renamed
from polystage.models.families.transformers_backend.verification import TOLERANCE, batching_error
from polystage.models.layers.feed_forward import ExpertsSpec
from polystage.models.model import Model
from polystage.models.stage import TokenStage
from polystage.models.weight_builder import ModelContext, WeightBuilder
from polystage.platforms.parallel_config import ParallelConfig


@dataclass(eq=False)
class TransformersStage(TokenStage):
    architecture: Architecture

    @property
    def vocab_size(self) -> int:
        return self.architecture.config.vocab_size

    @property
    def caveat(self) -> str:
        whole = "" if self._outline.stack else " Its layers cannot be cut into pipeline stages."
        return f"{self.architecture.config.model_type} runs through transformers' own code, which is slower.{whole}"

    @cached_property
    def experts(self) -> ExpertsSpec | None:
        found = find_experts(self.architecture.skeleton)
        if not all(map(is_replaceable, found, found.values())):
            raise self.architecture.failure("its experts are not plain gated feed-forward layers")
        return min(map(experts_spec, found.values()), key=lambda each: (each.experts, each.width), default=None)

    def splits(self, parallel: ParallelConfig) -> bool:
        heads = all(each.splits(parallel.tensor) for each in self._outline.calls)
        return heads and (self.experts is None or self.experts.splits(parallel))

    def splits_evenly(self, ranks: int) -> bool:
        return all(each.splits_evenly(ranks) for each in self._outline.calls)

    @cached_property
    def layer_kinds(self) -> list[int]:
        """The last layer is like no other, since the tail goes with it. Without a stack, all count as one layer."""
        if not (stack := self._outline.stack):
            return [0]
        traits: list[tuple[str, object]] = [
            (f"{each.module}.", replace(each, module="")) for each in self._outline.calls
        ]
        traits += ((name, each.shape) for name, each in self.architecture.skeleton.named_parameters())
        traits += ((name, (each.dtype, each.shape)) for name, each in (self.table or {}).items())
        within, by_layer = stack.layers[0].removesuffix("0"), defaultdict(set)
        for name, trait in traits:
            number, _, rest = name.removeprefix(within).partition(".")
            by_layer[number].add((rest, trait))
        first, last = dict[object, int](), len(stack.layers) - 1
        return [first.setdefault(frozenset(by_layer[str(number)]), number) for number in range(last)] + [last]

    @cached_property
    def context(self) -> int:
        """Capped at any attention window or chunk that only transformers' masks apply."""
        config = self.architecture.config
        limits = [rotary.most_positions(config), getattr(config, "attention_chunk_size", None)]
        windowed = any(each.window for each in self._outline.calls)
        if not windowed and getattr(config, "use_sliding_window", True):
            limits.append(getattr(config, "sliding_window", None))
        return min(filter(None, limits), default=2048)

    @property
    def short_context(self) -> int | None:
        trained = rotary.short_context(self.architecture.config)
        return trained if trained and trained < self.context else None

    def _lengthened(self) -> TokenStage:
        longer = replace(self.architecture)
        longer.config = rotary.lengthened(self.architecture.config)
        return replace(self, architecture=longer)

    @property
    def unused(self) -> tuple[str, ...]:
        """Old checkpoints hold their causal masks, and some hold a head that is tied, or layers for drafting."""
        theirs = self.architecture.skeleton._keys_to_ignore_on_load_unexpected or ()
        return r"\.(attn|attention)\.(masked_)?bias$", r"^lm_head\.weight$", *theirs

    @property
    def tied_embedding(self) -> str | None:
        module = self.architecture.skeleton
        with self.architecture.explained():
            table, head = module.get_input_embeddings().weight, getattr(module.get_output_embeddings(), "weight", None)
        return next(name for name, each in module.named_parameters() if each is table) if head is table else None

    def assemble(self, builder: WeightBuilder) -> TokenModel:
        layers = self._held(builder.ctx.mesh.layers)
        if not layers and not self._outline.stack:  # its ends are counted with its one layer
            builder = self._nowhere()
        with self.architecture.explained():
            model = TransformersModel(self.architecture.skeleton, self._outline, layers, builder)
        for call, spec in zip(model.calls, model.pages, strict=True):
            (builder / call.module).state(spec, heads=(call.share(builder.ctx.mesh.tensor)[1],))
        return model

    def verify(self, model: TokenModel, builder: WeightBuilder) -> None:
        assert isinstance(model, TransformersModel)
        with self.architecture.explained():
            error, dtype = batching_error(model, builder.ctx, self.context), builder.ctx.dtype
        if not error <= TOLERANCE[dtype]:
            why = f"batched in {dtype}, its results differ from its own eager ones by {error:.1%}"
            raise self.architecture.refuse(why.replace("torch.", ""))

    def _held(self, asked: Sequence[int] | None) -> set[int]:
        """The planner may ask for a layer several times, and then gets others like it."""
        kinds, held = self.layer_kinds, set[int]()
        for number in range(len(kinds)) if asked is None else asked:
            alike = (other for other, kind in enumerate(kinds) if kind == kinds[number] and other not in held)
            held.add(next(alike, number) if number in held else number)
        return held

    def _nowhere(self) -> WeightBuilder:
        return WeightBuilder(Checkpoint(None, self.declared_dtype), ModelContext(torch.device("meta"), torch.float32))

    @cached_property
    def _outline(self) -> Outline:
        _ = self.experts  # which refuses those that cannot be bound
        with self.architecture.explained():
            bind_shard(module := copy.deepcopy(self.architecture.skeleton), self._nowhere())
            return trace(self.architecture, module)

    def _join(self, tables: list[dict[str, StoredTensor]]) -> dict[str, StoredTensor]:
        return renamed(super()._join(tables), self.architecture)


def transformers_backend(architecture: Architecture, config: Config) -> Model:
    config.expect("transformers_weights", "model.safetensors")
    source, _ = architecture.source, architecture.config
    # Those that were trained in bfloat16 often overflow float16, as Gemma does.
    dtypes = ("bfloat16", "float32") if config.dtype == torch.bfloat16 else ("bfloat16", "float16", "float32")
    stage = TransformersStage("language", source, config.dtype, read_quantization(config), architecture, dtypes=dtypes)
    return Model.of(source, stage)
