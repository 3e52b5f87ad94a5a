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
from polystage.cluster.storage.threads import to_its_end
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
        with BatchOutput(source, names, output) as ledger, contextlib.ExitStack() as stack:
            stack.callback(terminal.done)
            if ledger.left or (ledger.fingerprints and outdated(ledger.fingerprints, map(_fingerprint, wanted))):
                plans = stack.enter_context(launched(wanted, address, terminal))
                for plan in (each for each in plans if handler_class(each.task).has_jobs):  # its jobs are no server's
                    plan.options = dataclasses.replace(plan.options, state_dir=str(media.absolute() / ".jobs"))
                run_with(plans, terminal, lambda services: _run(services, ledger, output, media, terminal))
    except OSError as error:
        where = error.filename or output
        raise PolystageError(f"Cannot write to {where}: {error.strerror}. Mend that, and run this again.") from None
    shutil.rmtree(media / ".jobs", ignore_errors=True)
    failures = f", of which {ledger.failed:,} failed. Their rows have an error" * bool(ledger.failed)
    terminal.console.print(f"{output} has the results of all {ledger.total:,} requests{failures}.")


def _spelled_out(name: str) -> str:
    return str(Path(name).resolve()) if Path(name).is_dir() else name


def _fingerprint(wanted: ModelSpec) -> str:
    name, options = wanted
    return fingerprint_of(open_model(name, options.revision, options.trust_remote_code), options)


def _start_again(ledger: BatchOutput, output: Path, terminal: Terminal) -> None:
    """The rows so far move to a file beside the output, where the paths of their sound and video still hold."""
    output = output.resolve() if output.is_symlink() else output
    names = (output.with_stem(f"{output.stem}.superseded-{number}") for number in itertools.count(1))
    aside, rows = next(each for each in names if not os.path.lexists(each)), ledger.total - ledger.left
    ledger.start_again(lambda _: output.rename(aside))
    terminal.warn(
        f"A model now has {CHANGED} than those that made {output}, so the batch starts again. "
        f"Its {rows:,} earlier rows are in {aside}."
    )


async def _run(services: Frontend, ledger: BatchOutput, output: Path, media: Path, terminal: Terminal) -> None:
    async def shelve(name: str, file: IO[bytes]) -> dict[str, Any]:
        await to_its_end(_save, file, media / name)
        return {"path": f"{media.name}/{name}"}

    # Not before the models have started, so that a launch that fails leaves the output as it was.
    await asyncio.wait([each.opening for each in services.all])
    if outdated(ledger.fingerprints, (each.pipeline.fingerprint for each in services.all)):
        await to_its_end(_start_again, ledger, output, terminal)
    running = asyncio.create_task(BatchRunner(services, ledger, shelve, "").run())
    while not running.done():
        terminal.news(services.statuses)
        terminal.counting("requests", ledger.total - ledger.left, ledger.total)
        await asyncio.wait([running], timeout=0.2)
    try:
        running.result()
    except RequestError as error:
        raise PolystageError(
            f"{error}\n{ledger.left:,} requests are not done. Run this again to finish them."
        ) from None


def _save(file: IO[bytes], path: Path) -> None:
    path.parent.mkdir(exist_ok=True)
    with path.open("wb") as target:
        shutil.copyfileobj(file, target)
        target.flush()
        os.fsync(target.fileno())
