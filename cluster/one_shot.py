"""One answer, with no HTTP in the way: the pipeline runs in the caller's process."""

import asyncio
import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from polystage.cluster.api.errors import invalid
from polystage.cluster.api.schema import CompletionRequest
from polystage.cluster.launch import launched
from polystage.cluster.media.fetch import data_url
from polystage.cluster.service import Service
from polystage.cluster.terminal import Terminal
from polystage.placement.deployment import resolve
from polystage.placement.options import Options
from polystage.placement.plan import Plan
from polystage.platforms.errors import PolystageError


def answer_once(
    model: str,
    prompt: str,
    images: Sequence[str],
    fields: dict[str, Any],
    options: Options,
    address: str | None,
    terminal: Terminal,
    write: Callable[[str], object],
) -> None:
    """``images`` are files or URLs, and ``fields`` are a request body's. The answer goes to ``write`` as it comes."""
    try:
        CompletionRequest.model_validate({"prompt": prompt, **fields})
    except ValidationError as error:
        raise invalid(error.errors()) from None
    pictures = [{"url": _url(each)} for each in images]
    model, options = resolve(model, options)
    # Whoever runs this could fetch those URLs themselves.
    options = dataclasses.replace(options, warm_spares=False, allowed_media_networks="all")
    with contextlib.ExitStack() as stack:
        stack.callback(terminal.done)
        plan = stack.enter_context(launched(model, options, address, terminal))
        # On a thread of its own, since the caller's may already run a loop, as in a notebook.
        loop = stack.enter_context(contextlib.closing(asyncio.new_event_loop()))
        task = loop.create_task(_answer(plan, prompt, fields | {"pictures": pictures}, terminal, write))
        thread = stack.enter_context(ThreadPoolExecutor(1))
        stack.callback(lambda: loop.call_soon_threadsafe(task.cancel))
        thread.submit(loop.run_until_complete, task).result()


def _url(image: str) -> str:
    if image.lower().startswith(("http://", "https://", "data:")):
        return image
    try:
        return data_url(Path(image).expanduser().read_bytes())
    except OSError as error:
        raise PolystageError(f"Cannot read the picture {image}: {error.strerror}.") from None


async def _answer(
    plan: Plan, prompt: str, fields: dict[str, Any], terminal: Terminal, write: Callable[[str], object]
) -> None:
    service = Service(plan)
    try:
        while not terminal.follow(service.status):
            await asyncio.sleep(0.05)
        answer = await service.accept(service.intake.result().ask(prompt, **fields))
        async for piece in answer.pieces():
            terminal.news(list(service.pipeline.news))
            write(piece.text)
    finally:
        service.stop()
        # The loop is about to close, and would complain of tasks that have not yet seen their cancellation.
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)
