"""EAGLE-3 heads: a layer or a few, trained apart from the target on its hidden states at several depths.

The original checkpoints have a Llama config with a few more keys. Those of the speculators library nest it.
"""

from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from polystage.models.batch import Batch, Drafter, TokenModel
from polystage.models.checkpoint.files import CheckpointFiles
from polystage.models.checkpoint.layouts import MISMATCH
from polystage.models.checkpoint.modelslim import described_quantization
from polystage.models.checkpoint.quantization import read_quantization
from polystage.models.checkpoint.source import Source
from polystage.models.checkpoint.tensors import StoredTensor, differ
from polystage.models.checkpoint.weights import Weight
from polystage.models.config import Config
from polystage.models.decoder import Decoder, DecoderLayer, DecoderSpec, new_replayer, run_layers
from polystage.models.drafters.draft_model import own_mesh
from polystage.models.drafters.spec import DrafterSpec
from polystage.models.families import llama, qwen
from polystage.models.layers.attention import Attention, AttentionSpec
from polystage.models.layers.linear import RowParallelLinear
from polystage.models.layers.norm import RMSNorm
from polystage.models.layers.rotary import Rotary
from polystage.models.layers.vocab_embedding import VocabParallelEmbedding
from polystage.models.phases import Spans
from polystage.models.stage import DecoderStage, TokenStage
from polystage.models.stored_weights import StoredWeights
from polystage.models.weight_builder import Parameter, WeightBuilder
from polystage.platforms.errors import PolystageError

_FAMILIES = {"llama": llama.llama, "qwen3": qwen.qwen3}
_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"
# Settings of NVIDIA's trainer, with the values that make a head EAGLE-3.
_FIXED = {
    "use_aux_hidden_state": True,
    "use_input_layernorm_in_first_layer": True,
    "use_last_layernorm": True,
    "use_mtp_layernorm": False,
}
_ROTATION = "global_rotation"


@dataclass(frozen=True)
class HeadSpec:
    decoder: DecoderSpec
    draft_vocab_size: int  # the tokens that it has logits for
    norm_before_residual: bool  # the first layer adds to its normed input
    norm_before_fc: bool  # the target's states go through one norm
    fc_norm: bool  # or each through its own
    norm_output: bool  # the next pass gets its normed output


class _JoinedAttention(Attention):
    def input_weights(self, builder: WeightBuilder, hidden: int, queries: range, keys: range) -> list[Weight]:
        return super().input_weights(builder, 2 * hidden, queries, keys)


