"""The decoder-only transformer that all families share. A family gives a spec, and this builds a rank's shard."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from polystage.models.batch import Batch, TokenModel
from polystage.models.layers.feed_forward import DenseSpec, ExpertsSpec
from polystage.models.layers.gated_delta import DeltaSpec
from polystage.models.layers.norm import RMSNorm
from polystage.models.layers.rotary import Rotary, RotarySpec
from polystage.models.layers.vocab_embedding import VocabParallelEmbedding
from polystage.models.phases import Spans
from polystage.models.weight_builder import ModelContext, WeightBuilder
from polystage.platforms.kernels import Replayer
from polystage.platforms.parallel_config import ParallelConfig
from polystage.platforms.reference.rowwise import Rotation

# From a layer's normed input to its update, both [rows, hidden] and the same on every rank.
Mixer = Callable[[Tensor, Batch, Rotation], Tensor]


class MixerSpec(Protocol):
    """The part of a layer that looks at other positions, such as attention. It must be hashable."""

    def build(self, layer: WeightBuilder, hidden: int) -> Mixer:
        """One rank's shard. ``layer`` has the prefix of the whole layer."""

    def splits(self, ranks: int) -> bool: ...

    def splits_evenly(self, ranks: int) -> bool: ...


@dataclass(frozen=True)
class LayerSpec:
    mixer: MixerSpec
    feed_forward: DenseSpec | ExpertsSpec
    rotary: RotarySpec | None = None  # if not the decoder's

    def splits(self, parallel: ParallelConfig) -> bool:
        return self.mixer.splits(parallel.tensor) and self.feed_forward.splits(parallel)


@dataclass(frozen=True)
class NormNames:
    """What the checkpoint calls a layer's norms. Those of the outputs exist only with ``normed_updates``."""

    mixer_input: str = "input_layernorm"
    mixer_output: str = "post_self_attn_layernorm"
    mlp_input: str = "post_attention_layernorm"
    mlp_output: str = "post_mlp_layernorm"


@dataclass(frozen=True)
class MtpSpec:
    """A layer for multi-token prediction, and what the checkpoint calls its parts. {} is the decoder's prefix."""

    layer: LayerSpec
    block: str
    enorm: str  # of the next token's embedding
    hnorm: str  # of the hidden state
    eh_proj: str = ""  # of the two joined, in that order
    norm: str | None = None  # of its output, if not the decoder's
    embedding: str | None = None  # the copies of the decoder's tables that it may come with
    head: str | None = None

    def under(self, prefix: str) -> "MtpSpec":
        names: dict[str, Any] = {key: each.format(prefix) for key, each in vars(self).items() if isinstance(each, str)}
        return replace(self, **names)


@dataclass(frozen=True)
class DecoderSpec:
    vocab_size: int
    hidden_size: int
    norm_eps: float
    tied: bool  # the output head is the embedding table
    rotary: RotarySpec
    layers: tuple[LayerSpec, ...]
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # multiplies what each mixer and feed-forward adds to the stream
    logit_divisor: float = 1.0
    logit_cap: float = 0.0  # logits become cap * tanh(logits / cap), unless it is 0
    normed_updates: bool = False  # what each mixer and feed-forward adds goes through a norm of its own
    centered_norms: bool = False  # norms scale by one plus their weight
    deepstack: int = 0  # after each of so many first layers, a further feature of each image token joins the stream
    answers: Spans = ()  # the only tokens it ever gives, if not all. An untied head holds no rows beyond them
    prefix: str = "model"  # names in the checkpoint
    feed_forward_name: str = "mlp"
    norm_names: NormNames = NormNames()
    paddle_prefix: str | None = None  # replaces the prefix in Paddle's checkpoints, whose linear layers are transposed
    unused: tuple[str, ...] = ()  # patterns for tensors that may be there and are not needed
    mtp: MtpSpec | None = None  # it is built only for speculative decoding
    # For an EAGLE-3 head: the layers whose inputs each row keeps beside its stream. One past the last is the output.
    aux_layers: tuple[int, ...] = ()

    @property
    def experts(self) -> ExpertsSpec | None:
        return next((each.feed_forward for each in self.layers if isinstance(each.feed_forward, ExpertsSpec)), None)

    def norm(self, builder: WeightBuilder) -> RMSNorm:
        return RMSNorm(builder, self.hidden_size, self.norm_eps, self.centered_norms)

    def splits(self, parallel: ParallelConfig) -> bool:
        return all(each.splits(parallel) for each in set(self.layers))


