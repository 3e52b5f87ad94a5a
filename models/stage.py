"""The kinds of stage that a model is made of: token (autoregressive), batch (encoder or codec) and diffusion."""

import re
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Generator
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from polystage.models.batch import TokenModel
from polystage.models.checkpoint.tensors import differ
from polystage.models.decoder import Decoder, DecoderSpec
from polystage.models.drafters.spec import DrafterSpec
from polystage.models.layers.feed_forward import ExpertsSpec
from polystage.models.stored_weights import StoredWeights
from polystage.models.weight_builder import ModelContext, WeightBuilder
from polystage.platforms.collectives import Mesh
from polystage.platforms.errors import PolystageError
from polystage.platforms.parallel_config import ParallelConfig

_Model = TypeVar("_Model")
# From the inputs of several jobs to the result of each. Inputs are on the host. Both are anything the wire can carry.
BatchModel = Callable[[list[Any]], list[Any]]


class FrameLimits(NamedTuple):
    """The largest video frames that a deployment allows, since the model itself sets no limit."""

    width: int = 0  # of a video
    height: int = 0
    tile: int = 0  # a frame with more pixels than a square of this side is worked on in such squares; 0 never is


@dataclass(eq=False)
class Stage(StoredWeights, ABC, Generic[_Model]):
    """A part of a model that runs by itself, and the files it loads from."""

    kind: ClassVar[str]
    # Many weights and little work: it is the first to leave a full card for the CPU, and --quantization covers it.
    bulky: ClassVar[bool] = False

    _: KW_ONLY
    dtypes: tuple[str, ...] = ("bfloat16", "float16", "float32")  # the dtypes that it does not overflow in

    @abstractmethod
    def assemble(self, builder: WeightBuilder) -> _Model:
        """Declare one rank's parameters."""

    @property
    def unused(self) -> tuple[str, ...]:
        """Patterns for tensors that may be there and are not needed."""
        return ()

    def build(self, ctx: ModelContext) -> tuple[_Model, WeightBuilder]:
        """One rank's modules, with their parameters allocated and not yet loaded."""
        builder = WeightBuilder(self.checkpoint(), ctx)
        return self.assemble(builder), builder

    def check(self) -> None:
        """Refuse a checkpoint with a missing, misshapen or unexpected tensor."""
        _, builder = self.build(ModelContext(torch.device("meta"), torch.float32))
        builder.checkpoint.refuse_unclaimed("|".join([r"inv_freq$", *self.unused]))

    def verify(self, model: _Model, builder: WeightBuilder) -> None:
        """Once it has loaded: refuse a model that gives wrong values, where only running it can tell."""


@dataclass(eq=False)
class TokenStage(Stage[TokenModel]):
    """It predicts the next token. The engine batches its requests continuously."""

    kind: ClassVar[str] = "token"

    drafter: DrafterSpec | None = field(default=None, kw_only=True)

    @property
    @abstractmethod
    def vocab_size(self) -> int: ...

    @property
    @abstractmethod
    def context(self) -> int:
        """The most positions."""

    @property
    def short_context(self) -> int | None:
        """The trained length, if a longer context needs other rotary frequencies."""
        return None

    @property
    def default_context(self) -> int:
        """The long frequencies change short prompts' results too, so they must be asked for."""
        return self.short_context or self.context

    def needs_long_rotary(self, max_model_len: int | None) -> bool:
        return bool(self.short_context and max_model_len and max_model_len > self.short_context)

    def for_length(self, max_model_len: int) -> "TokenStage":
        """The stage to serve with, where sequences may be so long."""
        return self._lengthened() if self.needs_long_rotary(max_model_len) else self

    def _lengthened(self) -> "TokenStage":
        raise NotImplementedError

    @property
    @abstractmethod
    def layer_kinds(self) -> list[int]:
        """For each layer, the first that is built the same."""

    @cached_property
    def cuts(self) -> list[int]:
        """The layers that a pipeline stage may begin with, and then the count of layers."""
        return list(range(len(self.layer_kinds) + 1))

    @property
    def experts(self) -> ExpertsSpec | None:
        return None

    @property
    def tied_embedding(self) -> str | None:
        """The name of the embedding's tensor, if the config makes it the output head too."""
        return None

    def fetch(self) -> None:
        super().fetch()
        self._refuse_untied_head()
        if self.drafter:
            self.drafter.fetch()

    def build(self, ctx: ModelContext) -> tuple[TokenModel, WeightBuilder]:
        model, builder = super().build(ctx)
        if self.drafter:
            model.feeds_drafter = self.drafter.takes_hidden_states
            model.drafter = self.drafter.build(self, model, builder) if ctx.mesh.first else None
        return model, builder

    def check(self) -> None:
        super().check()
        self._refuse_untied_head()
        if self.drafter:
            ends = ModelContext(torch.device("meta"), torch.float32, mesh=Mesh(layers=()))
            self.drafter.check(self, *super().build(ends))

    def _refuse_untied_head(self) -> None:
        """A tied head's own tensor is passed over, which is right only if it is a copy."""
        table = self.table or {}
        head = table.get("lm_head.weight")
        if head and (name := self.tied_embedding) and name in table and differ(head, table[name]):
            raise PolystageError(
                f"lm_head.weight differs from {name}, though config.json ties them. "
                "Set tie_word_embeddings to false there, so that it is used."
            )

    @property
    def caveat(self) -> str | None:
        """A limitation to note in its plan."""
        return None

    def splits(self, parallel: ParallelConfig) -> bool:
        """Whether its layers can be divided so."""
        return parallel.layer_size == 1

    def splits_evenly(self, ranks: int) -> bool:
        return ranks == 1


