"""A tokenizer that is a SentencePiece model and a few added tokens, for checkpoints that ship theirs as code."""

import itertools
from typing import Any

from sentencepiece import SentencePieceProcessor
from tokenizers import Tokenizer, decoders, models, normalizers
from transformers import PreTrainedTokenizer


class SentencePieces(PreTrainedTokenizer):
    """transformers reads the added tokens and the template. The text between them goes to SentencePiece as it is."""

    vocab_files_names = {"vocab_file": "tokenizer.model"}  # noqa: RUF012

    def __init__(self, vocab_file: str, add_bos_token: bool = False, **settings: Any) -> None:
        self._pieces = SentencePieceProcessor(model_file=vocab_file)
        self._opens = add_bos_token
        super().__init__(**settings)

    @property
    def vocab_size(self) -> int:
        return self._pieces.get_piece_size()

    @property
    def backend_tokenizer(self) -> Tokenizer:
        """One with the same tokens, for grammars. It may cut a text differently."""
        pieces = [(self._pieces.id_to_piece(each), self._pieces.get_score(each)) for each in range(self.vocab_size)]
        added = self._added_tokens_decoder
        pieces += [
            (str(added.get(each, f"<unused {each}>")), 0.0) for each in range(len(pieces), max(added, default=0) + 1)
        ]
        core = Tokenizer(models.Unigram(pieces, self._pieces.unk_id(), byte_fallback=True))
        core.normalizer = normalizers.Replace(" ", "\u2581")
        core.decoder = decoders.Sequence([decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse()])
        silent = (self._pieces.is_control, self._pieces.is_unknown, self._pieces.is_unused)
        unspoken = [name for at, (name, _) in enumerate(pieces) if at >= self.vocab_size or any(f(at) for f in silent)]
        core.add_special_tokens([name for name in unspoken if name not in self.added_tokens_encoder])
        core.add_tokens(list(added.values()))
        return core

    def get_vocab(self) -> dict[str, int]:
        return {self._pieces.id_to_piece(token): token for token in range(self.vocab_size)} | self.added_tokens_encoder

    def build_inputs_with_special_tokens(self, token_ids_0: list[int], token_ids_1: Any = None) -> list[int]:
        return [self.bos_token_id, *token_ids_0] if self._opens else token_ids_0

    def _tokenize(self, text: str, **_: Any) -> list[str]:
        return self._pieces.encode(text, out_type=str)

    def _convert_token_to_id(self, token: str) -> int:
        return self._pieces.piece_to_id(token)

    def _convert_id_to_token(self, index: int) -> str:
        return self._pieces.id_to_piece(index)

    def _decode(self, token_ids: Any, *_: Any, **__: Any) -> str:
        """Special tokens are kept. A model's vocabulary may be padded with tokens that have no text."""
        added, size = self._added_tokens_decoder, self.vocab_size
        return "".join(
            "".join(added[token].content for token in run)
            if is_added
            else self._pieces.decode([token for token in run if token < size])
            for is_added, run in itertools.groupby(token_ids, added.__contains__)
        )
