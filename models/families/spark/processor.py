"""Spark's prompts. A voice is 32 global tokens, and sound is a run of semantic ones."""

import re
from typing import Any, ClassVar

from polystage.models.families.spark.codec_config import BiCodecSpec
from polystage.models.phases import Phase, spans_of
from polystage.models.speech import (
    LEVELS,
    VOICE_DESIGN_TEXT,
    SpeechProcessor,
    SpeechPrompt,
    Style,
    TextTokenizer,
    Voice,
)

_MOST_FRAMES = 3000
_MOST_ACOUSTIC = 16  # tokens in which the model says what pitch and speed it has chosen
_ACOUSTIC = re.compile(r"<\|(end_acoustic_token|\w+_(value|label)_\d+)\|>")


class SparkProcessor(SpeechProcessor):
    sampling: ClassVar = {"temperature": 0.8, "top_k": 50, "top_p": 0.95}
    segment_tokens = 50
    takes_styles = True
    first_channel = True

    def __init__(self, tokenizer: TextTokenizer, spec: BiCodecSpec, end: int) -> None:
        """``end`` is the language model's own end token."""
        self.tokenizer, self._voice_tokens = tokenizer, spec.voice_tokens
        self._semantic = [tokenizer.id(f"<|bicodec_semantic_{code}|>") for code in range(spec.codes)]
        count = sum(name.startswith("<|bicodec_global_") for name in tokenizer.controls.ids)
        self._global = [tokenizer.id(f"<|bicodec_global_{code}|>") for code in range(max(1, count))]
        self._frames = {token: code for code, token in enumerate(self._semantic)}
        self._ends = [*self._tokens("end_semantic_token"), end]
        # The model may or may not announce its first semantic token, and it cannot stop before one.
        self._speaking = [
            Phase.of(*self._semantic, *self._tokens("start_semantic_token"), count=1),
            Phase.of(*self._semantic, count=1),
            Phase.of(*self._semantic, *self._ends),
        ]

    def cloned_voice(self, encoded: dict[str, Any], transcript: str) -> Voice:
        return Voice(encoded["voice"].tolist(), transcript, encoded["semantic"].tolist() if transcript else [])

    def voice_design_prompt(self, style: Style) -> SpeechPrompt:
        labels = [f"gender_{int(style.gender == 'male')}", f"pitch_label_{LEVELS.index(style.pitch)}"]
        labels = ["start_style_label", *labels, f"speed_label_{LEVELS.index(style.speed)}", "end_style_label"]
        acoustic = (token for name, token in self.tokenizer.controls.ids.items() if _ACOUSTIC.fullmatch(name))
        opening, start, end = self._tokens("start_acoustic_token", "start_global_token", "end_global_token")
        phases = [
            Phase.of(opening, count=1),
            Phase.of(*acoustic, count=_MOST_ACOUSTIC, until=start),
            Phase.of(*self._global, count=self._voice_tokens),
            Phase(spans_of(end)),
        ]
        prompt = self._content("task_controllable_tts", VOICE_DESIGN_TEXT) + self._tokens(*labels)
        return SpeechPrompt(prompt, phases, [end], _MOST_ACOUSTIC + self._voice_tokens + 2)

    def designed_voice(self, built: SpeechPrompt, answer: list[int], codes: list[list[int]]) -> Voice:
        start, style = self._tokens("start_global_token", "start_style_label")
        acoustic, timbre = answer[: -self._voice_tokens - 1], answer[-self._voice_tokens - 1 : -1]
        preamble = built.prompt[built.prompt.index(style) :] + [token for token in acoustic if token != start]
        return Voice([self._global.index(token) for token in timbre], preamble=preamble)

    def build_prompt(self, text: str, voice: Voice) -> SpeechPrompt:
        prompt = self._content("task_controllable_tts" if voice.preamble else "task_tts", voice.transcript + text)
        start, end = self._tokens("start_global_token", "end_global_token")
        prompt += [*voice.preamble, start, *(self._global[code] for code in voice.timbre), end]
        if not voice.frames:
            return SpeechPrompt(prompt, self._speaking, self._ends, _MOST_FRAMES)
        prompt += self._tokens("start_semantic_token") + [self._semantic[code] for code in voice.frames]
        return SpeechPrompt(prompt, self._speaking[1:], self._ends, _MOST_FRAMES)

    def frames(self, answer: list[int], codes: list[list[int]]) -> list[int]:
        return [self._frames[token] for token in answer if token in self._frames]

    def job(self, voice: Voice, frames: list[int], offset: int) -> dict[str, Any]:
        return {"semantic": frames, "voice": voice.timbre}

    def _content(self, task: str, text: str) -> list[int]:
        return self._tokens(task, "start_content") + self.tokenizer(self.escape(text)) + self._tokens("end_content")

    def _tokens(self, *names: str) -> list[int]:
        return [self.tokenizer.id(f"<|{name}|>") for name in names]
