"""What a rank's working thread does: set up its device, load its weights, then run steps for as long as it lives."""

import os
import time
import traceback

import torch

from polystage.actors.heap import long_lived
from polystage.actors.mailbox import Mailbox
from polystage.actors.messages import Abort, Assignment, Failed, Load, Loaded, Progress
from polystage.actors.pacer import Pacer
from polystage.actors.rendezvous import Peers
from polystage.engine.request import Output
from polystage.engine.runner import Runner
from polystage.engine.token_engine import TokenEngine, follow
from polystage.models.registry import open_model
from polystage.models.scope import Site
from polystage.placement.plan import size_text
from polystage.platforms.errors import PolystageError
from polystage.platforms.folders import cache_folder
from polystage.platforms.registry import get_platform
from polystage.platforms.selfcheck import Bench, checked


class Worker:
    def __init__(self, assignment: Assignment, address: str, inbox: Mailbox, outbox: Mailbox) -> None:
        self._assignment = assignment
        self._stage = assignment.stage
        self._rank = assignment.stage.ranks[assignment.rank]
        self._address = address
        self._inbox = inbox
        self._outbox = outbox
        self._platform = get_platform(self._rank.card.platform)

    def run(self) -> None:
        try:
            with long_lived():
                runner, peers = self._load()
            if peers.rank == 0:
                self._lead(TokenEngine(runner, self._stage.limits, tell_peers=peers.tell))
            else:
                follow(runner, peers.listen())
        except PolystageError as error:
            self._outbox.put(Failed(str(error), log=self._log_traceback()))
        except BaseException as error:
            cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300]}"
            remedy = self._platform.diagnose(error).remedy or "Run polystage doctor, and report this with its output."
            self._outbox.put(Failed(cause, remedy, self._log_traceback()))

    def _load(self) -> tuple[Runner, Peers]:
        plan, say = self._stage, self._outbox.put
        device, dtype = self._activate(), getattr(torch, plan.dtype)
        say(Progress("fetching weights"))
        stage = open_model(self._assignment.source, self._assignment.revision).stages[plan.name]
        stage.fetch()
        peers = Peers(self._assignment, self._platform, device)
        if len(plan.replica(0)) > 1:
            say(Progress("joining ranks"))
        mesh = peers.join(self._address, announce=say, hear=lambda: self._inbox.take(None)[0])
        say(Progress("preparing kernels"))
        fast = self._platform.kernels(self._rank.card)
        _, outline = stage.build(Site(torch.device("meta"), dtype, fast, mesh, plan.weights))
        kernels, notes = checked(fast, Bench(device, dtype, stage.stored_dtype, plan.limits.block_size, outline.forms))
        model, scope = stage.build(Site(device, dtype, kernels, mesh, plan.weights))
        scope.load(lambda fraction: say(Progress("loading weights", fraction)))
        runner = Runner(model, scope, plan.limits)
        say(Loaded(notes))
        return runner, peers

    def _activate(self) -> torch.device:
        rank = self._rank
        if self._assignment.simulated and not rank.card.host:
            from polystage.platforms.simulator import simulate

            simulate(rank.node_cards)
        device = self._platform.activate(rank.device)
        torch.set_num_threads(rank.threads)
        if not rank.card.host and (free := self._platform.free_memory(device)) < rank.peak:
            raise PolystageError(
                f"It needs {size_text(rank.peak)}, but the card now has only {size_text(free)} free. "
                "Stop the other program that is using it, or start again to plan around it."
            )
        return device

    def _lead(self, engine: TokenEngine) -> None:
        scheduler, pacer = engine.scheduler, Pacer(self._stage.stream_interval)
        while True:
            for message in self._inbox.take(0 if engine.busy else None):
                if isinstance(message, Abort):
                    engine.abort(message.id)
                    pacer.forget(message.id)
                    continue
                try:
                    engine.add(message)
                except ValueError as error:
                    self._outbox.put(Output(message.id, [], "error", f"The engine refused the request: {error}."))
            due = pacer.add(engine.step(), time.monotonic())
            if due or not engine.busy:
                used = scheduler.pool.size - scheduler.pool.available
                self._outbox.put(
                    Load(len(scheduler.running), len(scheduler.waiting), used, scheduler.preemptions), *due
                )

    def _log_traceback(self) -> str | None:
        name = f"{time.strftime('%Y%m%d-%H%M%S')}-{self._stage.name}-rank{self._assignment.rank}-{os.getpid()}.log"
        path = cache_folder() / "logs" / name
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(traceback.format_exc())
        except OSError:
            return None
        return str(path)
