"""What a rank's working thread does: set up its device, load its weights, then run steps for as long as it lives."""

import functools
import os
import re
import time
import traceback

import torch

from polystage.actors.heap import long_lived
from polystage.actors.mailbox import Mailbox
from polystage.actors.messages import FETCHING, JOINING, Abort, Assignment, Failed, Load, Loaded, Progress
from polystage.actors.pacer import Pacer
from polystage.actors.rendezvous import Peers
from polystage.actors.watchdog import Watchdog
from polystage.engine.request import Output
from polystage.engine.runner import Runner
from polystage.engine.token_engine import Order, TokenEngine, follow
from polystage.models.registry import open_model
from polystage.models.scope import Site
from polystage.placement.plan import size_text
from polystage.platforms.base import Damage
from polystage.platforms.cards import Card
from polystage.platforms.errors import PolystageError
from polystage.platforms.folders import cache_folder
from polystage.platforms.registry import get_platform
from polystage.platforms.selfcheck import Bench, checked

_VACATING = 30.0  # seconds for the rank before this one to give its card's memory back
_CUT_OFF = re.compile(r"Connection (closed|reset) by peer|Broken pipe|remote process exited")


def warm(card: Card) -> None:
    """Import the kernels for this kind of card. A host's can be run too, which loads their machine code."""
    kernels = get_platform(card.platform).kernels(card)
    if card.host:
        torch.set_num_threads(1)
        checked(kernels, Bench(torch.device("cpu"), torch.float32, torch.bfloat16, card.block_size))


class Worker:
    def __init__(self, assignment: Assignment, address: str, inbox: Mailbox, outbox: Mailbox) -> None:
        self._assignment = assignment
        self._stage = assignment.stage
        self._rank = assignment.stage.ranks[assignment.rank]
        self._address = address
        self._inbox = inbox
        self._outbox = outbox
        self._platform = get_platform(self._rank.card.platform)
        self.watchdog = Watchdog(assignment.hang_timeout, self._stage.limits.steps_in_flight)

    def run(self) -> None:
        try:
            with long_lived():
                runner, peers = self._load()
            if peers.rank == 0:
                self._lead(TokenEngine(runner, self._stage.limits, tell_peers=functools.partial(self._tell, peers)))
            else:
                follow(runner, peers.listen())
        except BaseException as error:
            self._outbox.put(self._explain(error))

    def _explain(self, error: BaseException) -> Failed:
        if isinstance(error, PolystageError):
            return Failed(str(error), log=self._log_traceback(), raised=True)
        damage, remedy = self._platform.diagnose(error)
        cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300]}"
        cut_off = isinstance(error, EOFError | ConnectionError) or bool(_CUT_OFF.search(str(error)))
        remedy = remedy or "Run polystage doctor, and report this with its output."
        return Failed(cause, remedy, self._log_traceback(), damage.value, raised=not cut_off, cut_off=cut_off)

    def _load(self) -> tuple[Runner, Peers]:
        plan, say = self._stage, self._outbox.put
        device, dtype = self._activate(), getattr(torch, plan.dtype)
        say(FETCHING)
        stage = open_model(self._assignment.source, self._assignment.revision).stages[plan.name]
        stage.fetch()
        peers = Peers(self._assignment, self._platform, device)
        if len(plan.ranks) > 1:
            say(JOINING)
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
        deadline = time.monotonic() + _VACATING
        while not rank.card.host and (free := self._platform.free_memory(device)) < rank.peak:
            if time.monotonic() > deadline:
                raise PolystageError(
                    f"It needs {size_text(rank.peak)}, but the card now has only {size_text(free)} free. "
                    "Stop the other program that is using it, or start again to plan around it."
                )
            time.sleep(0.2)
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
            due = pacer.add(self._step(engine), time.monotonic())
            if due or not engine.busy:
                used = scheduler.pool.size - scheduler.pool.available
                self._outbox.put(
                    Load(len(scheduler.running), len(scheduler.waiting), used, scheduler.preemptions), *due
                )

    def _tell(self, peers: Peers, order: Order) -> None:
        if order is not None:
            self.watchdog.expect(order)
        peers.tell(order)

    def _step(self, engine: TokenEngine) -> list[Output]:
        self.watchdog.begin()
        try:
            return engine.step()
        except (RuntimeError, MemoryError) as error:
            recoverable = len(self._stage.ranks) == 1 and self._platform.diagnose(error).damage is Damage.MEMORY
            if recoverable and engine.retreat():
                return []
            raise
        finally:
            self.watchdog.end()

    def _log_traceback(self) -> str | None:
        name = f"{time.strftime('%Y%m%d-%H%M%S')}-{self._stage.name}-rank{self._assignment.rank}-{os.getpid()}.log"
        path = cache_folder() / "logs" / name
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(traceback.format_exc())
        except OSError:
            return None
        return str(path)
