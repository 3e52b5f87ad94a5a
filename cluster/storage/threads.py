"""Using the disk from the event loop, which must never wait for it."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from typing import Any, TypeVar

_Result = TypeVar("_Result")


async def run_to_completion(work: Callable[..., _Result], *arguments: Any) -> _Result:
    """On a thread, which cannot be stopped. So cancelling waits for it, and a job's lock outlasts its writes."""
    working = asyncio.ensure_future(asyncio.to_thread(work, *arguments))
    try:
        return await asyncio.shield(working)
    except asyncio.CancelledError:
        while not working.done():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait([working])
        working.exception()  # nobody is left to hear of it
        raise


@contextlib.asynccontextmanager
async def closed_on_a_thread() -> AsyncIterator[contextlib.ExitStack]:
    """A stack for things that block as they close."""
    stack = contextlib.ExitStack()
    try:
        yield stack
    finally:
        await run_to_completion(stack.close)
