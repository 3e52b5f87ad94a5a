"""From a chat's messages to a prompt: its tokens, and the views that fill its placeholders."""

import re
import secrets
from typing import Any, NamedTuple

from polystage.cluster.api.errors import ApiError
from polystage.cluster.api.schema import ChatRequest, MediaPart, Message
from polystage.cluster.encodings import Run
from polystage.models.config import Config
from polystage.models.text import TemplateRefusal, Text
from polystage.models.vision import Shown, View, Vision
from polystage.platforms.errors import PolystageError


class Prompt(NamedTuple):
    tokens: list[int]
    runs: list[Run] = []  # noqa: RUF012
    positions: list[list[int]] | None = None


class Prompts:
    def __init__(self, name: str, text: Text, vision: Vision | None, context: int) -> None:
        self._name, self._text, self._vision, self._context = name, text, vision, context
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

    def build(self, body: ChatRequest, files: dict[str, bytes]) -> Prompt:
        """``files`` has the bytes of each of the body's ``media``."""
        if not self._text.chats:
            raise ApiError(f"{self._name} has no chat template. Use /v1/completions.", "messages")
        try:
            rendered = self._text.render([self._message(each) for each in body.messages])
        except TemplateRefusal as refusal:
            raise ApiError(f"The model's chat template refused the messages: {refusal}", "messages") from None
        if self._vision is None:
            return Prompt(self._text.encode(rendered, add_special_tokens=False))
        vision, media = self._tuned(self._vision, body.mm_processor_kwargs), body.media
        first, *rest = re.split(f"({'|'.join(map(re.escape, vision.marks.values()))})", rendered)
        if rest[::2] != [vision.marks[part.kind] for part in media.values()]:
            message = "The model's chat template did not place every picture and video. Put them in user messages."
            raise ApiError(message, "messages")
        views: list[View] = []
        for (param, part), after in zip(media.items(), rest[1::2], strict=True):
            shown = self._show(vision, part, files[param], param, sum(each.kind == "video" for each in media.values()))
            first, views = first + shown.text + after, views + shown.views
            if (count := sum(view.tokens for view in views)) >= self._context:
                raise ApiError(
                    f"This model's maximum context length is {self._context} tokens, but the pictures up to {param} "
                    f'take {count}. Send fewer or smaller ones, or set "detail": "low".',
                    param,
                    code="context_length_exceeded",
                )
        return self._expand(vision, self._encode(first), views)

    def _message(self, message: Message) -> dict[str, Any]:
        parts = [
            {"type": part.kind} if isinstance(part, MediaPart) else {"type": "text", "text": self._disguise(part.text)}
            for part in message.content
        ]
        plain = all(part["type"] == "text" for part in parts) and self._text.takes_strings
        # Templates know the developer role by its older name.
        fields = {"role": message.role.replace("developer", "system")}
        fields |= {"content": "\n".join(part["text"] for part in parts) if plain else parts}  # type: ignore[dict-item]
        return self._disguise(message.model_extra or {}) | fields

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
    def _tuned(vision: Vision, settings: dict[str, Any]) -> Vision:
        try:
            return vision.tuned(Config(settings, file="mm_processor_kwargs"))
        except PolystageError as error:
            raise ApiError(str(error), "mm_processor_kwargs") from None

    def _show(self, vision: Vision, part: MediaPart, data: bytes, param: str, videos: int) -> Shown:
        # Imported only now, so that a text model's ingress does without Pillow and FFmpeg.
        from polystage.cluster.media.pictures import read_picture
        from polystage.cluster.media.video import Video

        if part.kind == "video":
            return vision.video(Video(data, param), self._context // (2 * videos))
        return vision.picture(read_picture(data, param), part.source.detail == "low")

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
