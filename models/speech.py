"""Text-to-speech processing: from a text and a voice to a prompt, and from output tokens to codec frames."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

from polystage.models.checkpoint.source import Source
from polystage.models.codec import CodecStage, ReferenceStage
from polystage.models.control_tokens import ControlTokens, fast_encoder
from polystage.models.phases import Phase
from polystage.platforms.errors import PolystageError

LEVELS = ("very_low", "low", "moderate", "high", "very_high")
VOICE_DESIGN_TEXT = "The morning train left the station on time, and the sun came up slowly over the hills."


class Style(NamedTuple):
    gender: str  # "female" or "male"
    pitch: str = "moderate"  # these two are among ``LEVELS``
    speed: str = "moderate"


@dataclass(frozen=True)
class Voice:
    """A voice as it appears in a prompt. Each family uses the parts that it has."""

    timbre: list[int] = field(default_factory=list)
    transcript: str = ""
    frames: list[Any] = field(default_factory=list)  # of a recording of the transcript
    preamble: list[int] = field(default_factory=list)  # the tokens with which the model described a designed voice


class SpeechPrompt(NamedTuple):
    """The prompt, allowed tokens and limits of a request to the token stage."""

    prompt: list[int]
    phases: list[Phase]
    stop_tokens: list[int]
    most_tokens: int
    codes: list[list[int]] | None = None


class TextTokenizer:
    """A speech model's tokenizer. There is no template to render, so transformers is not needed."""

    def __init__(self, source: Source) -> None:
        from tokenizers import Tokenizer

        from polystage.models.text import Text

        path, self._name = source.folder / "tokenizer.json", source.name
        try:
            self._core = Tokenizer.from_file(str(path)) if path.exists() else Text(source).tokenizer.backend_tokenizer
        except PolystageError:
            raise
        except Exception as error:  # the library raises nothing narrower
            raise PolystageError(f"{path} does not load ({error}). Download it again.") from None
        added = self._core.get_added_tokens_decoder()
        special = {token for token, each in added.items() if each.special}
        self.controls = ControlTokens({each.content: token for token, each in added.items()}, special)
        self._encode = fast_encoder(self._core, self.controls)

    def __call__(self, text: str) -> list[int]:
        """Control tokens are read as such, unless they have been escaped."""
        return self._encode(text, False)

    def id(self, name: str) -> int:
        if (found := self._core.token_to_id(name)) is None:
            raise PolystageError(f"The tokenizer of {self._name} lacks {name}. Restore it from the model's source.")
        return found


class SpeechProcessor(ABC):
    """A family's prompts, once its tokenizer has been read."""

    sampling: ClassVar[dict[str, Any]]  # defaults, as fields of a request's sampling
    segment_tokens: ClassVar[int]  # the most text that is spoken in one go
    takes_styles: ClassVar[bool] = False
    needs_transcript: ClassVar[bool] = False
    first_channel: ClassVar[bool] = False  # of a recording, rather than the mean
    markup: ClassVar[re.Pattern[str] | None] = None  # the control tokens that are meant for users, as one group

    tokenizer: TextTokenizer

    def escape(self, text: str) -> str:
        """A user's text, ready for ``tokenizer``."""
        return self.tokenizer.controls.escape(text, self.markup)

    def continued(self, segments: list[str]) -> list[str]:
        """The segments of one text, each made to stand alone."""
        return segments

    @abstractmethod
    def cloned_voice(self, encoded: dict[str, Any], transcript: str) -> Voice:
        """From the reference stage's result."""

    @abstractmethod
    def voice_design_prompt(self, style: Style) -> SpeechPrompt:
        """A prompt that has the model make up a voice in this style."""

    @abstractmethod
    def designed_voice(self, built: SpeechPrompt, answer: list[int], codes: list[list[int]]) -> Voice:
        """The voice in the output for a ``voice_design_prompt``."""

    @abstractmethod
    def build_prompt(self, text: str, voice: Voice) -> SpeechPrompt: ...

    @abstractmethod
    def frames(self, answer: list[int], codes: list[list[int]]) -> list[Any]:
        """The sound in some of an answer's rows."""

    @abstractmethod
    def job(self, voice: Voice, frames: list[Any], offset: int) -> dict[str, Any]:
        """For the codec, but for what to keep. The clip has ``offset`` frames before these."""


class Speech(NamedTuple):
    reference: ReferenceStage
    codec: CodecStage
    processor: Callable[[], SpeechProcessor]  # reads the tokenizer, which a plan does without
