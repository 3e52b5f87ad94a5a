"""Drama 3's token stage: Qwen3.5 predicts each position's main token, and the code predictor then its codes."""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from polystage.models.batch import Batch, Draw, TokenModel
from polystage.models.checkpoint.quantization import read_quantization
from polystage.models.checkpoint.source import Source
from polystage.models.config import Config
from polystage.models.decoder import Decoder, DecoderSpec
from polystage.models.families import qwen3_5
from polystage.models.families.drama.code_predictor import (
    CodePredictor,
    CodePredictorSpec,
    declare_table,
    read_code_predictor,
)
from polystage.models.families.drama.token_layout import TokenLayout
from polystage.models.layers.attention import AttentionSpec
from polystage.models.stage import DecoderStage
from polystage.models.weight_builder import WeightBuilder
from polystage.platforms.errors import PolystageError

_RESIDUAL_CODES = 1024  # in each of the published codec's codebooks but the first


@dataclass(eq=False)
class DramaStage(DecoderStage):
    predictor: CodePredictorSpec
    rows: TokenLayout

    def assemble(self, builder: WeightBuilder) -> TokenModel:
        return Drama(self.spec, self.predictor, self.rows, builder)


def read_stage(source: Source, config: Config, codebook_sizes: Sequence[int] | None = None) -> DramaStage:
    """``codebook_sizes`` are the codec's, first to last. No code beyond them is drawn."""
    config.expect("fish_schema_version", 1)
    config.expect("audio_encoder_config", None)
    spec = qwen3_5.nested(qwen3_5.moe)(config)
    attention = next((each.mixer for each in spec.layers if isinstance(each.mixer, AttentionSpec)), None)
    if attention is None:
        raise config.section("text_config").refuse("layer_types", "this family needs a layer of full_attention")
    predictor = read_code_predictor(
        config.section("audio_decoder_config"), spec.hidden_size, attention, spec.rotary.context
    )
    rows = _read_rows(config, spec.vocab_size, predictor, codebook_sizes)
    return DramaStage(
        "language",
        source,
        config.dtype,
        read_quantization(config),
        dataclasses.replace(spec, answers=rows.answers, unused=()),
        predictor,
        rows,
        dtypes=("bfloat16", "float32"),  # the residual stream and the predictor's MLPs overflow float16
    )


def _read_rows(
    config: Config, vocab_size: int, predictor: CodePredictorSpec, sizes: Sequence[int] | None
) -> TokenLayout:
    audio = range(config.count("semantic_start_token_id"), config.count("semantic_end_token_id") + 1)
    if not 0 < len(audio) <= predictor.entries or audio.stop > vocab_size:
        raise config.refuse(
            "semantic_end_token_id", f"must end a run of at most {predictor.entries} ids in the vocabulary"
        )
    end = config.count("eos_token_id", least=0)
    if end in audio or end >= vocab_size:
        raise config.refuse("eos_token_id", "must be in the vocabulary, and not a semantic id")
    sizes = sizes or [len(audio)] + [_RESIDUAL_CODES] * (predictor.codebooks - 1)
    if len(sizes) != predictor.codebooks:
        raise PolystageError(
            f"The codec has {len(sizes)} codebooks, but the model predicts {predictor.codebooks}. Use its own codec."
        )
    return TokenLayout(audio, end, (min(sizes[0], len(audio)), *(min(size, predictor.entries) for size in sizes[1:])))


class Drama(Decoder):
    """The code predictor is on the first pipeline stage, with the LM head, since that is where sampling runs."""

    def __init__(
        self, spec: DecoderSpec, predictor: CodePredictorSpec, rows: TokenLayout, builder: WeightBuilder
    ) -> None:
        super().__init__(spec, builder)
        self.code_width, self.code_values = predictor.codebooks, predictor.entries
        self.shares_prefixes = False  # the predictor's KV cache depends on the next position
        self._audio = rows.audio
        if builder.ctx.mesh.first:
            table = builder / "audio_decoder" / "codebook_embeddings"
            self.codebook_embeddings = declare_table(table, predictor.codebooks * predictor.entries, spec.hidden_size)
            self.predictor = CodePredictor(predictor, builder, rows.sizes)
            self._offsets = (torch.arange(predictor.codebooks) * predictor.entries)[:, None].to(builder.ctx.device)

    def embed(self, batch: Batch) -> Tensor:
        words = super().embed(batch)
        both = (words + self._embed_codes(batch, slice(1, 2))) * 0.5**0.5
        return torch.where(self._is_text(batch.tokens), words, both)

    def codes(self, batch: Batch, hidden: Tensor, sampled: Tensor, tokens: Tensor, draw: Draw) -> Tensor:
        assert batch.following is not None
        coming = batch.following.T.clone(memory_format=torch.contiguous_format)
        if len(sampled):
            coming[0].index_copy_(0, sampled, tokens)
        text = self._is_text(coming[0])
        coming[1] = (coming[0] - self._audio.start).masked_fill_(text[:, 0], 0)
        detail = self._embed_codes(batch, slice(2, None)).masked_fill_(self._is_text(batch.tokens), 0)
        self.predictor(batch, self.norm(hidden), detail, coming[1:], text, sampled, draw)
        return coming[1:].T.masked_fill(text, 0).index_select(0, sampled)

    def _is_text(self, tokens: Tensor) -> Tensor:
        return ((tokens < self._audio.start) | (tokens >= self._audio.stop))[:, None]

    def _embed_codes(self, batch: Batch, codebooks: slice) -> Tensor:
        """The sum of their embeddings, taken in order so that a row's bits do not depend on its batch."""
        assert batch.codes is not None
        entries = batch.codes.T[codebooks] + self._offsets[codebooks]
        found = self.codebook_embeddings.lookup(entries.flatten()).view(*entries.shape, -1)
        return functools.reduce(torch.add, found.float().unbind()).to(found.dtype)