def new_replayer(ctx: ModelContext) -> Replayer | None:
    return ctx.kernels.replayer() if ctx.kernels.replayer and ctx.mesh.replayable else None


def run_layers(
    replay: Replayer | None, run: Callable[[], Tensor], batch: Batch, rotations: list[Rotation], *inputs: Tensor
) -> Tensor:
    """What ``run`` makes of the ``inputs``, which have a row for each of the batch's. A later call may overwrite it."""
    if replay is None:
        return run()
    angles = (part for each in rotations for part in (each.cos, each.sin))
    return replay(run, batch.states, (*inputs, *angles, *batch.index_fields))


class DecoderLayer:
    def __init__(self, spec: DecoderSpec, layer: LayerSpec, builder: WeightBuilder) -> None:
        hidden, names = spec.hidden_size, spec.norm_names
        self._scale = spec.residual_scale
        self.input_layernorm = spec.norm(builder / names.mixer_input)
        self.mixer = layer.mixer.build(builder, hidden)
        self.post_attention_layernorm = spec.norm(builder / names.mlp_input)
        self.post_self_attn_layernorm, self.post_mlp_layernorm = (
            spec.norm(builder / name) if spec.normed_updates else None
            for name in (names.mixer_output, names.mlp_output)
        )
        self.mlp = layer.feed_forward.build(builder / spec.feed_forward_name, hidden)

    def __call__(self, stream: Tensor, update: Tensor | None, batch: Batch, rotation: Rotation) -> Tensor:
        """Takes the update that the layer before has not yet added to the stream, and returns its own.

        Deferring the sum lets it share a kernel with the next norm.
        """
        norm = self.input_layernorm
        x = norm(stream) if update is None else norm.after_adding(stream, update, self._scale)
        update = self.mixer(x, batch, rotation)
        if self.post_self_attn_layernorm:
            update = self.post_self_attn_layernorm(update)
        update = self.mlp(self.post_attention_layernorm.after_adding(stream, update, self._scale))
        return self.post_mlp_layernorm(update) if self.post_mlp_layernorm else update


