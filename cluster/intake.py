"""Turning a request's body into what the engine runs, with every check that can refuse it."""

import asyncio
import io
import secrets
import uuid
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from polystage.cluster.answer import Answer
from polystage.cluster.api.errors import ApiError
from polystage.cluster.api.schema import ChatRequest, CompletionRequest, Generation, TextRequest
from polystage.cluster.detokenizer import Detokenizer, StopMatcher
from polystage.cluster.encodings import Encodings
from polystage.cluster.media.fetch import Fetcher, data_url
from polystage.cluster.pipeline import Pipeline
from polystage.cluster.prompts import Prompt, Prompts
from polystage.engine.request import Request, Sampling
from polystage.models.config import Config
from polystage.models.model import Model
from polystage.models.text import Text
from polystage.models.vision import STAGE as VISION

_COMPLETION_TOKENS = 16  # OpenAI's default for completions; a chat may use the rest of the context
_MOST_FILES = 64
_MOST_BYTES = {"image": 32 << 20, "video": 256 << 20, "all": 512 << 20}
_HELD = 2 << 30  # bytes of pixels that may wait for the tower, and of vectors that it may be ahead by


class Intake:
    """Making one takes seconds, so do that on a thread."""

    def __init__(self, pipeline: Pipeline, model: Model) -> None:
        plan, stage = pipeline.plan, pipeline.plan.main
        self._pipeline = pipeline
        self._context = stage.limits.max_model_len
        self._vocab_size = model.language.spec.vocab_size
        self._text = Text(model.source)
        vision = model.vision and model.vision.tuned(Config(plan.options.picture_settings()))
        self._prompts = Prompts(plan.model, self._text, vision, self._context)
        self._fetcher = Fetcher(plan.options)
        # Decoding takes memory and time, so few do it at once, and nothing quicker queues behind it.
        self._decoders = {"image": ThreadPoolExecutor(4), "video": ThreadPoolExecutor(2)}
        self._file_bytes = 0  # fetched, and not yet decoded
        self._encodings = None
        if vision:
            tokens = min(stage.cache_tokens * stage.data_parallel, _HELD // (4 * model.language.spec.hidden_size))
            requests = 2 * stage.limits.max_num_seqs * stage.data_parallel
            self._encodings = Encodings(pipeline.stations[VISION].run, tokens, requests)

    def stages(self, body: TextRequest) -> list[str]:
        """Those that it goes through."""
        sees = self._encodings and isinstance(body, ChatRequest) and body.media
        return [VISION] * bool(sees) + [self._pipeline.plan.main.name]

    def ask(self, prompt: str, pictures: Sequence[dict[str, str]] = (), **fields: Any) -> TextRequest:
        """A prompt, after any pictures, as this model takes it: a chat if it has a template."""
        if not self._text.chats and not pictures:
            return CompletionRequest.model_validate({"prompt": prompt, **fields})
        parts = [*({"type": "image_url", "image_url": each} for each in pictures), {"type": "text", "text": prompt}]
        return ChatRequest.model_validate({"messages": [{"role": "user", "content": parts}], **fields})

    async def prove(self, question: str) -> str:
        """A short greedy answer, within whatever context was planned. A model that sees is also shown a picture."""
        if self._encodings and self._text.chats:
            try:
                await (await self.prepare(self.ask(question, [_small_picture()], max_tokens=1))).whole()
            except ApiError as error:
                if error.code != "context_length_exceeded":
                    raise
                raise ApiError(
                    f"A context of {self._context} has no room for a picture. Raise --max-model-len."
                ) from None
        tokens = self._prompt(self.ask(question), {}).tokens[-(self._context // 2) :]
        count = min(_COMPLETION_TOKENS, self._context - len(tokens))
        return (
            await (await self.prepare(CompletionRequest(prompt=tokens, max_tokens=count, temperature=0))).whole()
        ).text

    async def prepare(self, body: TextRequest) -> Answer:
        body.refuse_unimplemented()
        media, files = body.media if isinstance(body, ChatRequest) else {}, dict[str, bytes]()
        self._prompts.check_kinds(media)
        if len(media) > _MOST_FILES:
            message = f"messages has {len(media)} pictures and videos, over the limit of {_MOST_FILES}. Send fewer."
            raise ApiError(message, "messages")
        threads = self._decoders[max(part.kind for part in media.values())] if media else None
        few = asyncio.Semaphore(4)

        async def fetch(param: str) -> None:
            async with few:
                self._check_room()
                files[param] = await self._fetcher.fetch(media[param].source.url, _MOST_BYTES[media[param].kind], param)
                self._file_bytes += len(files[param])
            if sum(map(len, files.values())) > _MOST_BYTES["all"]:
                raise ApiError(f"The files are over the limit of {_MOST_BYTES['all'] >> 20} MiB in all.", param)

        tasks = [asyncio.ensure_future(fetch(param)) for param in media]
        try:
            await asyncio.gather(*tasks)
            return await asyncio.get_running_loop().run_in_executor(threads, self._answer, body, files)
        finally:
            for task in tasks:
                task.cancel()
            self._file_bytes -= sum(map(len, files.values()))

    def _check_room(self) -> None:
        if self._encodings and self._file_bytes + self._encodings.pixel_bytes > _HELD:
            raise ApiError("The server has its limit of pictures in hand. Try again shortly.", status=429)

    def _answer(self, body: TextRequest, files: dict[str, bytes]) -> Answer:
        text, chat = self._text, isinstance(body, ChatRequest)
        if files:
            self._check_room()  # again, since those ahead of it have now been decoded
        prompt = self._prompt(body, files)
        self._check_tokens(prompt.tokens, "messages" if chat else "prompt")
        self._check_tokens(body.stop_token_ids, "stop_token_ids")
        request = Request(
            id=f"{'chatcmpl' if chat else 'cmpl'}-{uuid.uuid4().hex}",
            prompt=prompt.tokens,
            max_tokens=self._max_tokens(body, len(prompt.tokens)),
            sampling=self._sampling(body),
            stop_tokens=body.stop_token_ids + ([] if body.ignore_eos else text.end_tokens),
            positions=prompt.positions,
        )
        skipped = text.special_tokens if body.skip_special_tokens else ()
        detokenizer = Detokenizer(text.decode, skipped, () if chat else prompt.tokens)
        stops = StopMatcher([stop for stop in body.stop if stop], body.include_stop_str_in_output)
        return Answer(self._pipeline.main, request, detokenizer, stops, text.end_tokens, prompt.runs, self._encodings)

    def _prompt(self, body: TextRequest, files: dict[str, bytes]) -> Prompt:
        if isinstance(body, ChatRequest):
            return self._prompts.build(body, files)
        given = body.prompt
        return Prompt(self._text.encode(given, body.add_special_tokens) if isinstance(given, str) else given)

    def _check_tokens(self, tokens: list[int], param: str) -> None:
        if tokens and not 0 <= min(tokens) <= max(tokens) < self._vocab_size:
            raise ApiError(f"{param} has a token id outside the vocabulary, 0 to {self._vocab_size - 1}.", param)

    def _max_tokens(self, body: TextRequest, prompt: int) -> int:
        if isinstance(body, ChatRequest):
            param, asked, default = "messages", body.max_completion_tokens or body.max_tokens, self._context
        else:
            param, asked, default = "prompt", body.max_tokens, _COMPLETION_TOKENS
        if prompt == 0:
            raise ApiError(f"{param} is empty. Send at least one token.", param)
        room = self._context - prompt
        if room < (asked or 1):
            answer = f"{asked} more were asked for" if asked else "the answer needs at least 1"
            remedy = f"Ask for at most {room}, or shorten the prompt." if room > 0 else "Shorten the prompt."
            message = f"This model's maximum context length is {self._context} tokens, but the prompt has {prompt}"
            raise ApiError(f"{message} and {answer}. {remedy}", param, code="context_length_exceeded")
        return asked or min(default, room)

    def _sampling(self, body: Generation) -> Sampling:
        def setting(name: str, neutral: float) -> Any:
            given = getattr(body, name)
            return self._text.defaults.get(name, neutral) if given is None else given

        return Sampling(
            temperature=setting("temperature", 1.0),
            top_k=max(0, setting("top_k", 0)),
            top_p=setting("top_p", 1.0),
            min_p=setting("min_p", 0.0),
            repetition_penalty=setting("repetition_penalty", 1.0),
            presence_penalty=body.presence_penalty,
            frequency_penalty=body.frequency_penalty,
            seed=secrets.randbits(63) if body.seed is None else body.seed,
        )


def _small_picture() -> dict[str, str]:
    from PIL import Image

    Image.linear_gradient("L").resize((56, 56)).save(file := io.BytesIO(), "PNG")
    return {"url": data_url(file.getvalue()), "detail": "low"}
