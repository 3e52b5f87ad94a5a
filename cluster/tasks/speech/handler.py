"""The task of a speech model: turning an input into an utterance, with every check that can refuse it."""

import asyncio
import functools
import hashlib
import math
import uuid
import zlib
from collections.abc import Awaitable, Callable, Hashable
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from polystage.cluster.client.journal import TokenEntry
from polystage.cluster.client.pipeline import Pipeline
from polystage.cluster.core.errors import InvalidRequest, RequestError
from polystage.cluster.media.audio import read_audio
from polystage.cluster.media.audio_writer import AudioWriter
from polystage.cluster.media.fetch import Fetcher
from polystage.cluster.tasks.handler import Handler
from polystage.cluster.tasks.run_input import Reporter, RunInput, as_url
from polystage.cluster.tasks.speech.inputs import MOST_AUDIO_BYTES, SpeechInput, VoiceStyle
from polystage.cluster.tasks.speech.utterance import Utterance, next_tokens
from polystage.cluster.tasks.speech.voices import Recording, Voices
from polystage.engine.request import Request, SamplingParams, nth_seed
from polystage.models.codec import Samples
from polystage.models.model import Model
from polystage.models.sentences import split_text
from polystage.models.speech import SpeechPrompt, Style, Voice
from polystage.placement.options import Options
from polystage.platforms.errors import PolystageError
from polystage.platforms.folders import state_folder

_KEPT_VOICES = 256
_PCM_RATE = 24_000  # it has no header, and this is what OpenAI's clients play it at
_PACE = 12  # characters a second
_MOST_HELD = 1 << 28  # samples in a reply that is not streamed


