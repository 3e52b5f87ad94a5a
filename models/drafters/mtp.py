"""Multi-token prediction (MTP): one more layer, published with a model, that looks a token further ahead.

Of a model with several, the first is used for every draft token.
"""

import re
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from polystage.models.batch import Batch, Drafter, TokenModel
from polystage.models.checkpoint.files import CheckpointFiles
from polystage.models.checkpoint.modelslim import described_quantization
from polystage.models.checkpoint.quantization import read_quantization
from polystage.models.checkpoint.source import Source
from polystage.models.checkpoint.tensors import differ
from polystage.models.config import Config
from polystage.models.decoder import Decoder, DecoderLayer, MtpSpec, new_replayer, run_layers
from polystage.models.drafters.spec import DrafterOrigin, DrafterSpec
from polystage.models.families.deepseek_v4.decoder import V4Decoder
from polystage.models.families.deepseek_v4.mtp import V4Mtp
from polystage.models.layers.feed_forward import ExpertsSpec
from polystage.models.layers.linear import RowParallelLinear
from polystage.models.layers.rotary import Rotary
from polystage.models.layers.vocab_embedding import VocabParallelEmbedding
from polystage.models.phases import Spans
from polystage.models.stage import DecoderStage, TokenStage
from polystage.models.stored_weights import StoredWeights
from polystage.models.weight_builder import WeightBuilder
from polystage.platforms.errors import PolystageError

_SUBFOLDER = "mtp"  # where ERNIE's Paddle checkpoints have it
_OTHER_METHODS = "Give --speculative-config another method, or a checkpoint that has one."


class MtpDrafter(Drafter):
    """It takes the target's normed output, and gives its own normed output to the next pass."""

    capturable = True

    def __init__(
        self,
        names: MtpSpec,
        target: Decoder,
        embedding: VocabParallelEmbedding,
        head: VocabParallelEmbedding,
        builder: WeightBuilder,
    ) -> None:
        spec, hidden = target.spec, target.spec.hidden_size
        self.hidden_size, self.vocab_size = hidden, spec.vocab_size
        self.axes, self.context = target.axes, spec.rotary.context
        self.has_experts = isinstance(names.layer.feed_forward, ExpertsSpec)
        self.embed_tokens, self.head, self._target_norm = embedding, head, target.norm
        # QuaRot folds the target's last norm into its head. ModelSlim's ``rot`` puts it back for this layer.
        self.rot = RowParallelLinear(builder / "rot", hidden, hidden) if builder.find("rot") else None
        self.enorm, self.hnorm = spec.norm(builder / names.enorm), spec.norm(builder / names.hnorm)
        self.eh_proj = RowParallelLinear(builder / names.eh_proj, hidden, 2 * hidden)
        self.layer = DecoderLayer(spec, names.layer, builder / names.block)
        self.norm = spec.norm(builder / names.norm) if names.norm else target.norm
        self._rotary = Rotary(spec.rotary, builder.ctx.device)
        self._replay, self._replay_fill = new_replayer(builder.ctx), new_replayer(builder.ctx)

    def condition(self, hidden: Tensor) -> Tensor:
        return self._target_norm(hidden)

    def embed(self, batch: Batch) -> Tensor:
        assert batch.previous is not None
        previous = self.rot(batch.previous) if self.rot else batch.previous
        return self.eh_proj(torch.cat([self.enorm(self.embed_tokens.embed(batch.tokens)), self.hnorm(previous)], 1))

    def forward(self, batch: Batch, hidden: Tensor) -> Tensor:
        rotation = self._rotary(batch.positions)

        def run() -> Tensor:
            return self.norm.after_adding(hidden, self.layer(hidden, None, batch, rotation), 1.0)

        return hidden.copy_(run_layers(self._replay, run, batch, [rotation], hidden))

    def fill(self, batch: Batch) -> None:
        x, rotation = self.layer.input_layernorm(self.embed(batch)), self._rotary(batch.positions)
        run_layers(self._replay_fill, lambda: self.layer.mixer(x, batch, rotation), batch, [rotation], x)

    def logits(self, hidden: Tensor, spans: Spans = ()) -> Tensor:
        return self.head.logits(hidden, spans)


