"""What a rank's working thread does: set up its device, load its weights, then run steps for as long as it lives."""

import os
import time
import traceback

import torch

from polystage.actors.heap import long_lived
from polystage.actors.mailbox import Mailbox
from polystage.actors.messages import Abort, Assignment, Failed, Load, Loaded, Progress
from polystage.actors.pacer import Pacer
from polystage.engine.request import Output
from polystage.engine.runner import Runner
from polystage.engine.token_engine import TokenEngine
from polystage.models.registry import open_model
from polystage.models.scope import Site
from polystage.platforms.errors import PolystageError
from polystage.platforms.folders import cache_folder
from polystage.platforms.registry import get_platform
from polystage.platforms.selfcheck import Bench, checked


def work(assignment: Assignment, inbox: Mailbox, outbox: Mailbox) -> None:
    try:
        with long_lived():
            engine = _load(assignment, outbox)
        _serve(engine, inbox, outbox, assignment.stage.stream_interval)
    except PolystageError as error:
        outbox.put(Failed(str(error)))
    except BaseException as error:
        summary = str(error).strip().partition("\n")[0][:300]
        outbox.put(Failed(f"{type(error).__name__}: {summary}", _log_traceback(assignment)))


def _load(assignment: Assignment, outbox: Mailbox) -> TokenEngine:
    plan = assignment.stage
    rank = plan.ranks[assignment.rank]
    platform = get_platform(rank.card.platform)
    device, dtype = platform.activate(rank.index), getattr(torch, plan.dtype)
    torch.set_num_threads(rank.threads)

    outbox.put(Progress("fetching weights"))
    stage = open_model(assignment.source, assignment.revision).stages[plan.name]
    stage.fetch()
    outbox.put(Progress("preparing kernels"))
    kernels, notes = checked(
        platform.kernels(rank.card), Bench(device, dtype, stage.stored_dtype, plan.limits.block_size)
    )
    model, scope = stage.build(Site(device, dtype, kernels))
    scope.load(lambda fraction: outbox.put(Progress("loading weights", fraction)))
    engine = TokenEngine(Runner(model, scope, plan.limits), plan.limits)
    outbox.put(Loaded(notes))
    return engine


def _serve(engine: TokenEngine, inbox: Mailbox, outbox: Mailbox, interval: float) -> None:
    scheduler, pacer = engine.scheduler, Pacer(interval)
    while True:
        for message in inbox.take(0 if engine.busy else None):
            if isinstance(message, Abort):
                engine.abort(message.id)
                pacer.forget(message.id)
                continue
            try:
                engine.add(message)
            except ValueError as error:
                outbox.put(Output(message.id, [], "error", f"The engine refused the request: {error}."))
        due = pacer.add(engine.step(), time.monotonic())
        if due or not engine.busy:
            used = scheduler.pool.size - scheduler.pool.available
            outbox.put(Load(len(scheduler.running), len(scheduler.waiting), used, scheduler.preemptions), *due)


def _log_traceback(assignment: Assignment) -> str | None:
    name = f"{time.strftime('%Y%m%d-%H%M%S')}-{assignment.stage.name}-rank{assignment.rank}-{os.getpid()}.log"
    path = cache_folder() / "logs" / name
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(traceback.format_exc())
    except OSError:
        return None
    return str(path)
