"""The decoder-only transformer that all families share. A family gives a spec, and this builds a rank's shard."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from polystage.models.batch import Batch, TokenModel
from polystage.models.layers.feed_forward import DenseSpec, ExpertsSpec
from polystage.models.layers.gated_delta import DeltaSpec
from polystage.models.layers.norm import RMSNorm
from polystage.models.layers.rotary import Rotary, RotarySpec
from polystage.models.layers.vocab_embedding import VocabParallelEmbedding
from polystage.models.phases import Spans
from polystage.models.weight_builder import WeightBuilder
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


@dataclass(frozen=True)
class NormNames:
    """What the checkpoint calls a layer's norms. Those of the outputs exist only with ``normed_updates``."""

    mixer_input: str = "input_layernorm"
    mixer_output: str = "post_self_attn_layernorm"
    mlp_input: str = "post_attention_layernorm"
    mlp_output: str = "post_mlp_layernorm"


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

    @property
    def experts(self) -> ExpertsSpec | None:
        return next((each.feed_forward for each in self.layers if isinstance(each.feed_forward, ExpertsSpec)), None)

    def norm(self, builder: WeightBuilder) -> RMSNorm:
        return RMSNorm(builder, self.hidden_size, self.norm_eps, self.centered_norms)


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
    """The first pipeline stage holds the embedding and the LM head, so tied weights exist once and rank 0 samples."""

    def __init__(self, spec: DecoderSpec, builder: WeightBuilder) -> None:
        self._spec = spec
        self.axes = max(1, len(spec.rotary.sections))
        self.hidden_size, self.vocab_size, self.answers = spec.hidden_size, spec.vocab_size, spec.answers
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
        replayer = builder.ctx.kernels.replayer
        self._replay = replayer() if replayer and mesh.tensor.replayable and not self.recurrent else None

    def embed(self, batch: Batch) -> Tensor:
        hidden = self.embed_tokens.embed(batch.tokens)
        if batch.embedded is not None:
            rows, features = batch.embedded
            hidden.index_copy_(0, rows, features[:, : self.hidden_size])
        return hidden if self._spec.embedding_scale == 1 else hidden.mul_(self._spec.embedding_scale)

    def forward(self, batch: Batch, hidden: Tensor) -> Tensor:
        rotations = [rotary(batch.positions) for rotary in self.rotaries]
        pictured = batch.embedded if self.deepstack else None

        def run() -> Tensor:
            update = None
            for layer, (number, rotary) in zip(self.layers, self._rotary_of_layer, strict=True):
                update = layer(hidden, update, batch, rotations[rotary])
                if pictured and number < self.deepstack:
                    rows, features = pictured
                    hidden.index_add_(0, rows, features.split(self.hidden_size, 1)[1 + number])
            assert update is not None
            return update

        angles = (part for each in rotations for part in (each.cos, each.sin))
        replay = None if pictured else self._replay
        update = replay(run, batch.states, (hidden, *angles, *batch.index_fields)) if replay else run()
        return hidden.add_(update if self._spec.residual_scale == 1 else update.mul_(self._spec.residual_scale))

    def logits(self, hidden: Tensor, spans: Spans = ()) -> Tensor:
        logits = self.lm_head.logits(self.norm(hidden), spans or self.answers)
        divisor, cap = self._spec.logit_divisor, self._spec.logit_cap
        if cap:
            return logits.div_(divisor * cap).tanh_().mul_(cap)
        return logits if divisor == 1 else logits.div_(divisor)