class Eagle3Drafter(Drafter):
    """A row is two vectors. They go in as an embedding and a state, and come out as the head's input and a state."""

    capturable = True

    def __init__(
        self,
        head: HeadSpec,
        target: Decoder,
        builder: WeightBuilder,
        shared: tuple[bool, bool],
        unrotate: RowParallelLinear | None,
    ) -> None:
        """``shared`` says whether it uses the target's embedding, and its head. ``unrotate`` undoes QuaRot."""
        spec, hidden, first = head.decoder, head.decoder.hidden_size, head.decoder.layers[0]
        self._head, self._width, self._unrotate = head, target.spec.hidden_size, unrotate
        self.hidden_size, self.vocab_size, self.axes = 2 * hidden, spec.vocab_size, target.axes
        self.context = target.spec.rotary.context  # its own config often has only the length that it was trained at
        self._rotated_embedding = shared[0] and unrotate is not None
        self.embed_tokens = (
            target.embed_tokens
            if shared[0]
            else VocabParallelEmbedding(builder / "embed_tokens", spec.vocab_size, hidden)
        )
        states, eps = len(target.spec.aux_layers), spec.norm_eps
        self.input_norm = RMSNorm(builder / "input_norm", states * self._width, eps) if head.norm_before_fc else None
        self.fc_norm = [RMSNorm(builder / "fc_norm" / n, self._width, eps) for n in range(states * head.fc_norm)]
        self.fc = RowParallelLinear(builder / "fc", hidden, states * self._width)

        layer = builder / "layers" / 0
        assert isinstance(first.mixer, AttentionSpec)
        self.input_layernorm, self.hidden_norm, self.post_attention_layernorm = (
            spec.norm(layer / name) for name in ("input_layernorm", "hidden_norm", "post_attention_layernorm")
        )
        self.self_attn = _JoinedAttention(first.mixer, layer / "self_attn", hidden)
        self.mlp = first.feed_forward.build(layer / "mlp", hidden)
        self.layers = [DecoderLayer(spec, each, builder / "layers" / n) for n, each in enumerate(spec.layers) if n]
        self.norm = spec.norm(builder / "norm")
        self.lm_head = (
            target.lm_head
            if shared[1]
            else VocabParallelEmbedding(builder / "lm_head", head.draft_vocab_size, hidden, head=True)
        )
        mapped = head.draft_vocab_size != spec.vocab_size or builder.find("d2t")
        self.target_ids = _target_ids(builder, head.draft_vocab_size, spec.vocab_size) if mapped else None
        self._rotary = Rotary(spec.rotary, builder.ctx.device)
        self._replay, self._replay_fill = new_replayer(builder.ctx), new_replayer(builder.ctx)

    def condition(self, hidden: Tensor) -> Tensor:
        states = hidden[:, self._width :].contiguous()
        if self._unrotate:
            states = self._unrotate(states.view(-1, self._width)).view(states.shape)
        if self.input_norm:
            states = self.input_norm(states)
        if self.fc_norm:
            each = zip(self.fc_norm, states.split(self._width, 1), strict=True)
            states = torch.cat([norm(state.contiguous()) for norm, state in each], 1)
        return self.fc(states).repeat(1, 2)

    def embed(self, batch: Batch) -> Tensor:
        assert batch.previous is not None
        embedded = self.embed_tokens.embed(batch.tokens)
        if self._unrotate and self._rotated_embedding:
            embedded = self._unrotate(embedded)
        return torch.cat([embedded, batch.previous.chunk(2, 1)[1]], 1)

    def forward(self, batch: Batch, hidden: Tensor) -> Tensor:
        (stream, joined), rotation = self._inputs(hidden), self._rotary(batch.positions[:1])

        def run() -> Tensor:
            update = self.self_attn(joined, batch, rotation)
            update = self.mlp(self.post_attention_layernorm.after_adding(stream, update, 1.0))
            for layer in self.layers:
                update = layer(stream, update, batch, rotation)
            return self.norm.after_adding(stream, update, 1.0)

        output = run_layers(self._replay, run, batch, [rotation], stream, joined)
        return torch.cat([output, output if self._head.norm_output else stream], 1)

    def fill(self, batch: Batch) -> None:
        if self.layers:  # their keys depend on the first feed-forward
            self.forward(batch, self.embed(batch))
            return
        (_, joined), rotation = self._inputs(self.embed(batch)), self._rotary(batch.positions[:1])
        run_layers(self._replay_fill, lambda: self.self_attn(joined, batch, rotation), batch, [rotation], joined)

    def _inputs(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """What the first layer adds to, and what its attention takes."""
        embedded, state = (each.contiguous() for each in hidden.chunk(2, 1))
        normed = self.hidden_norm(state)
        joined = torch.cat([self.input_layernorm(embedded), normed], 1)
        return normed if self._head.norm_before_residual else state, joined

    def logits(self, hidden: Tensor, spans: Spans = ()) -> Tensor:
        assert not spans
        logits = self.lm_head.logits(hidden.chunk(2, 1)[0].contiguous())
        if self.target_ids is None:
            return logits
        return logits.new_full((len(logits), self.vocab_size), -torch.inf).index_copy_(1, self.target_ids, logits)


def _target_ids(builder: WeightBuilder, count: int, limit: int) -> Tensor:
    """Declare the target's id of each of the head's tokens. ``d2t`` says how far that is from its own."""
    stored = builder.checkpoint.integers("d2t", 1, count)
    value = torch.empty(count, dtype=torch.int64, device=builder.ctx.device)

    def load() -> None:
        ids = stored.read()[0] + torch.arange(count)
        if ids.min() < 0 or ids.max() >= limit:
            raise PolystageError(f"The EAGLE-3 head's d2t leads outside the vocabulary of {limit} tokens. {MISMATCH}")
        value.copy_(ids)

    builder.parameters.append(Parameter(value, load, 3 * value.nbytes))
    return value


@dataclass(eq=False)
class _Weights(StoredWeights):
    """A head's tensors, or QuaRot's matrix, under one spelling and in shapes that a builder reads."""

    stem: str = ""  # of its one file, if that is not named as transformers would

    @property
    def files(self) -> tuple[CheckpointFiles, ...]:
        if self.stem:
            return (CheckpointFiles(self.source, stem=self.stem),)
        return (CheckpointFiles.of_transformers(self.source),)

    def _join(self, tables: list[dict[str, StoredTensor]]) -> dict[str, StoredTensor]:
        table = {
            name.removeprefix("model.").replace("midlayer.", "layers.0.").replace(_ROTATION, "rotation.weight"): each
            for name, each in super()._join(tables).items()
        }
        return table | ({"d2t": replace(table["d2t"], shape=(1, *table["d2t"].shape))} if "d2t" in table else {})


@dataclass(eq=False)
class Eagle3(DrafterSpec):
    method: ClassVar[str] = "eagle3"
    weights: _Weights
    head: HeadSpec
    aux_layers: tuple[int, ...]  # as ``DecoderSpec.aux_layers``
    rotation: _Weights | None  # the matrix that QuaRot turned the target's hidden states by

    def assemble(self, stage: TokenStage, target: TokenModel, builder: WeightBuilder) -> Drafter:
        assert isinstance(target, Decoder)
        builder, table, width = own_mesh(builder, self.head.decoder.splits), self.weights.table, target.spec.hidden_size
        unrotate = None
        if self.rotation:
            rotation = replace(builder.unquantized, checkpoint=self.rotation.checkpoint())
            unrotate = RowParallelLinear(rotation / "rotation", width, width)
        # Until its tensors are known, it is planned with tables of its own.
        shared = False, False
        if table is not None and self.head.decoder.hidden_size == width:
            whole = self.head.draft_vocab_size == stage.vocab_size and not self.rotation
            original = (stage.table or {}).get(target.embed_tokens.name)
            shared = _is_copy(table.get("embed_tokens.weight"), original), whole and not builder.find("lm_head")
        return Eagle3Drafter(self.head, target, builder, shared, unrotate)

    def unused(self, stage: TokenStage) -> tuple[str, ...]:
        return r"^t2d$", r"^embed_tokens\.weight$"

    def fetch(self) -> None:
        super().fetch()
        if self.rotation:
            self.rotation.fetch()


def _is_copy(mine: StoredTensor | None, theirs: StoredTensor | None) -> bool:
    """Or absent. One that cannot be compared yet counts as its own."""
    return not mine or bool(theirs and mine.path.exists() and theirs.path.exists() and not differ(mine, theirs))


def is_eagle3(config: Config) -> bool:
    named = any("eagle3" in each.lower() for each in config.items("architectures", str))
    return named or "speculators_model_type" in config or "draft_vocab_size" in config


def open_eagle3(stage: TokenStage, source: Source, config: Config) -> Eagle3:
    if not isinstance(stage, DecoderStage) or type(stage.spec) is not DecoderSpec:
        raise PolystageError(
            f"polystage cannot give an EAGLE-3 head the hidden states of {stage.source.name}. "
            "Give --speculative-config another method."
        )
    config.choice("speculators_model_type", "eagle3")
    nested, extra = "speculators_model_type" in config, config.section("eagle_config")
    layers = config.section("transformer_layer_config") if nested else config
    decoder = _FAMILIES[layers.choice("model_type", *_FAMILIES)](layers)
    for key, value in _FIXED.items():
        extra.expect(key, value)
    target, remedy = stage.spec, f"Give a head that was trained for {stage.source.name}"
    if (width := config.count("target_hidden_size", decoder.hidden_size)) != target.hidden_size:
        raise PolystageError(f"{source.name} takes hidden states of {width}, not {target.hidden_size}. {remedy}.")
    if decoder.vocab_size != target.vocab_size:
        raise PolystageError(f"{source.name} has {decoder.vocab_size} tokens, not {target.vocab_size}. {remedy}.")
    count = len(target.layers)
    # SpecForge and NVIDIA's trainer, which write ``eagle_config``, name the layers whose outputs they take.
    after = [each + 1 for each in extra.items(_LAYER_IDS, int)]
    aux = config.items(_LAYER_IDS, int) or after or [2, count // 2, count - 3]
    if not all(0 <= each <= count for each in aux):
        raise PolystageError(f"{source.name} takes the inputs of layers {aux}, but there are {count}. {remedy}.")
    head = HeadSpec(
        decoder,
        config.count("draft_vocab_size", decoder.vocab_size),
        config.flag("norm_before_residual", nested),
        config.flag("norm_before_fc", extra.flag("norm_before_fc")),
        config.flag("fc_norm"),
        config.flag("norm_output"),
    )
    weights = _Weights(
        "drafter", source, config.dtype if config.dtype_name else layers.dtype, read_quantization(config)
    )
    if not layers.values.get("use_sliding_window", True):  # a Qwen2.5 head's Llama config has a window that is off
        layers.get("sliding_window")
    layers.refuse_unread()
    return Eagle3(weights, head, tuple(sorted(aux)), _rotation(stage.source))


def _rotation(target: Source) -> _Weights | None:
    """The file that a ModelSlim export names for it."""
    config = Config(described_quantization(target))
    for key in ("quantization_config", "description", "optional", "quarot", "rotation_map"):
        config = config.section(key)
    if _ROTATION not in config:
        return None
    folder, _, file = str(config.get(_ROTATION)).rpartition("/")
    source = target.within(folder) if folder else target
    return _Weights("rotation", source, torch.float32, None, file.removesuffix(".safetensors"))
