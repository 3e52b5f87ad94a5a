"""One served model: it checks and tokenises requests, and hands them to its pipeline."""

import asyncio
import dataclasses
import secrets
import time
import uuid
from dataclasses import dataclass
from typing import Any

from polystage.actors.messages import Progress
from polystage.cluster.answer import Answer
from polystage.cluster.api.errors import ApiError
from polystage.cluster.api.schema import ChatRequest, CompletionRequest, Generation
from polystage.cluster.detokenizer import Detokenizer, StopMatcher
from polystage.cluster.pipeline import Pipeline
from polystage.engine.request import Request, Sampling
from polystage.models.text import TemplateRefusal, Text
from polystage.placement.plan import Plan
from polystage.platforms.errors import PolystageError

FIRST_QUESTION = "What is the capital of France?"
_COMPLETION_TOKENS = 16  # OpenAI's default for completions; a chat may use the rest of the context
_COLDEST = 1e-5  # a lower temperature is taken as zero


@dataclass
class Status:
    state: str  # "starting", "ready" or "failed"
    progress: Progress
    failure: str | None
    first_answer: str | None
    notes: list[str]


class Service:
    def __init__(self, plan: Plan) -> None:
        self.name = plan.model
        self.created = int(time.time())
        self.max_model_len = plan.stages[0].limits.max_model_len
        self.pipeline = Pipeline(plan)
        self._first_answer: str | None = None
        self._failure: str | None = None
        self.starting = asyncio.create_task(self._start())

    @property
    def status(self) -> Status:
        failure = self._failure or self.pipeline.failure
        state = "failed" if failure else "starting" if self._first_answer is None else "ready"
        return Status(state, self.pipeline.progress, failure, self._first_answer, self.pipeline.plan.notes)

    def stop(self) -> None:
        self.starting.cancel()
        self.pipeline.stop()

    def check_name(self, name: str) -> None:
        if name != self.name:
            message = f"The model {name[:200]} does not exist. This server has {self.name}."
            raise ApiError(message, "model", 404, "model_not_found")

    async def accept(self, body: ChatRequest | CompletionRequest) -> Answer:
        """Check a request in full. Whatever is wrong with it is raised here, before any reply has begun."""
        self.check_name(body.model or self.name)
        status = self.status
        if status.state != "ready":
            raise ApiError(status.failure or f"{self.name} is still starting. Try again shortly.", status=503)
        return await self._prepare(body)

    def ask(self, prompt: str, **fields: Any) -> ChatRequest | CompletionRequest:
        """A prompt as this model takes it: a chat, or a completion if it has no template."""
        if self._text.chats:
            return ChatRequest.model_validate({"messages": [{"role": "user", "content": prompt}], **fields})
        return CompletionRequest.model_validate({"prompt": prompt, **fields})

    async def _start(self) -> None:
        try:
            await asyncio.gather(self.pipeline.start(), asyncio.to_thread(self._open))
            self._first_answer = await self._prove()
        except Exception as error:
            self._failure = str(error) if isinstance(error, PolystageError) else f"{type(error).__name__}: {error}"
            self.pipeline.stop()

    def _open(self) -> None:
        from polystage.models.registry import open_model  # torch is imported while the ranks start, not before

        model = open_model(self.pipeline.plan.source, self.pipeline.plan.revision)
        self._vocab_size = model.stages[self.pipeline.plan.stages[0].name].spec.vocab_size
        self._text = Text(model.source)

    async def _prove(self) -> str:
        """Have each replica answer a real request, within whatever context was planned."""
        tokens = self._encode(self.ask(FIRST_QUESTION))[-(self.max_model_len // 2) :]
        body = CompletionRequest(prompt=tokens, max_tokens=min(16, self.max_model_len - len(tokens)), temperature=0)
        answers = [dataclasses.replace(await self._prepare(body), replica=n) for n in range(self.pipeline.replicas)]
        return (await asyncio.gather(*(answer.whole() for answer in answers)))[0].text

    async def _prepare(self, body: ChatRequest | CompletionRequest) -> Answer:
        body.refuse_unimplemented()
        text, chat = self._text, isinstance(body, ChatRequest)
        prompt = await asyncio.to_thread(self._encode, body)
        self._check_tokens(prompt, "messages" if chat else "prompt")
        self._check_tokens(body.stop_token_ids, "stop_token_ids")
        request = Request(
            id=f"{'chatcmpl' if chat else 'cmpl'}-{uuid.uuid4().hex}",
            prompt=prompt,
            max_tokens=self._max_tokens(body, len(prompt)),
            sampling=self._sampling(body),
            stop_tokens=body.stop_token_ids + ([] if body.ignore_eos else text.end_tokens),
        )
        skipped = text.special_tokens if body.skip_special_tokens else ()
        detokenizer = Detokenizer(text.decode, skipped, () if chat else prompt)
        stops = StopMatcher([stop for stop in body.stop if stop], body.include_stop_str_in_output)
        return Answer(self.pipeline, request, detokenizer, stops, text.end_tokens)

    def _encode(self, body: ChatRequest | CompletionRequest) -> list[int]:
        if isinstance(body, CompletionRequest):
            return (
                self._text.encode(body.prompt, body.add_special_tokens) if isinstance(body.prompt, str) else body.prompt
            )
        if not self._text.chats:
            raise ApiError(f"{self.name} has no chat template. Use /v1/completions.", "messages")
        # Templates know the developer role by its older name.
        messages = [each.model_dump() | {"role": each.role.replace("developer", "system")} for each in body.messages]
        try:
            return self._text.encode_chat(messages)
        except TemplateRefusal as refusal:
            raise ApiError(f"The model's chat template refused the messages: {refusal}", "messages") from None

    def _check_tokens(self, tokens: list[int], param: str) -> None:
        if tokens and not 0 <= min(tokens) <= max(tokens) < self._vocab_size:
            raise ApiError(f"{param} has a token id outside the vocabulary, 0 to {self._vocab_size - 1}.", param)

    def _max_tokens(self, body: ChatRequest | CompletionRequest, prompt: int) -> int:
        if isinstance(body, ChatRequest):
            param, asked, default = "messages", body.max_completion_tokens or body.max_tokens, self.max_model_len
        else:
            param, asked, default = "prompt", body.max_tokens, _COMPLETION_TOKENS
        if prompt == 0:
            raise ApiError(f"{param} is empty. Send at least one token.", param)
        room = self.max_model_len - prompt
        if room < (asked or 1):
            answer = f"{asked} more were asked for" if asked else "the answer needs at least 1"
            remedy = f"Ask for at most {room}, or shorten the prompt." if room > 0 else "Shorten the prompt."
            message = f"This model's maximum context length is {self.max_model_len} tokens, but the prompt has {prompt}"
            raise ApiError(f"{message} and {answer}. {remedy}", param, code="context_length_exceeded")
        return asked or min(default, room)

    def _sampling(self, body: Generation) -> Sampling:
        def setting(name: str, neutral: float) -> Any:
            given = getattr(body, name)
            return self._text.defaults.get(name, neutral) if given is None else given

        temperature = setting("temperature", 1.0)
        return Sampling(
            temperature=temperature if temperature >= _COLDEST else 0.0,
            top_k=max(0, setting("top_k", 0)),
            top_p=setting("top_p", 1.0),
            min_p=setting("min_p", 0.0),
            repetition_penalty=setting("repetition_penalty", 1.0),
            presence_penalty=body.presence_penalty,
            frequency_penalty=body.frequency_penalty,
            seed=secrets.randbits(63) if body.seed is None else body.seed,
        )
