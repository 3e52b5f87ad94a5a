"""Drama 3's prompts. A voice is a recording and its transcript, and a built-in one is a recording that it made."""

import re
from typing import Any, ClassVar

from polystage.models.families.drama.token_layout import SAMPLING, TokenLayout
from polystage.models.speech import VOICE_DESIGN_TEXT, SpeechProcessor, SpeechPrompt, Style, TextTokenizer, Voice

_SPEAKER = re.compile(r"(<\|speaker:(?:[0-9]|1[0-5])\|>)")
_MOST_FRAMES = 1300  # a minute
_DESIGN_FRAMES = 220


class DramaProcessor(SpeechProcessor):
    sampling: ClassVar = SAMPLING
    segment_tokens = 100
    needs_transcript = True
    markup = _SPEAKER

    def __init__(self, tokenizer: TextTokenizer, rows: TokenLayout) -> None:
        self.tokenizer, self._rows = tokenizer, rows
        for name in ("<|im_start|>", "<|im_end|>", "<|voice|>"):
            tokenizer.id(name)

    def continued(self, segments: list[str]) -> list[str]:
        """Each starts with the tag of whoever was speaking."""
        speaker, whole = "<|speaker:0|>", []
        for segment in segments:
            whole.append(segment if _SPEAKER.match(segment) else f"{speaker} {segment}")
            speaker = _SPEAKER.findall(whole[-1])[-1]
        return [each for each in whole if _SPEAKER.sub("", each).strip()]

    def cloned_voice(self, encoded: dict[str, Any], transcript: str) -> Voice:
        return Voice(transcript=transcript, frames=encoded["codes"].tolist())

    def voice_design_prompt(self, style: Style) -> SpeechPrompt:
        return self.build_prompt(VOICE_DESIGN_TEXT, Voice())._replace(most_tokens=_DESIGN_FRAMES)

    def designed_voice(self, built: SpeechPrompt, answer: list[int], codes: list[list[int]]) -> Voice:
        return Voice(transcript=VOICE_DESIGN_TEXT, frames=self.frames(answer, codes))

    def build_prompt(self, text: str, voice: Voice) -> SpeechPrompt:
        task = "convert the provided text to speech" + " reference to the following:" * bool(voice.frames)
        pieces: list[Any] = self._each("<|im_start|>system\n", task)
        if voice.frames:
            transcript = self.escape(_tagged(voice.transcript))
            pieces += self._each(f"\n\n[Reference 1]\nText: {transcript}\nSpeech: ") + voice.frames
        pieces += self._each("<|im_end|>\n", "<|im_start|>user\n", self.escape(_tagged(text)), "<|im_end|>\n")
        tokens, codes = self._rows.prompt(pieces + self._each("<|im_start|>assistant\n<|voice|>"))
        return SpeechPrompt(tokens, self._rows.phases, [self._rows.end], _MOST_FRAMES, codes)

    def frames(self, answer: list[int], codes: list[list[int]]) -> list[list[int]]:
        return self._rows.frames(answer, codes)

    def job(self, voice: Voice, frames: list[list[int]], offset: int) -> dict[str, Any]:
        return {"codes": frames, "offset": offset}

    def _each(self, *texts: str) -> list[int]:
        """The model was trained on pieces that were tokenised apart."""
        return [token for text in texts for token in self.tokenizer(text)]


def _tagged(text: str) -> str:
    return text if _SPEAKER.match(text) else f"<|speaker:0|> {text}"
