"""Answers in OpenAI's shapes: one object, or a stream of server-sent events."""

import asyncio
import contextlib
import hashlib
from collections.abc import AsyncGenerator, Callable
from typing import Any, TypeVar

from polystage.cluster.core.errors import RequestError
from polystage.cluster.protocols.cursor import Cursor
from polystage.cluster.protocols.openai.errors import error_body
from polystage.cluster.protocols.openai.generate_schema import ChatRequest, TextRequest
from polystage.cluster.protocols.openai.logprobs import Logprobs
from polystage.cluster.protocols.sse import compact, event
from polystage.cluster.tasks.generate.choices import Generation
from polystage.cluster.tasks.generate.output_processor import Delta, OutputProcessor
from polystage.cluster.tasks.generate.tool_parser import CallPart

_Made = TypeVar("_Made")
_SLICE = 256
_DONE = "data: [DONE]\n\n"


class Reply:
    def __init__(self, body: TextRequest, generation: Generation, model: str, cursor: Cursor | None = None) -> None:
        """With a ``cursor``, its events have ids, and begin after what that has passed."""
        self._body, self._generation, self._cursor = body, generation, cursor
        self._logprobs = Logprobs(generation.spell, body.return_tokens_as_token_ids)
        self._written: dict[int, int] = {}  # characters so far, for each choice that has begun
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        kind = kind if isinstance(body, ChatRequest) else "text_completion"
        self._head = {"id": generation.id, "object": kind, "created": generation.created, "model": model}

    async def to_json(self) -> bytes:
        """The reply that is not streamed."""
        deltas = await self._generation.collect()

        large = len(deltas) > 1 or bool(deltas[0].logprobs or deltas[0].prompt_logprobs)

        def write() -> bytes:
            reply = self._head | {"choices": list(map(self._choice, deltas)), "usage": self._usage()}
            return (_in_slices if large else compact)(reply | self._of_the_prompt(deltas[0])).encode()

        return await _made(write, large)

    async def events(self) -> AsyncGenerator[str, None]:
        options, cursor = self._body.stream_options, self._cursor

        def write() -> str:
            chunk = self._head | ({} if self._written else self._of_the_prompt(delta))
            if options.include_usage:
                chunk |= {"usage": self._usage() if options.continuous_usage_stats else None}
            chunk["choices"] = [self._choice(delta)]
            return event(chunk, _in_slices if delta.prompt_logprobs else compact, cursor.id if cursor else "")

        if cursor and cursor.resumed:
            await asyncio.to_thread(self._skip_written)
        async with contextlib.aclosing(self._generation.deltas()) as deltas:
            async for delta in deltas:
                if cursor:
                    cached = self._generation.choices[delta.index].cached_tokens
                    cursor.advance(delta.index, delta.tokens, bool(delta.finish), cached)
                if delta.has_output or delta.index not in self._written or self._body.return_token_ids:
                    yield await _made(write, bool(delta.prompt_logprobs))
        if options.include_usage and not (cursor and cursor.usage_sent):
            if cursor:
                cursor.mark_usage_sent()
            yield event(self._head | {"choices": [], "usage": self._usage()}, event_id=cursor.id if cursor else "")
        yield _DONE

    @staticmethod
    def error_events(error: RequestError) -> str:
        return event(error_body(error)) + _DONE

    def _skip_written(self) -> None:
        """Carry on from the events that the client had before it resumed."""
        for each in self._generation.choices:
            if each.completion_tokens or each.finished:
                seen = each.request.answer[: each.completion_tokens]
                offsets = self._logprobs.answer_offsets(seen, len(each.echo), each.detokenizer.skipped)
                self._written[each.index] = offsets[-1]

    def _choice(self, delta: Delta) -> dict[str, Any]:
        body, processor, first = self._body, self._generation.choices[delta.index], delta.index not in self._written
        choice: dict[str, Any] = {"index": delta.index}
        text = processor.echo + delta.text if first else delta.text
        if isinstance(body, ChatRequest):
            choice["delta" if body.stream else "message"] = self._message(body, delta, text, first)
            logprobs = None if body.num_top_logprobs is None else self._logprobs.of_chat(delta.tokens, delta.logprobs)
            self._written[delta.index] = 0
        else:
            choice["text"], logprobs = text, self._completion_logprobs(processor, delta, first)
            choice |= self._prompt_fields(processor, delta) if first else {}
        choice |= {"logprobs": logprobs, "finish_reason": delta.finish}
        if delta.finish:
            choice["stop_reason"] = delta.stop_reason
        return choice | {"token_ids": delta.tokens} if body.return_token_ids else choice

    def _message(self, body: ChatRequest, delta: Delta, text: str, first: bool) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant"} if first else {}
        message["content"] = text or (None if delta.calls or delta.reasoning else "")
        if delta.reasoning and body.include_reasoning:  # clients know it by either name
            message |= {"reasoning": delta.reasoning, "reasoning_content": delta.reasoning}
        if delta.calls:
            message["tool_calls"] = [self._call(delta.index, each) for each in delta.calls]
        return message

    def _call(self, choice: int, part: CallPart) -> dict[str, Any]:
        """Its id follows from the reply's, so that it is the same after a resume."""
        place = {"index": part.number} if self._body.stream else {}
        if part.name is None:
            return place | {"function": {"arguments": part.arguments}}
        name = hashlib.sha256(f"{self._generation.id} {choice} {part.number}".encode()).hexdigest()[:24]
        function = {"name": part.name, "arguments": part.arguments}
        return place | {"id": part.id or f"call_{name}", "type": "function", "function": function}

    def _completion_logprobs(self, processor: OutputProcessor, delta: Delta, first: bool) -> dict[str, Any] | None:
        offset, most = self._written.setdefault(delta.index, len(processor.echo)), self._body.num_top_logprobs
        if most is None:
            return None
        tokens, logprobs = delta.tokens, [*delta.logprobs]
        *offsets, self._written[delta.index] = self._logprobs.answer_offsets(
            tokens, offset, processor.detokenizer.skipped
        )
        if first and self._body.echo:
            offsets = self._logprobs.echo_offsets(processor.request.prompt, processor.echo) + offsets
            tokens, logprobs = processor.request.prompt + tokens, [[], *delta.prompt_logprobs, *logprobs]
        return self._logprobs.of_completion(tokens, logprobs, most, offsets)

    def _of_the_prompt(self, delta: Delta) -> dict[str, Any]:
        """vLLM puts these beside a chat's choices, and inside a completion's."""
        chat = isinstance(self._body, ChatRequest)
        return self._prompt_fields(self._generation.choices[delta.index], delta) if chat else {}

    def _prompt_fields(self, processor: OutputProcessor, delta: Delta) -> dict[str, Any]:
        prompt = processor.request.prompt
        fields: dict[str, Any] = {"prompt_token_ids": prompt} if self._body.return_token_ids else {}
        if (most := self._body.prompt_logprobs) is not None:
            fields["prompt_logprobs"] = self._logprobs.of_prompt(prompt, delta.prompt_logprobs, most)
        return fields

    def _usage(self) -> dict[str, Any]:
        firsts = self._generation.choices[:: self._body.n]  # a prompt counts once
        prompt = sum(len(each.request.prompt) for each in firsts)
        completion = sum(each.completion_tokens for each in self._generation.choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens for each in firsts)},
        }


def _in_slices(value: Any) -> str:
    """The same JSON as ``compact`` gives. One call of an encoder holds the GIL, and so every stream, to its end."""
    if isinstance(value, dict):
        return "{" + ",".join(f'"{key}":{_in_slices(each)}' for key, each in value.items()) + "}"
    if not isinstance(value, list) or not value:
        return compact(value)
    if isinstance(value[0], dict) and "finish_reason" in value[0]:
        return f"[{','.join(map(_in_slices, value))}]"
    return f"[{','.join(compact(value[at : at + _SLICE])[1:-1] for at in range(0, len(value), _SLICE))}]"


async def _made(make: Callable[[], _Made], slow: bool) -> _Made:
    return await asyncio.to_thread(make) if slow else make()
