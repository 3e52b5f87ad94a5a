"""A model's tokenizer, chat template and generation defaults."""

import inspect
import re
from functools import cache, cached_property
from typing import Any

from polystage.models import deepseek_templates
from polystage.models.byte_level import bytes_of
from polystage.models.checkpoint.source import Source
from polystage.models.control_tokens import ControlTokens, Encoder, fast_encoder, python_encoder, unescape
from polystage.platforms.errors import PolystageError

_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_PIECE = 1 << 16  # characters
_SPLIT_WORD = 64  # more tokens than cutting a text can add
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tiktoken.model")
# Where its template has one of these, a model ends its turn with it. Not every copy of its config says so.
_TURN_ENDS = ("<|call|>", "<|return|>", "<end_of_turn>")


class TemplateRefusal(Exception):
    """The chat template will not render these messages."""


def _load(source: Source) -> Any:
    import transformers  # seconds of imports that a rank does not need

    from polystage.models import tiktoken_vocabulary

    named = (source.json("tokenizer_config.json") or {}).get("tokenizer_class")
    if named == tiktoken_vocabulary.CLASS and (source.folder / "tiktoken.model").exists():
        return tiktoken_vocabulary.load(source)
    loader: Any = transformers.AutoTokenizer
    if named and not hasattr(transformers, named) and (source.folder / "tokenizer.model").exists():
        from polystage.models.sentence_pieces import SentencePieces

        loader = SentencePieces
    return loader.from_pretrained(source.folder, trust_remote_code=source.trusted)


def has_tokenizer(source: Source) -> bool:
    return any((source.folder / name).exists() for name in _VOCABULARIES)


class Text:
    def __init__(self, source: Source, template: str | None = None) -> None:
        if not has_tokenizer(source):
            raise PolystageError(f"{source.name} has no tokenizer. Add tokenizer.json from the model's source.")
        try:
            self.tokenizer: Any = _load(source)
        except Exception as error:
            cause = str(error).strip().partition("\n")[0]
            raise PolystageError(
                f"The tokenizer of {source.name} does not load ({cause}). Download it again."
            ) from None
        # A processor's template prevails over the tokenizer's.
        if template := template or (source.json("chat_template.json") or {}).get("chat_template"):
            self.tokenizer.chat_template = template
        config = source.json("config.json") or {}
        self._variables: dict[str, Any] = {}  # of the template, which no request can set
        if not self.chats and (model_type := str(config.get("model_type"))) in deepseek_templates.TEMPLATES:
            self.tokenizer.chat_template = deepseek_templates.TEMPLATES[model_type]
            self._variables["shipped"] = deepseek_templates.shipped_instructions(source.folder, model_type)
        added = self.tokenizer.added_tokens_decoder
        self.special_tokens = frozenset(self.tokenizer.all_special_ids) | {i for i in added if added[i].special}
        self.added: dict[str, int] = {each.content: token for token, each in added.items()}
        self.controls = ControlTokens(self.added, self.special_tokens, self.template)
        self._known = max(len(self.tokenizer), max(added, default=0) + 1)
        self.spell = cache(self._spell)  # a token's bytes

        generation = source.json("generation_config.json") or {}
        self.defaults: dict[str, Any] = {key: generation[key] for key in _DEFAULTS if generation.get(key) is not None}
        if generation.get("do_sample") is False:
            self.defaults["temperature"] = 0.0
        ends = ((config.get("text_config") or {}) | config | generation).get("eos_token_id")
        ends = [*(ends if isinstance(ends, list) else [ends]), self.tokenizer.eos_token_id]
        ends += [self.added.get(name) for name in _TURN_ENDS if name in self.template]
        self.end_tokens: list[int] = sorted({token for token in ends if token is not None})

    @property
    def chats(self) -> bool:
        return self.tokenizer.chat_template is not None

    @property
    def template(self) -> str:
        """Its source. Where there are several, that of them all."""
        given = self.tokenizer.chat_template or ""
        return given if isinstance(given, str) else "\n".join(given.values())

    @cached_property
    def reserved_variables(self) -> frozenset[str]:
        """Names that transformers would take for settings of its own."""
        settings = inspect.signature(self.tokenizer.apply_chat_template).parameters.keys()
        return frozenset(settings - {"documents", "add_generation_prompt", "continue_final_message"} | {"messages"})

    def render(self, messages: list[dict[str, Any]], variables: dict[str, Any]) -> str:
        try:
            return self.tokenizer.apply_chat_template(messages, tokenize=False, **variables | self._variables)
        except Exception as error:  # a template is a program, and may raise anything
            raise TemplateRefusal(str(error)) from None

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Any control token in the text is read as one."""
        return self.tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)

    def encode_escaped(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """For a text in which all that came from a user has been through ``controls.escape``."""
        plain, meant = unescape(text), self.controls.find(text)
        if len(plain) == len(text) or self.controls.find(plain) == meant:
            tokens = self.encode(plain, add_special_tokens)
            around = self.tokenizer.num_special_tokens_to_add() if add_special_tokens else 0
            # There are more if a normalizer has made one out of lookalike characters.
            if sum(token in self.controls.names for token in tokens) <= len(meant) + around:
                return tokens
        return self._escaped_encoder(text, add_special_tokens)

    @cached_property
    def _escaped_encoder(self) -> Encoder:
        if self.tokenizer.is_fast:
            return fast_encoder(self.tokenizer.backend_tokenizer, self.controls)
        return python_encoder(self.tokenizer, self.controls)

    def exceeds(self, text: str, most: int) -> bool:
        """Whether a long text surely has more than ``most`` tokens. Finding that out costs little more than so many."""
        count = 0
        for start in range(0, len(text), _PIECE) if len(text) > max(most, _PIECE) else ():
            count += len(self.encode_escaped(text[start : start + _PIECE], False)) - _SPLIT_WORD
            if count > most:
                return True
        return False

    def decode(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def names(self, tokens: list[int]) -> list[str]:
        """As the vocabulary spells them. It may be padded with tokens that have no name."""
        return [self.tokenizer.convert_ids_to_tokens(each) or "" if each < self._known else "" for each in tokens]

    def _spell(self, token: int) -> bytes:
        (name,) = self.names([token])
        if name in self.added and (self._byte_level or token in self.special_tokens):
            return name.encode()
        if self._byte_level:
            return bytes_of(name)
        if match := re.fullmatch(r"<0x([0-9A-F]{2})>", name):
            return bytes.fromhex(match[1])
        return name.replace("\u2581", " ").encode()

    @cached_property
    def _byte_level(self) -> bool:
        return "".join(self.names(self.encode("a a", False))).endswith("\u0120a")

    def description(self) -> bytes:
        """The tokenizer in the format of tokenizer.json."""
        return self.tokenizer.backend_tokenizer.to_str().encode()