@dataclass(eq=False)
class DecoderStage(TokenStage):
    spec: DecoderSpec

    @property
    def vocab_size(self) -> int:
        return self.spec.vocab_size

    @property
    def experts(self) -> ExpertsSpec | None:
        return self.spec.experts

    def splits(self, parallel: ParallelConfig) -> bool:
        mtp = self.spec.mtp if self.drafter and self.drafter.method == "mtp" else None
        return self.spec.splits(parallel) and (mtp is None or mtp.layer.splits(parallel))

    def splits_evenly(self, ranks: int) -> bool:
        return all(each.mixer.splits_evenly(ranks) for each in set(self.spec.layers))

    def assemble(self, builder: WeightBuilder) -> TokenModel:
        return Decoder(replace(self.spec, prefix=self.prefix), builder)

    @property
    def unused(self) -> tuple[str, ...]:
        return (r"^lm_head\.weight$",) * self.spec.tied + self.spec.unused

    @property
    def tied_embedding(self) -> str | None:
        # Paddle's head is transposed, so it cannot be compared by rows.
        return f"{self.prefix}.embed_tokens.weight" if self.spec.tied and not self.transposed else None

    @property
    def transposed(self) -> bool:
        return self.prefix == self.spec.paddle_prefix

    @cached_property
    def prefix(self) -> str:
        """Only its names tell a Paddle checkpoint, or one cut out of a larger model. Its config would not say so."""
        others = (each for each in (self.spec.paddle_prefix, f"{self.spec.prefix}.language_model") if each)
        found = (each for each in others if any(name.startswith(f"{each}.") for name in self.table or ()))
        return next(found, self.spec.prefix)

    @property
    def context(self) -> int:
        return self.spec.rotary.context

    @property
    def short_context(self) -> int | None:
        return self.spec.rotary.short_context

    def _lengthened(self) -> TokenStage:
        layers = tuple(replace(each, rotary=each.rotary and each.rotary.lengthened()) for each in self.spec.layers)
        return replace(self, spec=replace(self.spec, rotary=self.spec.rotary.lengthened(), layers=layers))

    @cached_property
    def cuts(self) -> list[int]:
        """A mixer that ``follows`` uses something of the layer before, which no pipeline sends on."""
        layers = self.spec.layers
        return [n for n, each in enumerate(layers) if not getattr(each.mixer, "follows", False)] + [len(layers)]

    @cached_property
    def layer_kinds(self) -> list[int]:
        """Layers are the same if they have the same spec, and tensors of the same types."""
        tensors, in_layer = defaultdict(set), re.compile(rf"{re.escape(self.prefix)}\.?layers\.(\d+)\.(.*)").match
        for name, stored in (self.table or {}).items():
            if match := in_layer(name):
                tensors[int(match[1])].add((match[2], stored.dtype, stored.shape))
        first: dict[object, int] = {}
        return [first.setdefault((each, frozenset(tensors[n])), n) for n, each in enumerate(self.spec.layers)]


@dataclass(eq=False)
class BatchStage(Stage[BatchModel]):
    """An encoder or a codec: it takes jobs, keeps nothing between them, and fits on one device.

    On a card, jobs that wait together run together. Its model reads no value back, so that it can be profiled.
    """

    kind: ClassVar[str] = "batch"
    batches: ClassVar[bool] = True  # false if one job fills a card
    tiles: ClassVar[tuple[int, ...]] = ()  # the values of ``FrameLimits.tile`` that it takes, largest first

    @abstractmethod
    def size(self, inputs: Any) -> int:
        """A measure of a job that its time and memory grow with."""

    @abstractmethod
    def dummy_inputs(self, largest: FrameLimits | None) -> Any:
        """The inputs of the largest job allowed, for the profile run, or with None of a small one, for warm-up."""


class DenoiseStep(NamedTuple):
    """One forward pass of a chunk's denoising loop."""

    inputs: Any  # what every rank's model is called with; anything the wire can carry
    cost: float  # a measure that its time grows with
    done: float  # the part of the chunk's work that is behind it


class DiffusionModel(Protocol):
    @property
    def cache_bytes(self) -> int:
        """The most that its layers keep between passes."""

    def __call__(self, inputs: Any) -> Tensor:
        """The same on every rank. It reads no value back, so that it can be profiled."""


@dataclass(eq=False)
class DiffusionStage(Stage[DiffusionModel]):
    """A denoiser. A job is one chunk of a video, and brings all that it needs of the chunks before.

    Rank 0 runs the loop on the host, and all ranks run the model for each of its passes.
    """

    kind: ClassVar[str] = "chunk"

    @property
    @abstractmethod
    def heads(self) -> int:
        """The largest tensor-parallel degree."""

    @abstractmethod
    def size(self, bounds: FrameLimits) -> int:
        """The most tokens in a pass over frames of this size."""

    @abstractmethod
    def dummy_inputs(self, largest: FrameLimits | None) -> Any:
        """The inputs of the largest step allowed, for the profile run, or with None of a small one, for warm-up."""

    @abstractmethod
    def prepare(self) -> None:
        """Import and try what the loop needs, so that no job waits for that or fails of it."""

    def check(self) -> None:
        super().check()
        self.prepare()

    @abstractmethod
    def denoise(self, inputs: Any) -> Generator[DenoiseStep, Tensor, Any]:
        """A job's loop. It is sent the result of each pass, on the host."""
