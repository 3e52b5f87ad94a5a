"""The code predictor: layers that attend across time, each conditioned on one code of the next position.

Its tables, its heads and the projections that join their inputs are small, and every rank holds them whole. Splitting
them would add some thirty collectives to each frame.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from polystage.models.batch import Batch, Draw
from polystage.models.checkpoint.weights import Weight
from polystage.models.config import Config
from polystage.models.layers.attention import Attention, AttentionSpec
from polystage.models.layers.feed_forward import Dense, DenseSpec
from polystage.models.layers.heads import channels
from polystage.models.layers.norm import RMSNorm
from polystage.models.layers.rotary import Rotary, RotarySpec, plain_frequencies
from polystage.models.weight_builder import WeightBuilder
from polystage.platforms.reference.matrix import Matrix
from polystage.platforms.reference.rowwise import Rotation

# Settings of Fish's implementation, with the values that the published model has.
_FIXED = {
    "attention_o_bias": False,
    "attention_output_gate": True,
    "attention_qkv_bias": False,
    "audio_embed_dim": None,
    "decoder_type": "codebook_mtp_shared",
    "layernorm_zero_centered_gamma": True,
    "mtp_spec": {"attention_variant": "full_attention"},
    "mtp_use_swa": False,
    "num_experts": 1,
    "use_moe": False,
    "vq_backbone_codebooks": 1,
    "vq_feature_placement": "backbone_partial",
    "vq_feature_scope": "all_vq",
    "window_attn_skip_freq": None,
    "window_rotary_base": None,
    "window_size": None,
}


@dataclass(frozen=True)
class CodePredictorSpec:
    hidden_size: int
    norm_eps: float
    attention: AttentionSpec
    feed_forward: DenseSpec
    rotary: RotarySpec
    shared_layers: int  # conditioned on the first code. One more follows for each later codebook, and predicts it
    codebooks: int
    entries: int  # of each table and head


def read_code_predictor(config: Config, hidden: int, heads: AttentionSpec, context: int) -> CodePredictorSpec:
    """It must have the backbone's ``heads``, so that whatever splits one splits the other."""
    sizes = {"dim": hidden, "text_dim": hidden, "n_head": heads.heads, "n_local_heads": heads.kv_heads}
    for key, value in (_FIXED | sizes).items():
        config.expect(key, value)
    config.get("attention_qk_norm")  # the published config says false, yet Fish applies the norms that it ships
    eps, size = config.number("norm_eps"), config.count("head_dim")
    turning = int(size * config.number("rotary_percent"))
    if turning % 2 or not 0 < turning <= size:
        raise config.refuse("rotary_percent", f"must give an even number of a head's {size} channels")
    frequencies = tuple(plain_frequencies(config.number("rope_base"), turning).tolist())
    spec = CodePredictorSpec(
        hidden_size=hidden,
        norm_eps=eps,
        attention=AttentionSpec(
            heads.heads, heads.kv_heads, size, size**-0.5, qk_norm_eps=eps, centered_norms=True, gated=True
        ),
        feed_forward=DenseSpec(config.count("intermediate_size")),
        rotary=RotarySpec(frequencies, context, interleaved=config.flag("rotary_interleaved", True)),
        shared_layers=config.count("shared_enrichment_layers"),
        codebooks=config.count("num_codebooks", least=3),
        entries=config.count("vocab_size"),
    )
    config.refuse_unread()
    return spec


def declare_table(builder: WeightBuilder, rows: int, hidden: int) -> Matrix:
    return builder.matrix(builder.weight("weight", rows, hidden), weights="expanded")


class _Attention(Attention):
    output_name = "wo"

    def input_weights(self, builder: WeightBuilder, hidden: int, queries: range, keys: range) -> list[Weight]:
        """``wqkv`` has all the queries, all the gates, the keys and the values."""
        size = self._spec.head_size
        wide, narrow = self._spec.heads * size, self._spec.kv_heads * size
        whole = builder.linear("wqkv", 2 * (wide + narrow), hidden)
        parts = (queries, 0), (keys, 2 * wide), (keys, 2 * wide + narrow), (queries, wide)
        return [whole.narrow(rows=channels(heads, size, offset)) for heads, offset in parts]


class _Layer:
    def __init__(self, spec: CodePredictorSpec, builder: WeightBuilder, table: str) -> None:
        hidden, inner = spec.hidden_size, builder / "transformer_layer"

        def norm(builder: WeightBuilder) -> RMSNorm:
            return RMSNorm(builder, hidden, spec.norm_eps, centered=True)

        self.embedding = declare_table(builder / table, spec.entries, hidden)
        self.enorm, self.hnorm = norm(builder / "enorm"), norm(builder / "hnorm")
        self.eh_proj = builder.matrix(builder.linear("eh_proj", hidden, 2 * hidden))
        self.attention_norm, self.ffn_norm = norm(inner / "attention_norm"), norm(inner / "ffn_norm")
        self.attention = _Attention(spec.attention, inner / "attention", hidden)
        self.feed_forward = Dense(spec.feed_forward, inner / "feed_forward", hidden, names=("w1", "w3", "w2"))
        self.final_layernorm = norm(builder / "final_layernorm")

    def __call__(self, hidden: Tensor, told: Tensor, batch: Batch, rotation: Rotation) -> Tensor:
        stream = self.eh_proj(torch.cat([self.enorm(told), self.hnorm(hidden)], 1))
        update = self.attention(self.attention_norm(stream), batch, rotation)
        update = self.feed_forward(self.ffn_norm.after_adding(stream, update, 1.0))
        return self.final_layernorm.after_adding(stream, update, 1.0)


class CodePredictor:
    def __init__(self, spec: CodePredictorSpec, builder: WeightBuilder, sizes: tuple[int, ...]) -> None:
        """``sizes`` counts each codebook's valid codes. The heads hold no others."""
        shared, residual = builder / "audio_decoder_mtp_shared", builder / "audio_decoder_mtp"
        self.shared = [_Layer(spec, shared / "layers" / n, "semantic_embedding") for n in range(spec.shared_layers)]
        self.residual = [_Layer(spec, residual / "layers" / n, "codebook_embedding") for n in range(len(sizes) - 1)]
        heads = (residual.linear(f"heads.{n}", spec.entries, spec.hidden_size) for n in range(len(sizes) - 1))
        self.heads = [
            builder.matrix(head.narrow(rows=range(size)), weights="expanded")
            for head, size in zip(heads, sizes[1:], strict=True)
        ]
        self.rotary = Rotary(spec.rotary, builder.ctx.device)

    def __call__(
        self, batch: Batch, hidden: Tensor, detail: Tensor, coming: Tensor, text: Tensor, sampled: Tensor, draw: Draw
    ) -> None:
        """Pass over every row of a step, known and sampled alike, and complete ``coming`` for the ``sampled`` ones.

        ``coming`` is [codebooks, rows]: the codes of each row's successor. ``text``, [rows, 1], marks the successors
        that have none. ``detail`` is the embedding of the codes of a row itself that the backbone did not see.
        """
        rotation = self.rotary(batch.positions)
        for number, layer in enumerate(self.shared):
            told = layer.embedding.lookup(coming[0]).masked_fill_(text, 0)
            hidden = layer(hidden, told if number else told.add_(detail), batch, rotation)
        for number, (layer, head) in enumerate(zip(self.residual, self.heads, strict=True)):
            hidden = layer(hidden, layer.embedding.lookup(coming[number]).masked_fill_(text, 0), batch, rotation)
            if len(sampled):
                coming[number + 1].index_copy_(0, sampled, draw(head(hidden.index_select(0, sampled)).float(), number))
