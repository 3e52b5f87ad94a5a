"""One served model: it checks and tokenises requests, and hands them to its pipeline."""

import asyncio
import contextlib
import secrets
import time
import uuid
from dataclasses import dataclass
from typing import Any

from polystage.actors.messages import Progress
from polystage.cluster.admission import Admission
from polystage.cluster.answer import Answer
from polystage.cluster.api.errors import ApiError
from polystage.cluster.api.schema import ChatRequest, CompletionRequest, Generation
from polystage.cluster.detokenizer import Detokenizer, StopMatcher
from polystage.cluster.pipeline import Pipeline
from polystage.engine.request import Request, Sampling
from polystage.models.text import TemplateRefusal, Text
from polystage.placement.plan import Plan
from polystage.platforms.errors import PolystageError

_FIRST_QUESTION = "What is the capital of France?"
_COMPLETION_TOKENS = 16  # OpenAI's default for completions; a chat may use the rest of the context
_COLDEST = 1e-5  # a lower temperature is taken as zero


@dataclass
class Status:
    state: str  # a replica's, or "draining"
    detail: str | None  # why it is not ready
    obstacle: str | None  # why a launch should give up
    progress: Progress
    first_exchange: tuple[str, str] | None  # the question that proved it, and the answer
    notes: list[str]
    news: list[tuple[float, str]]


class Service:
    def __init__(self, plan: Plan) -> None:
        stage = plan.stages[0]
        self.name = plan.model
        self.created = int(time.time())
        self.max_model_len = stage.limits.max_model_len
        self.pipeline = Pipeline(plan)
        self.admission = Admission(stage.limits.max_num_seqs * stage.data_parallel + plan.options.max_queued_requests)
        self._first_exchange: tuple[str, str] | None = None
        self._failure: str | None = None
        self.starting = asyncio.create_task(self._start())

    @property
    def status(self) -> Status:
        pipeline = self.pipeline
        state, detail = pipeline.best.state, pipeline.best.detail
        if self._failure:
            state, detail = "failed", self._failure
        elif self.admission.draining:
            state, detail = "draining", None
        elif self._first_exchange is None and state == "ready":
            state = "starting"
        # A launch needs every replica and has someone watching, where a running service needs one and keeps trying.
        obstacles = (
            each.detail if each.state in ("failed", "unplaced") else each.load_error for each in pipeline.replicas
        )
        obstacle = self._failure or next(filter(None, obstacles), None)
        return Status(
            state, detail, obstacle, pipeline.progress, self._first_exchange, pipeline.notes, list(pipeline.news)
        )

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
        with contextlib.suppress(asyncio.TimeoutError):
            if self._recovering:
                await asyncio.wait_for(self._recovery(), self.pipeline.plan.options.recovery_timeout)
        if self._first_exchange is None or self.pipeline.best.state != "ready":
            status = self.status
            raise ApiError(f"{self.name} is {status.state}. {status.detail or 'Try again shortly.'}", status=503)
        return await self._prepare(body)

    @property
    def _recovering(self) -> bool:
        return self.pipeline.best.state == "restarting"

    async def _recovery(self) -> None:
        while self._recovering:
            await self.pipeline.next_change()

    def ask(self, prompt: str, **fields: Any) -> ChatRequest | CompletionRequest:
        """A prompt as this model takes it: a chat, or a completion if it has no template."""
        if self._text.chats:
            return ChatRequest.model_validate({"messages": [{"role": "user", "content": prompt}], **fields})
        return CompletionRequest.model_validate({"prompt": prompt, **fields})

    async def _start(self) -> None:
        try:
            await asyncio.to_thread(self._open)
            while self.pipeline.best.state != "ready" or any(
                each.state == "starting" for each in self.pipeline.replicas
            ):
                await self.pipeline.next_change()
            self._first_exchange = _FIRST_QUESTION, await self._prove()
        except Exception as error:
            self._failure = str(error) if isinstance(error, PolystageError) else f"{type(error).__name__}: {error}"
            self.pipeline.stop()

    def _open(self) -> None:
        from polystage.models.registry import open_model  # torch is imported while the ranks start, not before

        model = open_model(self.pipeline.plan.source, self.pipeline.plan.revision)
        self._vocab_size = model.stages[self.pipeline.plan.stages[0].name].spec.vocab_size
        self._text = Text(model.source)

    async def _prove(self) -> str:
        """Answer a real request, within whatever context was planned."""
        tokens = self._encode(self.ask(_FIRST_QUESTION))[-(self.max_model_len // 2) :]
        body = CompletionRequest(prompt=tokens, max_tokens=min(16, self.max_model_len - len(tokens)), temperature=0)
        return (await (await self._prepare(body)).whole()).text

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