class Decoder(TokenModel):
    """The first pipeline stage holds the embedding and the LM head, so tied weights exist once, with the driver."""

    def __init__(self, spec: DecoderSpec, builder: WeightBuilder) -> None:
        self.spec = spec
        self.axes = max(1, len(spec.rotary.sections))
        self.hidden_size = (1 + len(spec.aux_layers)) * spec.hidden_size
        self.vocab_size, self.answers = spec.vocab_size, spec.answers
        self.deepstack = spec.deepstack
        self.recurrent = any(isinstance(each.mixer, DeltaSpec) for each in spec.layers)
        self.capturable = not self.recurrent
        body, mesh = builder / spec.prefix, builder.ctx.mesh
        mine = range(len(spec.layers)) if mesh.layers is None else mesh.layers
        if mesh.first:
            self.embed_tokens = VocabParallelEmbedding(body / "embed_tokens", spec.vocab_size, spec.hidden_size)
            self.norm = spec.norm(body / "norm")
            held = range(spec.answers[0].start, spec.answers[-1].stop) if spec.answers else None
            self.lm_head = (
                self.embed_tokens
                if spec.tied
                else VocabParallelEmbedding(
                    builder / "lm_head", spec.vocab_size, spec.hidden_size, head=True, held=held
                )
            )
        self.layers = [DecoderLayer(spec, spec.layers[number], body / "layers" / number) for number in mine]
        wanted = [spec.layers[number].rotary or spec.rotary for number in mine]
        distinct = list(dict.fromkeys(wanted))
        self.rotaries = [Rotary(each, builder.ctx.device) for each in distinct]
        self._rotary_of_layer = list(zip(mine, map(distinct.index, wanted), strict=True))
        self._replay = None if self.recurrent else new_replayer(builder.ctx)
        # A state is copied between two replays. One cannot hand the next the positions that an indexer chose.
        replays = self._replay and not any(getattr(each.mixer, "follows", False) for each in spec.layers)
        starts = [at for at, number in enumerate(mine) if at == 0 or number in spec.aux_layers]
        self._between_aux = [
            (slice(start, stop), new_replayer(builder.ctx) if replays else None)
            for start, stop in itertools.pairwise([*starts, len(mine)] if spec.aux_layers else [])
        ]

    def embed(self, batch: Batch) -> Tensor:
        spec, hidden = self.spec, self.embed_tokens.embed(batch.tokens)
        if batch.embedded is not None:
            rows, features = batch.embedded
            hidden.index_copy_(0, rows, features[:, : spec.hidden_size])
        if spec.embedding_scale != 1:
            hidden.mul_(spec.embedding_scale)
        return F.pad(hidden, (0, self.hidden_size - spec.hidden_size)) if spec.aux_layers else hidden

    def forward(self, batch: Batch, hidden: Tensor) -> Tensor:
        rotations = [rotary(batch.positions) for rotary in self.rotaries]
        if not self.spec.aux_layers:
            return self._add(hidden, self._run(slice(None), self._replay, batch, rotations, hidden, None))
        spec, (first, *states) = self.spec, hidden.split(self.spec.hidden_size, 1)
        stream, update = first.clone(memory_format=torch.contiguous_format), None

        def keep(number: int, update: Tensor | None) -> None:
            for state in (state for state, wanted in zip(states, spec.aux_layers, strict=True) if wanted == number):
                state.copy_(stream if update is None else stream.add(update, alpha=spec.residual_scale))

        for part, replay in self._between_aux:
            keep(self._rotary_of_layer[part.start][0], update)
            update = self._run(part, replay, batch, rotations, stream, update)
        assert update is not None
        first.copy_(self._add(stream, update))
        keep(len(spec.layers), None)  # each pipeline stage overwrites it, until the last
        return hidden

    def _run(
        self,
        part: slice,
        replay: Replayer | None,
        batch: Batch,
        rotations: list[Rotation],
        hidden: Tensor,
        pending: Tensor | None,
    ) -> Tensor:
        """Some of this rank's layers, which take and return an update as one layer does."""
        pictured = batch.embedded if self.deepstack else None

        def run() -> Tensor:
            update = pending
            for layer, (number, rotary) in zip(self.layers[part], self._rotary_of_layer[part], strict=True):
                update = layer(hidden, update, batch, rotations[rotary])
                if pictured and number < self.deepstack:
                    rows, features = pictured
                    hidden.index_add_(0, rows, features.split(self.spec.hidden_size, 1)[1 + number])
            assert update is not None
            return update

        inputs = (hidden,) if pending is None else (hidden, pending)
        return run_layers(None if pictured else replay, run, batch, rotations, *inputs)

    def _add(self, hidden: Tensor, update: Tensor) -> Tensor:
        return hidden.add_(update if self.spec.residual_scale == 1 else update.mul_(self.spec.residual_scale))

    def logits(self, hidden: Tensor, spans: Spans = ()) -> Tensor:
        if self.spec.aux_layers:
            hidden = hidden[:, : self.spec.hidden_size].contiguous()
        logits = self.lm_head.logits(self.norm(hidden), spans or self.answers)
        divisor, cap = self.spec.logit_divisor, self.spec.logit_cap
        if cap:
            return logits.div_(divisor * cap).tanh_().mul_(cap)
        return logits if divisor == 1 else logits.div_(divisor)
