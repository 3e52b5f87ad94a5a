"""DeepSeek V4's MTP layer, which takes all of the target's streams before they are summed."""

from torch import Tensor

from polystage.models.batch import Batch, Drafter
from polystage.models.decoder import MtpSpec
from polystage.models.families.deepseek_v4.decoder import V4Decoder, V4Layer
from polystage.models.layers.hyper_connections import StreamReader
from polystage.models.layers.linear import RowParallelLinear
from polystage.models.layers.rotary import Rotary
from polystage.models.layers.vocab_embedding import VocabParallelEmbedding
from polystage.models.phases import Spans
from polystage.models.weight_builder import WeightBuilder


class V4Mtp(Drafter):
    has_experts = True

    def __init__(
        self,
        names: MtpSpec,
        target: V4Decoder,
        embedding: VocabParallelEmbedding,
        head: VocabParallelEmbedding,
        builder: WeightBuilder,
    ) -> None:
        spec, hidden, block = target.spec, target.spec.hidden_size, builder / names.block
        self._shape = spec.streams.count, hidden
        self.hidden_size, self.vocab_size, self.context = target.hidden_size, spec.vocab_size, spec.rotary.context
        self.embed_tokens, self.head = embedding, head
        self.enorm, self.hnorm = spec.norm(builder / names.enorm), spec.norm(builder / names.hnorm)
        self.e_proj, self.h_proj = (RowParallelLinear(block / each, hidden, hidden) for each in ("e_proj", "h_proj"))
        self.layer = V4Layer(spec, names.layer, block)
        self.hc_head = StreamReader(spec.streams, block, "hc_head", hidden)
        self.norm = spec.norm(block / "norm")
        self._rotary = Rotary(self.layer.rotary, builder.ctx.device)

    def condition(self, hidden: Tensor) -> Tensor:
        return hidden

    def embed(self, batch: Batch) -> Tensor:
        assert batch.previous is not None
        streams = self.h_proj(self.hnorm(batch.previous.reshape(-1, self._shape[1]))).view(-1, *self._shape)
        return streams.add_(self.e_proj(self.enorm(self.embed_tokens.embed(batch.tokens)))[:, None]).flatten(1)

    def forward(self, batch: Batch, hidden: Tensor) -> Tensor:
        return self.layer(hidden.unflatten(1, self._shape), batch, self._rotary(batch.positions)).flatten(1)

    def fill(self, batch: Batch) -> None:
        x, _ = self.layer.hc_attn.read(self.embed(batch).unflatten(1, self._shape))
        self.layer.attn(self.layer.attn_norm(x), batch, self._rotary(batch.positions))

    def logits(self, hidden: Tensor, spans: Spans = ()) -> Tensor:
        return self.head.logits(self.norm(self.hc_head.read(hidden.unflatten(1, self._shape))[0]), spans)
