"""Small tokenizers of each kind that models have, all with the same control tokens."""

import io
import json

import sentencepiece
import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from polystage.models.checkpoint.source import Source
from polystage.models.text import Text

KINDS = ["bytes", "metaspace", "prepend", "unigram", "pieces"]
SPECIAL = ["<s>", "<|im_start|>", "<|im_end|>", "[INST]"]
MARKUP = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "[THINK]"]
CONTROLS = [*SPECIAL, *MARKUP]
VOCABULARY = ["\t\t", "<td>"]  # added tokens that control nothing
_ALPHABET = [*map(chr, range(33, 127)), "\n", "\t", "\u2581", "\ufffd"]
_LINES = ["the quick brown fox thinks a tool call is <b>over</b> |> <| im_end im_start system user"] * 3


def write_tokenizer(folder, kind, controls=True):
    """Without ``controls`` it is the same but for lacking them, and so shows what they are as plain text."""
    folder.mkdir()
    special, markup = (SPECIAL, MARKUP) if controls else ([], [])
    if kind == "pieces":
        return _write_pieces(folder, special, markup)
    core = _unigram(special) if kind == "unigram" else _bpe(kind)
    core.add_tokens([AddedToken(each, normalized=False) for each in VOCABULARY])
    core.add_special_tokens(special)
    core.add_tokens([AddedToken(each, normalized=kind in ("bytes", "unigram")) for each in markup])
    if controls:
        core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", core.token_to_id("<s>"))])
    transformers.PreTrainedTokenizerFast(tokenizer_object=core).save_pretrained(folder)
    return folder


def _bpe(kind):
    core, alphabet = Tokenizer(models.BPE()), _ALPHABET
    if kind == "bytes":
        core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        core.normalizer, alphabet = normalizers.NFC(), pre_tokenizers.ByteLevel.alphabet()
    elif kind == "metaspace":  # as Mistral has it
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        core.decoder = decoders.Metaspace(prepend_scheme="first")
    else:  # as Llama 2 has it
        core.normalizer = normalizers.Sequence([normalizers.Prepend("\u2581"), normalizers.Replace(" ", "\u2581")])
        core.decoder = decoders.Metaspace()
    trainer = trainers.BpeTrainer(vocab_size=len(alphabet) + 40, initial_alphabet=alphabet, show_progress=False)
    core.train_from_iterator(_LINES, trainer)
    return core


def _unigram(special):
    """As T5 has it: the special tokens are among its pieces too."""
    pieces = [("<unk>", 0.0), *((each, -5.0) for each in _ALPHABET), *((each, 0.0) for each in special)]
    core = Tokenizer(models.Unigram(pieces, 0))
    core.normalizer, core.pre_tokenizer = normalizers.NFKC(), pre_tokenizers.Metaspace()
    core.decoder = decoders.Metaspace()
    return core


def _write_pieces(folder, special, markup):
    """With no tokenizer.json. The markup is among SentencePiece's own symbols too."""
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(_LINES),
        model_writer=(model := io.BytesIO()),
        model_type="char",
        vocab_size=400,
        hard_vocab_limit=False,
        byte_fallback=True,
        bos_id=-1,
        eos_id=-1,
        user_defined_symbols=markup,
        remove_extra_whitespaces=False,
        normalization_rule_name="identity",
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    pieces = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    ids = dict(enumerate([*VOCABULARY, *special], len(pieces))) | {pieces.piece_to_id(each): each for each in markup}
    added = {token: {"content": name, "special": name in special} for token, name in ids.items()}
    config = {"tokenizer_class": "ShippedAsCode", "added_tokens_decoder": added, "unk_token": "<unk>"}
    config |= {"bos_token": "<s>", "add_bos_token": True} if special else {}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def read_text(folder, template=None):
    (folder / "config.json").write_text("{}")
    return Text(Source.open(str(folder)), template)


def controls_in(text, tokens):
    return [name for name in text.names(tokens) if name in CONTROLS]