@dataclass(eq=False)
class _MtpWeights(StoredWeights):
    """An MTP layer in files of its own, under the names that it would have in the target's."""

    paddle_prefix: str | None

    @property
    def transposed(self) -> bool:
        return any(name.startswith(f"{self.paddle_prefix}.") for name in self.table or ())


@dataclass(eq=False)
class Mtp(DrafterSpec):
    method: ClassVar[str] = "mtp"
    weights: _MtpWeights | None = None

    @property
    def origin(self) -> DrafterOrigin:
        return (self.method, None, None) if self.weights and self.weights.source.subfolder else super().origin

    def assemble(self, stage: TokenStage, target: TokenModel, builder: WeightBuilder) -> Drafter:
        assert isinstance(stage, DecoderStage) and isinstance(target, Decoder | V4Decoder)
        names, files = self._names(stage), self.weights or stage
        if files.table is not None and not builder.find(names.enorm):
            raise PolystageError(f"{files.source.name} has no MTP layer: {names.enorm} is missing. {_OTHER_METHODS}")

        def table(copy: str | None, shared: VocabParallelEmbedding, head: bool) -> VocabParallelEmbedding:
            if not (copy and _is_its_own(stage, files, f"{copy}.weight", shared.name)):
                return shared
            return VocabParallelEmbedding(builder / copy, stage.vocab_size, stage.spec.hidden_size, head)

        tables = table(names.embedding, target.embed_tokens, False), table(names.head, target.lm_head, True)
        if isinstance(target, V4Decoder):
            return V4Mtp(names, target, *tables, builder)
        return MtpDrafter(names, target, *tables, builder)

    def unused(self, stage: TokenStage) -> tuple[str, ...]:
        """All but the tensors of its layer, and among those the copies of the embedding and the head."""
        assert isinstance(stage, DecoderStage)
        names = self._names(stage)
        copies = (rf"^{re.escape(each)}\." for each in (names.embedding, names.head) if each)
        return rf"^(?!{re.escape(names.block)}\.)", *copies

    def _names(self, stage: DecoderStage) -> MtpSpec:
        spec = stage.spec
        assert spec.mtp
        if self.weights and spec.paddle_prefix:
            return spec.mtp.under(spec.paddle_prefix if self.weights.transposed else spec.prefix)
        return spec.mtp.under(stage.prefix)


def _is_its_own(stage: TokenStage, files: StoredWeights, copy: str, original: str) -> bool:
    """Whether the layer's copy of a table is not the target's: QuaRot folds another norm into each head.

    A plan is made before a hub model's values are here, so there it goes by the quantiser.
    """
    mine, theirs = (files.table or {}).get(copy), (stage.table or {}).get(original)
    if mine is None:
        return False
    if theirs is None or stage.source.revision or files.source.revision:
        return bool(files.quantization and files.quantization.named)
    return differ(mine, theirs)


def open_mtp(stage: TokenStage, source: Source | None) -> Mtp:
    """``source`` has the layer's tensors, if they are not with the target's."""
    if not isinstance(stage, DecoderStage) or stage.spec.mtp is None:
        raise PolystageError(f"{stage.source.name} has no MTP layer that polystage can run. {_OTHER_METHODS}")
    if source is None or source.name == stage.source.name:
        apart = stage.source.within(_SUBFOLDER)
        enorm = f"{stage.spec.mtp.under('').enorm}.weight"
        if not apart.folder.is_dir() or any(name.endswith(enorm) for name in CheckpointFiles(stage.source).names()):
            return Mtp()
        source = apart
    config = Config((source.json("config.json") or {}) | described_quantization(source))
    dtype = config.dtype if config.dtype_name else stage.declared_dtype
    quantization = read_quantization(config) if config.values else stage.quantization
    return Mtp(_MtpWeights("drafter", source, dtype, quantization, stage.spec.paddle_prefix))
