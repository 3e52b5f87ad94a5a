"""One answer, clip or video, with no HTTP in the way: the pipeline runs in the caller's process."""

import asyncio
import contextlib
import dataclasses
import tempfile
from collections.abc import Callable
from typing import Any

from pydantic import ValidationError

from polystage.cluster.core.schema import validation_error
from polystage.cluster.frontend.served_model import ServedModel
from polystage.cluster.launch.in_process import run_with
from polystage.cluster.launch.planning import launched
from polystage.cluster.launch.terminal import Terminal
from polystage.cluster.tasks.registry import handler_class
from polystage.cluster.tasks.run_input import Reporter, RunInput
from polystage.models.model import Model
from polystage.placement.deployment import ModelSpec, resolve
from polystage.placement.options import Options, read_size
from polystage.platforms.errors import PolystageError


def answer_once(
    model: str,
    question: RunInput,
    options: Options,
    address: str | None,
    terminal: Terminal,
    write: Callable[[str], object] = lambda text: None,
) -> str | bytes:
    """Text also goes to ``write`` as it arrives."""
    (name, options), *others = resolve(model, options)
    if others:
        raise PolystageError(f"{model} has several models. Name one, or use polystage serve or polystage batch.")
    # Whoever runs this could fetch any URL themselves.
    options = dataclasses.replace(options, warm_spares=False, allowed_media_networks="all")
    if question.size and read_size(question.size) and "max_video_size" not in options.explicit:
        options = dataclasses.replace(options, max_video_size=question.size)
    given: Any = None
    with contextlib.ExitStack() as stack:
        stack.callback(terminal.done)

        def accepted(opened: list[Model]) -> None:
            nonlocal given
            try:
                given = handler_class(opened[0].task).read_question(question, opened[0], options)
            except ValidationError as error:
                raise validation_error(error.errors()) from None

        launch = stack.enter_context(launched([ModelSpec(name, options)], address, terminal, accepted))
        (plan,) = launch.plans
        if handler_class(plan.task).has_jobs:  # its job is nobody else's, and it takes up none of theirs
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="polystage-", ignore_cleanup_errors=True))
            plan.options = dataclasses.replace(plan.options, state_dir=folder)
        return run_with(launch, terminal, lambda frontend: _answer(frontend.all[0], given, terminal, write))


async def _answer(model: ServedModel, given: Any, terminal: Terminal, write: Callable[[str], object]) -> str | bytes:
    handler = model.handler
    answering: asyncio.Task[str | bytes] = asyncio.create_task(
        handler.answer(given, Reporter(write, terminal.aside, terminal.doing, terminal.warn))
    )
    while not answering.done():
        await asyncio.wait([answering], timeout=0.1)
        terminal.show_events([status := model.pipeline.status()])
        if handler.has_jobs and status.startup_error and not answering.done():  # a job would wait for ever
            raise PolystageError(status.startup_error)
    return answering.result()
