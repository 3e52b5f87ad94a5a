"""What a rank's working thread does: set up its device, load its weights, then run steps for as long as it lives."""

import dataclasses
import functools
import os
import re
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from polystage.actors.protocol import wire
from polystage.actors.protocol.messages import FETCHING, JOINING, Assignment, Failed, Loaded, Progress
from polystage.actors.ray_env.gc_freeze import long_lived
from polystage.actors.worker.core_lock import CoreLock
from polystage.actors.worker.kv_connector.consumer import Consumer
from polystage.actors.worker.kv_connector.producer import Producer
from polystage.actors.worker.kv_connector.rank import TransferRank
from polystage.actors.worker.loops import BatchLoop, DiffusionLoop, Loop, TokenLoop
from polystage.actors.worker.message_queue import MessageQueue
from polystage.actors.worker.rendezvous import Peers
from polystage.actors.worker.watchdog import Watchdog
from polystage.engine.diffusion_engine import follow_denoise_steps
from polystage.engine.expert_balancer import ExpertBalancer
from polystage.engine.graph_runner import on_any_rank
from polystage.engine.model_runner import ModelRunner
from polystage.engine.token_engine import follow_driver
from polystage.models.checkpoint.fingerprint import weights_fingerprint
from polystage.models.registry import open_model
from polystage.models.stage import BatchStage, DiffusionStage, Stage, TokenStage
from polystage.models.weight_builder import ModelContext, WeightBuilder
from polystage.placement.kernel_trace import Shard, check_config
from polystage.placement.plan import size_text
from polystage.platforms.base import Severity
from polystage.platforms.cards import Card
from polystage.platforms.collectives import Mesh
from polystage.platforms.cpu.mkl import warm_up_mkl
from polystage.platforms.errors import PolystageError
from polystage.platforms.folders import cache_folder
from polystage.platforms.kernels import Kernels
from polystage.platforms.registry import get_platform
from polystage.platforms.selfcheck import CheckConfig, FaultyCard, verified_dispatch, verified_kernels

_VACATING = 30.0  # seconds for the rank before this one to give its card's memory back
_METERING = 2.0  # seconds
_LOGS_KEPT = 2000  # the newest. A rank that keeps failing would otherwise fill the disk
_FAULTY_CARD = (
    "Update its driver, or leave it out. If only large steps are wrong, lower --max-num-batched-tokens. "
    "Report this with the output of polystage doctor MODEL."
)
_CUT_OFF = re.compile(r"Connection (closed|reset) by peer|Broken pipe|remote process exited")


def preload(card: Card) -> None:
    """Import the kernels for this kind of card. A host's can be run too, which loads their machine code."""
    kernels = get_platform(card.platform).kernels(card)
    if card.host:
        torch.set_num_threads(1)
        verified_kernels(kernels, CheckConfig(torch.device("cpu"), torch.float32, torch.bfloat16, card.block_size))


