"""From a text or a chat's messages to a prompt: its tokens, and the views that fill its placeholders."""

import re
from typing import NamedTuple

from polystage.cluster.core.errors import InvalidRequest
from polystage.cluster.tasks.generate.chat_template import ChatRenderer
from polystage.cluster.tasks.generate.encoder_cache import MultimodalItem
from polystage.cluster.tasks.generate.escaping import MOST_CHARACTERS
from polystage.cluster.tasks.generate.inputs import Conversation
from polystage.cluster.tasks.generate.messages import MediaPart
from polystage.cluster.tasks.generate.output_parser import Markup
from polystage.models.control_tokens import unescape
from polystage.models.text import Text
from polystage.models.vision import ProcessedMedia, View, Vision
from polystage.platforms.errors import PolystageError


class Prompt(NamedTuple):
    tokens: list[int]
    items: list[MultimodalItem] = []  # noqa: RUF012
    positions: list[list[int]] | None = None
    markup: Markup | None = None


class PromptBuilder:
    def __init__(self, name: str, text: Text, vision: Vision | None, context: int) -> None:
        self._name, self._text, self._vision, self._context = name, text, vision, context
        self._chat = ChatRenderer(text)
        for kind, placeholder in vision.placeholders.items() if vision else ():
            if text.controls.ids.get(placeholder.text) != placeholder.id:
                raise PolystageError(
                    f"config.json: {kind}_token_id is {placeholder.id}, which is not {placeholder.text} in the "
                    "tokenizer. Restore both from the model's source."
                )

    def check_kinds(self, media: dict[str, MediaPart]) -> None:
        for param, part in media.items():
            if self._vision is None or part.kind not in self._vision.marks:
                why = "" if self._vision else ", since it is served as a text model"
                raise InvalidRequest(f"{self._name} does not take {part.kind} parts{why}. Leave out {param}.", param)

    def plain(self, given: str | list[int], add_special_tokens: bool, most: int) -> Prompt:
        """A text with far over ``most`` tokens is refused before all of it has been looked at."""
        if isinstance(given, str):
            self._check_length(given, most, "prompt")
        return Prompt(self._text.encode(given, add_special_tokens) if isinstance(given, str) else given)

    def build(self, conversation: Conversation, processed: dict[str, ProcessedMedia], most: int) -> Prompt:
        """The same for a chat. ``processed`` has what stands for each of the conversation's ``media``."""
        if not self._text.chats:
            message = f"{self._name} has no chat template. Use /v1/completions, or serve it with --chat-template."
            raise InvalidRequest(message, "messages")
        rendered = self._chat.render(conversation)
        self._check_length(rendered, most, "messages")
        markup = self._chat.markup(conversation, rendered)
        if self._vision is None:
            return Prompt(self._text.encode_escaped(rendered, conversation.add_special_tokens), markup=markup)
        vision, media = self._vision, conversation.media
        first, *rest = re.split(f"({'|'.join(map(re.escape, vision.marks.values()))})", rendered)
        if rest[::2] != [vision.marks[part.kind] for part in media.values()]:
            message = "The model's chat template did not place every picture and video. Put them in user messages."
            raise InvalidRequest(message, "messages")
        views: list[View] = []
        for param, after in zip(media, rest[1::2], strict=True):
            first, views = first + processed[param].text + after, views + processed[param].views
        marked = self._text.encode_escaped(first, conversation.add_special_tokens)
        return self._expand(vision, marked, views)._replace(markup=markup)

    def _check_length(self, text: str, most: int, param: str) -> None:
        huge = len(unescape(text)) > MOST_CHARACTERS
        if huge or self._text.exceeds(text, most):
            size = f"{MOST_CHARACTERS:,} characters" if huge else f"{most} tokens"
            message = f"This model's maximum context length is {self._context} tokens, but the prompt has over {size}."
            raise InvalidRequest(f"{message} Shorten it.", param, code="context_length_exceeded")

    @staticmethod
    def _expand(vision: Vision, marked: list[int], views: list[View]) -> Prompt:
        tokens: list[int] = []
        placed: list[tuple[int, View]] = []
        placeholders = {each.id for each in vision.placeholders.values()}
        for token in marked:
            if token in placeholders:
                placed.append((len(tokens), views[len(placed)]))
            tokens += [token] * (placed[-1][1].tokens if token in placeholders else 1)
        items = [MultimodalItem.of(start, view.tokens, view.pixels) for start, view in placed]
        return Prompt(tokens, items, vision.positions(len(tokens), placed) if placed else None)
