"""DeepSeek V4's decoder, whose layers are joined by hyper-connections. The names are those of DeepSeek's own files."""

from dataclasses import dataclass

from torch import Tensor

from polystage.models.batch import Batch, TokenModel
from polystage.models.decoder import DecoderSpec, LayerSpec
from polystage.models.layers.feed_forward import Experts, ExpertsSpec
from polystage.models.layers.hyper_connections import HyperConnection, StreamReader, StreamsSpec
from polystage.models.layers.rotary import Rotary
from polystage.models.layers.vocab_embedding import VocabParallelEmbedding
from polystage.models.phases import Spans
from polystage.models.weight_builder import WeightBuilder
from polystage.platforms.reference.rowwise import Rotation


@dataclass(frozen=True, kw_only=True)
class V4Spec(DecoderSpec):
    streams: StreamsSpec


class _Experts(Experts):
    """Scores are the root of a softplus. A layer without a choice bias looks its experts up by token."""

    def __init__(self, spec: ExpertsSpec, builder: WeightBuilder, hidden: int, vocab_size: int) -> None:
        super().__init__(spec, builder, hidden)
        if not spec.choice_bias:
            self.tid2eid = builder.indices("gate.tid2eid", spec.experts, vocab_size, spec.top_k)
            self.experts.dispatcher.distinct = False  # nothing keeps the table from naming an expert twice

    def for_tokens(self, x: Tensor, tokens: Tensor) -> Tensor:
        logits = self.gate(x.float())
        # Unlike torch's softplus, these give a value the same bits wherever it lies in the batch.
        scores = logits.abs().neg_().exp_().log1p_().add_(logits.relu()).sqrt_()
        if self.choice_bias is None:
            ids = self.tid2eid[tokens]
        else:
            ids = (scores + self.choice_bias).topk(self._spec.top_k).indices
        weights = scores.gather(1, ids)
        return self.mix(x, ids, weights / (weights.sum(1, keepdim=True) + 1e-20) * self._spec.scoring.scale)


class V4Layer:
    def __init__(self, spec: V4Spec, layer: LayerSpec, builder: WeightBuilder) -> None:
        assert isinstance(layer.feed_forward, ExpertsSpec)
        hidden, self.rotary = spec.hidden_size, layer.rotary or spec.rotary
        self.hc_attn, self.hc_ffn = (
            HyperConnection(spec.streams, builder, each, hidden) for each in ("hc_attn", "hc_ffn")
        )
        self.attn_norm, self.ffn_norm = spec.norm(builder / "attn_norm"), spec.norm(builder / "ffn_norm")
        self.attn = layer.mixer.build(builder, hidden)
        self.ffn = _Experts(layer.feed_forward, builder / "ffn", hidden, spec.vocab_size)

    def __call__(self, streams: Tensor, batch: Batch, rotation: Rotation) -> Tensor:
        streams = self.hc_attn(streams, lambda x: self.attn(self.attn_norm(x), batch, rotation))
        return self.hc_ffn(streams, lambda x: self.ffn.for_tokens(self.ffn_norm(x), batch.tokens))


class V4Decoder(TokenModel):
    """To the engine, and between pipeline stages, a row's streams are one hidden vector."""

    def __init__(self, spec: V4Spec, builder: WeightBuilder) -> None:
        mesh, hidden = builder.ctx.mesh, spec.hidden_size
        self.spec, self._shape = spec, (spec.streams.count, hidden)
        self.hidden_size, self.vocab_size = spec.streams.count * hidden, spec.vocab_size
        if mesh.first:
            self.embed_tokens = VocabParallelEmbedding(builder / "embed", spec.vocab_size, hidden)
            self.hc_head = StreamReader(spec.streams, builder, "hc_head", hidden)
            self.norm = spec.norm(builder / "norm")
            self.lm_head = VocabParallelEmbedding(builder / "head", spec.vocab_size, hidden, head=True)
        mine = range(len(spec.layers)) if mesh.layers is None else mesh.layers
        self.layers = [V4Layer(spec, spec.layers[number], builder / "layers" / number) for number in mine]
        self._rotaries = {each.rotary: Rotary(each.rotary, builder.ctx.device) for each in self.layers}

    def embed(self, batch: Batch) -> Tensor:
        return self.embed_tokens.embed(batch.tokens).repeat(1, self._shape[0])

    def forward(self, batch: Batch, hidden: Tensor) -> Tensor:
        rotations = {spec: rotary(batch.positions) for spec, rotary in self._rotaries.items()}
        streams = hidden.unflatten(1, self._shape)
        for layer in self.layers:
            streams = layer(streams, batch, rotations[layer.rotary])
        return streams.flatten(1)

    def logits(self, hidden: Tensor, spans: Spans = ()) -> Tensor:
        return self.lm_head.logits(self.norm(self.hc_head.read(hidden.unflatten(1, self._shape))[0]), spans)
