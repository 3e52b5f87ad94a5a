"""From a text or a chat's messages to a prompt: its tokens, and the views that fill its placeholders."""

import re
import secrets
from typing import Any, NamedTuple

from polystage.cluster.api.errors import ApiError
from polystage.cluster.api.messages import MediaPart
from polystage.cluster.api.schema import Conversation
from polystage.cluster.text.chat import Chat
from polystage.cluster.text.encodings import Run
from polystage.cluster.text.reader import Markup
from polystage.models.text import Text
from polystage.models.vision import Shown, View, Vision
from polystage.platforms.errors import PolystageError

_MOST_CHARACTERS = 1 << 24


class Prompt(NamedTuple):
    tokens: list[int]
    runs: list[Run] = []  # noqa: RUF012
    positions: list[list[int]] | None = None
    markup: Markup | None = None


class Prompts:
    def __init__(self, name: str, text: Text, vision: Vision | None, context: int) -> None:
        self._name, self._text, self._vision, self._context = name, text, vision, context
        self._chat = Chat(text)
        # In a user's text, each of the vision's tokens is replaced by a word that nobody can guess, and put back later.
        self._disguises = {each: f"x{secrets.token_hex(12)}x" for each in (vision.reserved if vision else ())}
        if vision and text.encode(vision.placeholder, add_special_tokens=False) != [vision.placeholder_id]:
            raise PolystageError(
                f"config.json: image_token_id is {vision.placeholder_id}, which is not {vision.placeholder} in the "
                "tokenizer. Restore both from the model's source."
            )

    def check_kinds(self, media: dict[str, MediaPart]) -> None:
        for param, part in media.items():
            if self._vision is None or part.kind not in self._vision.marks:
                raise ApiError(f"{self._name} does not take {part.kind} parts. Leave out {param}.", param)

    def plain(self, given: str | list[int], add_special_tokens: bool, most: int) -> Prompt:
        """A text with far over ``most`` tokens is refused before all of it has been looked at."""
        if isinstance(given, str):
            self._check_length(given, most, "prompt")
        return Prompt(self._text.encode(given, add_special_tokens) if isinstance(given, str) else given)

    def build(self, body: Conversation, shown: dict[str, Shown], most: int) -> Prompt:
        """The same for a chat. ``shown`` has what stands for each of the body's ``media``."""
        if not self._text.chats:
            message = f"{self._name} has no chat template. Use /v1/completions, or serve it with --chat-template."
            raise ApiError(message, "messages")
        rendered = self._chat.render(body, self._disguise) if self._disguises else self._chat.render(body)
        self._check_length(rendered, most, "messages")
        markup = self._chat.markup(body, rendered)
        if self._vision is None:
            return Prompt(self._text.encode(rendered, body.add_special_tokens), markup=markup)
        vision, media = self._vision, body.media
        first, *rest = re.split(f"({'|'.join(map(re.escape, vision.marks.values()))})", rendered)
        if rest[::2] != [vision.marks[part.kind] for part in media.values()]:
            message = "The model's chat template did not place every picture and video. Put them in user messages."
            raise ApiError(message, "messages")
        views: list[View] = []
        for param, after in zip(media, rest[1::2], strict=True):
            first, views = first + shown[param].text + after, views + shown[param].views
        return self._expand(vision, self._encode(first), views)._replace(markup=markup)

    def _check_length(self, text: str, most: int, param: str) -> None:
        if len(text) > _MOST_CHARACTERS or self._text.exceeds(text, most):
            size = f"{_MOST_CHARACTERS:,} characters" if len(text) > _MOST_CHARACTERS else f"{most} tokens"
            message = f"This model's maximum context length is {self._context} tokens, but the prompt has over {size}."
            raise ApiError(f"{message} Shorten it.", param, code="context_length_exceeded")

    def _disguise(self, value: Any) -> Any:
        if isinstance(value, str):
            for token, disguise in self._disguises.items():
                value = value.replace(token, disguise)
        elif isinstance(value, dict):
            return {self._disguise(key): self._disguise(each) for key, each in value.items()}
        return list(map(self._disguise, value)) if isinstance(value, list) else value

    def _encode(self, text: str) -> list[int]:
        # Cut after its first character, a token's text can no longer be taken for the token.
        cut = f"x{secrets.token_hex(12)}x"
        for token, disguise in self._disguises.items():
            text = text.replace(disguise, token[0] + cut + token[1:])
        return [token for piece in text.split(cut) for token in self._text.encode(piece, add_special_tokens=False)]

    @staticmethod
    def _expand(vision: Vision, marked: list[int], views: list[View]) -> Prompt:
        if marked.count(vision.placeholder_id) != len(views):
            raise ApiError(f"Pieces of the messages join up to {vision.placeholder}. Leave it out.", "messages")
        tokens: list[int] = []
        placed: list[tuple[int, View]] = []
        for token in marked:
            if token == vision.placeholder_id:
                placed.append((len(tokens), views[len(placed)]))
            tokens += [token] * (placed[-1][1].tokens if token == vision.placeholder_id else 1)
        runs = [Run.of(start, view.tokens, view.pixels) for start, view in placed]
        return Prompt(tokens, runs, vision.positions(len(tokens), placed) if placed else None)