class Worker:
    def __init__(
        self, assignment: Assignment, address: str, folder: Path, inbox: MessageQueue, emit: Callable[..., None]
    ) -> None:
        """``address`` is its node's, and ``folder`` is one that the ranks on that node share."""
        self._assignment = assignment
        self._stage = assignment.stage
        self._rank = assignment.stage.ranks[assignment.rank]
        self._address = address
        self._folder = folder
        self._inbox = inbox
        self._emit = emit
        self._platform = get_platform(self._rank.card.platform)
        self.watchdog = Watchdog(assignment.hang_timeout, self._stage.limits.steps_in_flight)
        self.balancer: ExpertBalancer | None = None
        self._loaded_on: torch.device | None = None
        self._memory, self._metered = 0, 0.0

    def run(self) -> None:
        try:
            with long_lived():
                work = self._load()
            work()
        except BaseException as error:
            self._emit(self._explain(error))

    def used_memory(self) -> int:
        """In bytes, read again every few seconds."""
        if self._loaded_on is not None and time.monotonic() > self._metered + _METERING:
            self._memory, self._metered = self._platform.used_memory(self._loaded_on), time.monotonic()
        return self._memory

    def _explain(self, error: BaseException) -> Failed:
        if isinstance(error, FaultyCard):
            return Failed(str(error), _FAULTY_CARD, severity=Severity.HARDWARE.value, raised=True)
        if isinstance(error, PolystageError):
            return Failed(str(error), log=self._log_traceback(), raised=True)
        severity, remedy = self._platform.diagnose(error)
        cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300]}"
        cut_off = isinstance(error, EOFError | ConnectionError) or bool(_CUT_OFF.search(str(error)))
        remedy = remedy or "Run polystage doctor, and report this with its output."
        return Failed(cause, remedy, self._log_traceback(), severity.value, raised=not cut_off, cut_off=cut_off)

    def _load(self) -> Callable[[], None]:
        """Returns what it is to do from then on."""
        plan, emit = self._stage, self._emit
        device, dtype = self._activate(), getattr(torch, plan.dtype)
        emit(FETCHING)
        whole = open_model(*self._assignment.origin)
        stage = plan.stage_of(whole)
        if isinstance(stage, TokenStage):
            stage = stage.for_length(plan.limits.max_model_len)
        stage.fetch()
        peers = Peers(self._assignment, self._platform, device)
        if len(plan.ranks) > 1:
            emit(JOINING)
        mesh = peers.join(self._address, announce=emit, discover=lambda: self._inbox.take(None)[0])
        emit(Progress("preparing kernels"))
        kernels, notes = self._checked_kernels(stage, device, mesh, peers)
        model, builder = stage.build(ModelContext(device, dtype, kernels, mesh, plan.weights, plan.tile))
        builder.load(lambda fraction: emit(Progress("loading weights", fraction)))
        stage.verify(model, builder)
        work = self._work(stage, model, builder, peers, notes)
        self._loaded_on = device
        emit(Loaded(notes, weights_fingerprint(whole.source, stage.files)))
        return work

    def _checked_kernels(
        self, stage: Stage[Any], device: torch.device, mesh: Mesh, peers: Peers
    ) -> tuple[Kernels, list[str]]:
        shard = Shard.of(self._stage, self._assignment.rank)
        fast = dataclasses.replace(shard.kernels, capture=None) if self._stage.enforce_eager else shard.kernels
        config = check_config(stage, shard, device)
        kernels, notes = verified_kernels(fast, config)
        kernels, more = verified_dispatch(kernels, mesh, config, peers.another_experts_group)
        notes += more
        if not shard.card.host:
            self._platform.free_memory(device)  # the weights must not be scattered over what the probes left cached
        # Ranks that split a layer capture together or not at all, since capturing runs their collectives.
        if fast.capture and on_any_rank(not kernels.capture, mesh, device):
            kernels = dataclasses.replace(kernels, capture=None)
        return kernels, notes

    def _activate(self) -> torch.device:
        rank = self._rank
        if self._assignment.simulated and not rank.card.host:
            from polystage.platforms.simulator import simulate

            simulate(rank.node_cards)
        warm_up_mkl()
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

    def _work(
        self, stage: Stage[Any], model: Any, builder: WeightBuilder, peers: Peers, notes: list[str]
    ) -> Callable[[], None]:
        plan = self._stage
        loop: Loop
        cores = CoreLock(self._folder / plan.turns if plan.turns and peers.rank == 0 else None)
        if plan.turns and peers.rank and peers.coordinator:
            # Rank 0 takes the cores for the whole replica, so the other drivers' wait for it may be of any length.
            peers.coordinator.around_exchange = self.watchdog.paused
        if isinstance(stage, BatchStage):
            self._emit(Progress("running a first job"))
            with torch.inference_mode():
                wire.encode(model([stage.dummy_inputs(None)]))
            loop = BatchLoop(self.watchdog, model, stage.size, plan.limits)
        elif isinstance(stage, DiffusionStage):
            self._emit(Progress("running a first job"))
            follow_denoise_steps(model, [stage.dummy_inputs(None)])
            if peers.rank:
                return functools.partial(follow_denoise_steps, model, peers.commands())
            stage.prepare()
            loop = DiffusionLoop(self.watchdog, model, stage, peers.broadcast)
        else:
            runner = ModelRunner(model, builder, plan.limits)
            notes += runner.record()
            transfers = TransferRank(runner, plan.limits, self._address) if plan.role else None
            self.balancer = runner.balancer
            if not peers.drives:
                commands = transfers.follow(peers.commands()) if transfers else peers.commands()
                return functools.partial(follow_driver, runner, commands)
            loop = TokenLoop(
                self.watchdog, runner, plan.limits, plan.stream_interval, peers.broadcast, peers.coordinator
            )
            if transfers:
                kind, size = Producer if plan.role == "prefill" else Consumer, len(plan.ranks) // plan.parallel.data
                loop.connector = kind(loop.engine, transfers, size, peers.broadcast, self._inbox.put)
                if kind is Producer:
                    self._emit(loop.connector.endpoint)
        return functools.partial(loop.run, self._inbox, self._emit, cores, self._recoverable)

    def _recoverable(self, error: BaseException) -> bool:
        """Only a lone rank can retry in place: its peers would have gone on into the next collective."""
        return len(self._stage.ranks) == 1 and self._platform.diagnose(error).severity is Severity.MEMORY

    def _log_traceback(self) -> str | None:
        name = f"{time.strftime('%Y%m%d-%H%M%S')}-{self._stage.name}-rank{self._assignment.rank}-{os.getpid()}.log"
        path = cache_folder() / "logs" / name
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(traceback.format_exc())
            for old in sorted(path.parent.glob("*-rank*.log"))[:-_LOGS_KEPT]:
                old.unlink(missing_ok=True)
        except OSError:
            return None
        return str(path)
