"""Using models from the caller's own process, for the length of one piece of work."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from polystage.cluster.core.request_context import logging_to
from polystage.cluster.frontend.frontend import Frontend
from polystage.cluster.launch.planning import Launched, supervised
from polystage.cluster.launch.terminal import Terminal
from polystage.cluster.protocols.registry import route_of

_Result = TypeVar("_Result")


def run_with(launch: Launched, terminal: Terminal, work: Callable[[Frontend], Awaitable[_Result]]) -> _Result:
    """This process is the deployment's one ingress, with no HTTP."""

    async def whole() -> _Result:
        frontend = await Frontend.join(supervisor, route_of)
        try:
            while not terminal.follow((await supervisor.state.remote()).statuses):
                await asyncio.sleep(0.1)
            await frontend.settled()
            frontend.start()
            return await work(frontend)
        finally:
            # The loop is about to close, and would complain of tasks that have not yet seen their cancellation.
            frontend.close()
            others = asyncio.all_tasks() - {asyncio.current_task()}
            for task in others:
                task.cancel()
            await asyncio.gather(*others, return_exceptions=True)

    with contextlib.ExitStack() as stack:
        if log_file := launch.plans[0].options.log_file:
            stack.enter_context(logging_to(log_file))
        supervisor = stack.enter_context(supervised(launch))
        # On a thread of its own, since the caller's may already run a loop, as in a notebook.
        loop = stack.enter_context(contextlib.closing(asyncio.new_event_loop()))
        task = loop.create_task(whole())
        thread = stack.enter_context(ThreadPoolExecutor(1))
        stack.callback(lambda: loop.call_soon_threadsafe(task.cancel))
        return thread.submit(loop.run_until_complete, task).result()