class SpeechHandler(Handler[SpeechInput]):
    def __init__(self, pipeline: Pipeline, model: Model) -> None:
        super().__init__(pipeline, model)
        assert model.speech
        options = pipeline.plan.options
        self._speech, self._processor = model.speech, model.speech.processor()
        self._context = pipeline.plan.main.limits.max_model_len
        self._fetcher = Fetcher(options)
        # Least recently used first. There are too few styles for any to be dropped.
        self._invented: dict[Hashable, Voice] = {}
        self._cloned: dict[Hashable, Voice] = {}
        self._voice_locks: WeakValueDictionary[Hashable, asyncio.Lock] = WeakValueDictionary()
        folder = Path(options.voices_dir) if options.voices_dir else None
        self.voices = Voices(Path(options.state_dir or state_folder()), folder)
        for name, recording in self.voices.given.items():
            try:
                self._check(recording, "its recording", "its transcript")
            except RequestError as error:
                raise PolystageError(f"The voice {name} in {folder}: {error}") from None

    async def speak(self, given: SpeechInput, streamed: bool = False) -> Utterance:
        """Check a request in full. Whatever is wrong with it is raised here, before any reply has begun."""
        stages = [self.pipeline.plan.main.name, self._speech.codec.name]
        await self.pipeline.wait_ready([self._speech.reference.name] * bool(given.ref_audio) + stages)
        writer, segments = self._writer(given, streamed), await asyncio.to_thread(self._segments, given.input)
        return await asyncio.to_thread(self._utterance, given, await self._voice(given), segments, writer)

    async def warm_up(self, question: str) -> str:
        """Clone a voice from a moment of silence, and say a little in it."""
        reference = self._speech.reference
        encoded = await self.pipeline.stages[reference.name].value(reference.dummy_inputs(None))
        given = SpeechInput(input=question, response_format="wav", max_new_tokens=4, seed=0)
        utterance = self._utterance(
            given, self._processor.cloned_voice(encoded, "Hm."), [question], self._writer(given)
        )
        await utterance.collect()
        return f"{utterance.writer.seconds:.2f} s of sound"

    @classmethod
    def read_question(cls, question: RunInput, model: Model, options: Options) -> SpeechInput:
        question.check_settings(model.source.name, voice=True)
        if question.file_format is None:
            raise PolystageError(f"{model.source.name} gives sound. Name a file for it, such as -o out.wav.")
        return SpeechInput.model_validate(
            {
                "input": question.prompt,
                "voice": question.voice,
                "response_format": question.file_format.replace("ogg", "opus") or "wav",
                "ref_audio": question.ref_audio and as_url(question.ref_audio),
                "ref_text": question.ref_text,
                "max_new_tokens": question.max_tokens,
                "seed": question.seed,
                "temperature": question.temperature,
            }
        )

    async def answer(self, given: SpeechInput, reporter: Reporter) -> bytes:
        reporter.progress("speaking", None)
        utterance = await self.speak(given)
        clip = await utterance.collect()
        if utterance.truncated:
            overran = "the model did not finish a sentence within its limit"
            cause = overran if utterance.overran else "--max-tokens was reached"
            reporter.warn(f"The clip is cut off at {utterance.writer.seconds:.1f} s, since {cause}.")
        return clip

    def _check(self, recording: Recording, audio_field: str, text_field: str) -> Samples:
        """Its samples, if the model can clone it."""
        processor, reference = self._processor, self._speech.reference
        if processor.needs_transcript and not recording.transcript:
            raise InvalidRequest(f"{text_field} is missing. This model needs the words of the recording.", text_field)
        rate, most = reference.sample_rate, reference.most_seconds
        return read_audio(recording.audio, rate, audio_field, most, first_channel=processor.first_channel)

    def upload(self, name: str, audio: bytes, transcript: str, consent: str, description: str) -> dict[str, Any]:
        self._check(recording := Recording(audio, transcript), "audio_sample", "ref_text")
        return self.voices.add(name, recording, consent, description)

    def _writer(self, given: SpeechInput, streamed: bool = False) -> AudioWriter:
        rate = given.sample_rate or (_PCM_RATE if given.response_format == "pcm" else None)
        own = self._speech.codec.sample_rate
        seconds = min(len(given.input) / _PACE, (given.max_new_tokens or math.inf) * self._speech.codec.hop / own)
        if not streamed and seconds / given.speed * (rate or own) > _MOST_HELD:
            raise InvalidRequest(
                "input would give too much sound for one reply. Set stream_format, or send less.", "input"
            )
        return AudioWriter(given.response_format, own, streamed=streamed, speed=given.speed, sample_rate=rate)

    def _segments(self, text: str) -> list[str]:
        processor = self._processor
        cut = split_text(text, processor.segment_tokens, lambda part: len(processor.tokenizer(processor.escape(part))))
        if not (segments := processor.continued([each.strip() for each in cut if each.strip()])):
            raise InvalidRequest("input is blank. Send some text.", "input")
        return segments

    def _utterance(self, given: SpeechInput, voice: Voice, segments: list[str], writer: AudioWriter) -> Utterance:
        seed = self.pipeline.seeds.getrandbits(63) if given.seed is None else given.seed
        for segment in segments:
            self._room(self._processor.build_prompt(segment, voice))

        def request(number: int) -> Request:
            cue = self._processor.build_prompt(segments[number], voice)
            return self._request(cue, nth_seed(seed, number), given.sampling, given.max_new_tokens)

        stages, codec = self.pipeline.stages, self._speech.codec
        requests: list[Callable[[], Request]] = [functools.partial(request, number) for number in range(len(segments))]
        most = given.max_new_tokens or math.inf
        return Utterance(self.pipeline.main, stages[codec.name], codec, self._processor, voice, requests, writer, most)

    def _room(self, cue: SpeechPrompt) -> int:
        if (room := self._context - len(cue.prompt)) < 2:
            raise InvalidRequest(
                f"This model's maximum context length is {self._context} tokens, but the voice and a sentence take "
                f"{len(cue.prompt)}. Use a shorter recording, or raise --max-model-len.",
                "input",
                code="context_length_exceeded",
            )
        return room

    def _request(self, cue: SpeechPrompt, seed: int, settings: dict[str, Any], most: int | None = None) -> Request:
        settings = self._processor.sampling | settings | {"seed": seed}
        # Beside its frames, an answer may have a token that opens it and one that ends it.
        count = min((most or cue.most_tokens) + 2, cue.most_tokens, self._room(cue))
        name = f"speech-{uuid.uuid4().hex}"
        return Request(
            name, cue.prompt, count, SamplingParams(**settings), cue.stop_tokens, codes=cue.codes, phases=cue.phases
        )

    async def _voice(self, given: SpeechInput) -> Voice:
        if given.ref_text and not given.ref_audio:
            raise InvalidRequest("ref_text needs ref_audio, the recording of those words.", "ref_audio")
        if given.x_vector_only_mode and self._processor.needs_transcript:
            raise InvalidRequest(
                "This model clones only with a transcript. Leave out x_vector_only_mode.", "x_vector_only_mode"
            )
        found: Recording | Style
        if given.ref_audio:
            audio = await self._fetcher.fetch(given.ref_audio, MOST_AUDIO_BYTES, "ref_audio")
            found, fields = Recording(audio, given.ref_text.strip()), ("ref_audio", "ref_text")
        elif isinstance(given.voice, VoiceStyle):
            if not self._processor.takes_styles:
                raise InvalidRequest(
                    "voice must be a name: this model does not make voices from a description.", "voice"
                )
            found = Style(given.voice.gender, given.voice.pitch, given.voice.speed)
        else:
            found, fields = await asyncio.to_thread(self.voices.find, given.voice), ("voice", "voice")
        if isinstance(found, Style):
            name = given.voice if isinstance(given.voice, str) else " ".join(found)
            invent = functools.partial(self._invent, found, zlib.crc32(name.encode()))
            return await self._once(name, invent, self._invented)
        found = found._replace(transcript="") if given.x_vector_only_mode else found
        key = hashlib.sha256(found.audio).digest(), found.transcript
        return await self._once(key, functools.partial(self._clone, found, *fields), self._cloned)

    async def _once(self, key: Hashable, make: Callable[[], Awaitable[Voice]], kept: dict[Hashable, Voice]) -> Voice:
        """Requests for one voice take turns: the first makes it, and if that one leaves the next takes over."""
        async with self._voice_locks.setdefault(key, asyncio.Lock()):
            kept[key] = voice = kept.pop(key, None) or await make()
        if len(kept) > _KEPT_VOICES:
            del kept[next(iter(kept))]
        return voice

    async def _clone(self, recording: Recording, audio_field: str, text_field: str) -> Voice:
        samples = await asyncio.to_thread(self._check, recording, audio_field, text_field)
        encoded = await self.pipeline.stages[self._speech.reference.name].value(samples)
        return self._processor.cloned_voice(encoded, recording.transcript)

    async def _invent(self, style: Style, seed: int) -> Voice:
        """From a fixed sentence and seed, so that it is the same whatever it goes on to say."""
        cue, count = self._processor.voice_design_prompt(style), 0
        if self._room(cue) < cue.most_tokens:
            needed = len(cue.prompt) + cue.most_tokens
            raise InvalidRequest(f"A built-in voice needs a context of {needed}. Raise --max-model-len.", "voice")
        with self.pipeline.main.submit(TokenEntry(self._request(cue, seed, {}))) as entry:
            while not entry.finish:
                count += len((await next_tokens(entry, count))[0])
            return self._processor.designed_voice(cue, *await next_tokens(entry, 0))
