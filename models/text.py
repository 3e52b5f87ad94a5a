"""The text side of a model: its tokenizer, its chat template and its own generation defaults."""

import contextlib
from functools import cached_property
from typing import Any

from polystage.models.checkpoint.source import Source
from polystage.platforms.errors import PolystageError

_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


class TemplateRefusal(Exception):
    """The chat template will not render these messages."""


def _loader(source: Source) -> Any:
    import transformers  # seconds of imports that a rank does not need

    named = (source.json("tokenizer_config.json") or {}).get("tokenizer_class")
    if named and not hasattr(transformers, named) and (source.folder / "tokenizer.model").exists():
        from polystage.models.sentence_pieces import SentencePieces

        return SentencePieces
    return transformers.AutoTokenizer


class Text:
    def __init__(self, source: Source) -> None:
        if not any((source.folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
            raise PolystageError(f"{source.name} has no tokenizer. Add tokenizer.json from the model's source.")
        try:
            self.tokenizer: Any = _loader(source).from_pretrained(source.folder, trust_remote_code=False)
        except Exception as error:
            cause = str(error).strip().partition("\n")[0]
            raise PolystageError(
                f"The tokenizer of {source.name} does not load ({cause}). Download it again."
            ) from None
        if template := (source.json("chat_template.json") or {}).get("chat_template"):  # a processor's, which prevails
            self.tokenizer.chat_template = template
        added = self.tokenizer.added_tokens_decoder
        self.special_tokens = frozenset(self.tokenizer.all_special_ids) | {i for i in added if added[i].special}

        generation = source.json("generation_config.json") or {}
        self.defaults: dict[str, Any] = {key: generation[key] for key in _DEFAULTS if generation.get(key) is not None}
        if generation.get("do_sample") is False:
            self.defaults["temperature"] = 0.0
        config = source.json("config.json") or {}
        ends = ((config.get("text_config") or {}) | config | generation).get("eos_token_id")
        ends = [*(ends if isinstance(ends, list) else [ends]), self.tokenizer.eos_token_id]
        self.end_tokens: list[int] = sorted({token for token in ends if token is not None})

    @property
    def chats(self) -> bool:
        return self.tokenizer.chat_template is not None

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)

    @cached_property
    def takes_strings(self) -> bool:
        """Whether the template shows content that is a string. Some show only lists of parts."""
        with contextlib.suppress(TemplateRefusal):
            return "a few words" in self.render([{"role": "user", "content": "a few words"}])
        return True

    def render(self, messages: list[dict[str, Any]]) -> str:
        try:
            return self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        except Exception as error:  # a template is a program, and may raise anything
            raise TemplateRefusal(str(error)) from None

    def decode(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=False, clean_up_tokenization_spaces=False)
