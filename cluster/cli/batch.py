"""``polystage batch``: the models run in the caller's process, with no HTTP in the way."""

import asyncio
import contextlib
import dataclasses
import itertools
import os
import shutil
from pathlib import Path
from typing import IO, Any

from polystage.cluster.batch.output import BatchOutput
from polystage.cluster.batch.runner import BatchRunner
from polystage.cluster.core.errors import RequestError
from polystage.cluster.frontend.frontend import Frontend
from polystage.cluster.launch.in_process import run_with
from polystage.cluster.launch.planning import launched
from polystage.cluster.launch.terminal import Terminal
from polystage.cluster.storage.provenance import CHANGED, fingerprint_of, outdated
from polystage.cluster.storage.threads import run_to_completion
from polystage.cluster.tasks.registry import handler_class
from polystage.models.registry import open_model
from polystage.placement.deployment import ModelSpec, resolve
from polystage.placement.options import Options
from polystage.platforms.errors import PolystageError


def run_batch(
    model: str, source: Path, output: Path, options: Options, address: str | None, terminal: Terminal
) -> None:
    wanted = resolve(model, options)
    names = " ".join(own.served_model_name or _spelled_out(name) for name, own in wanted)
    media = output.with_name(f"{output.name.removesuffix('.jsonl')}-files")
    try:
        with BatchOutput(source, names, output) as batch_output, contextlib.ExitStack() as stack:
            stack.callback(terminal.done)
            if batch_output.left or (
                batch_output.fingerprints and outdated(batch_output.fingerprints, map(_fingerprint, wanted))
            ):
                launch = stack.enter_context(launched(wanted, address, terminal))
                # Its jobs are no server's.
                for plan in (each for each in launch.plans if handler_class(each.task).has_jobs):
                    plan.options = dataclasses.replace(plan.options, state_dir=str(media.absolute() / ".jobs"))
                run_with(launch, terminal, lambda frontend: _run(frontend, batch_output, output, media, terminal))
    except OSError as error:
        where = error.filename or output
        raise PolystageError(f"Cannot write to {where}: {error.strerror}. Mend that, and run this again.") from None
    shutil.rmtree(media / ".jobs", ignore_errors=True)
    failures = f", of which {batch_output.failed:,} failed. Their rows have an error" * bool(batch_output.failed)
    terminal.console.print(f"{output} has the results of all {batch_output.total:,} requests{failures}.")


def _spelled_out(name: str) -> str:
    return str(Path(name).resolve()) if Path(name).is_dir() else name


def _fingerprint(wanted: ModelSpec) -> str:
    name, options = wanted
    return fingerprint_of(
        open_model(name, options.revision, options.trust_remote_code, options.config_overrides), options
    )


def _start_again(batch_output: BatchOutput, output: Path, terminal: Terminal) -> None:
    """The rows so far move to a file beside the output, where the paths of their sound and video still hold."""
    output = output.resolve() if output.is_symlink() else output
    names = (output.with_stem(f"{output.stem}.superseded-{number}") for number in itertools.count(1))
    aside, rows = next(each for each in names if not os.path.lexists(each)), batch_output.total - batch_output.left
    batch_output.start_again(lambda _: output.rename(aside))
    terminal.warn(
        f"A model now has {CHANGED} than those that made {output}, so the batch starts again. "
        f"Its {rows:,} earlier rows are in {aside}."
    )


async def _run(frontend: Frontend, batch_output: BatchOutput, output: Path, media: Path, terminal: Terminal) -> None:
    async def save_file(name: str, file: IO[bytes]) -> dict[str, Any]:
        await run_to_completion(_save, file, media / name)
        return {"path": f"{media.name}/{name}"}

    # Not before the models have started, so that a launch that fails leaves the output as it was.
    await asyncio.wait([each.opening for each in frontend.all])
    if outdated(batch_output.fingerprints, (each.pipeline.fingerprint for each in frontend.all)):
        await run_to_completion(_start_again, batch_output, output, terminal)
    running = asyncio.create_task(BatchRunner(frontend, batch_output, save_file, "").run())
    while not running.done():
        terminal.show_events(frontend.statuses)
        terminal.counting("requests", batch_output.total - batch_output.left, batch_output.total)
        await asyncio.wait([running], timeout=0.2)
    try:
        running.result()
    except RequestError as error:
        raise PolystageError(
            f"{error}\n{batch_output.left:,} requests are not done. Run this again to finish them."
        ) from None


def _save(file: IO[bytes], path: Path) -> None:
    path.parent.mkdir(exist_ok=True)
    with path.open("wb") as target:
        shutil.copyfileobj(file, target)
        target.flush()
        os.fsync(target.fileno())
