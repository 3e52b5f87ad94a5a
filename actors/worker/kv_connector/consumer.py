"""A decode engine's side of KV transfers.

A transfer opens once the scheduler has admitted its sequence, and ends in one of three ways. The sequence is aborted.
It is preempted, and later recomputed like any other. Or it is resumed from what every rank has, be that all or nothing.
"""

import contextlib
import itertools
import logging
import threading
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from polystage.actors.protocol import wire
from polystage.actors.worker.kv_connector.channel import Channel, describe, in_background
from polystage.actors.worker.kv_connector.connector import Connector
from polystage.actors.worker.kv_connector.messages import Close, Open, Staged, Store, Want, digest_of, name_of
from polystage.engine.kv_transfer import Extent, Location
from polystage.engine.request import KVEndpoint, Request
from polystage.engine.sequence import Sequence

_log = logging.getLogger(__name__)


@dataclass
class _Transfer:
    sequence: Sequence
    source: KVEndpoint
    extent: Extent
    arrived: int  # every rank has all the chunks before this position
    cached: int = 0  # as ``Frame.cached``
    staged: dict[int, dict[str, int]] = field(default_factory=lambda: defaultdict(dict))  # start, then rank, to stop
    channel: Channel | None = None
    ended: threading.Event = field(default_factory=threading.Event)


class _Broken(NamedTuple):
    transfer: int
    cause: str


class Consumer(Connector):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._queued: dict[str, Sequence] = {}  # not yet admitted, by request id
        self._transfers: dict[int, _Transfer] = {}
        self._numbers, self._encoded_members = itertools.count(), wire.encode(self._members)

    def add(self, request: Request) -> None:
        self._engine.add(request)
        sequence, wanted = self._engine.scheduler[request.id], request.kv_transfer and request.kv_transfer.source
        # Prompt logprobs need every position's logits.
        if wanted and len(sequence.tokens) > 1 and sequence.prompt_logprobs is None:
            sequence.pause, self._queued[request.id] = 0, sequence

    def abort(self, request_id: str) -> None:
        self._queued.pop(request_id, None)
        for number in [number for number, each in self._transfers.items() if each.sequence.request.id == request_id]:
            self._close(number)
        self._engine.abort(request_id)

    def _advance(self, events: list[Any]) -> None:
        # First, since the blocks of one that was preempted may be another's by now.
        for number in [number for number, each in self._transfers.items() if not each.sequence.receiving]:
            self._end(number, "the request was preempted")
        if reports := [each for each in events if isinstance(each, Staged) and each.frame.transfer in self._transfers]:
            self._command(Store())
            for report in reports:
                self._count(report)
        for event in events:
            if isinstance(event, _Broken) and event.transfer in self._transfers:
                self._end(*event)
        for name in [name for name, each in self._queued.items() if each.tables or not each.receiving]:
            if (sequence := self._queued.pop(name)).receiving:
                self._open(sequence)

    def _open(self, sequence: Sequence) -> None:
        limits, request, number = self._engine.scheduler.limits, sequence.request, next(self._numbers)
        assert request.kv_transfer and request.kv_transfer.source
        source = request.kv_transfer.source
        windows, sizes = [each.window for each in limits.windows], (source.block_size, limits.block_size)
        extent = Extent.of(sequence.scheduled, len(sequence.tokens) - 1, windows, sizes)
        transfer = self._transfers[number] = _Transfer(sequence, source, extent, extent.start)
        self._command(Open(number, extent, Location.of(sequence, limits)))
        want = Want(request.kv_transfer.key, digest_of(request), number, extent, limits, self._encoded_members)
        in_background(self._ask, transfer, want)

    def _ask(self, transfer: _Transfer, want: Want) -> None:
        cause = "the prefill engine gave it up"
        try:
            with contextlib.closing(Channel.dial(transfer.source, self._rank.timeout)) as channel:
                transfer.channel = channel
                if not transfer.ended.is_set():
                    channel.send(want)
                    channel.keep_alive()
        except Exception as error:
            cause = describe(error)
        if not transfer.ended.is_set():
            self._post(_Broken(want.transfer, cause))

    def _count(self, report: Staged) -> None:
        """Once it has been stored."""
        frame = report.frame
        if (transfer := self._transfers.get(frame.transfer)) is None:
            return
        if report.rank not in transfer.staged[frame.start]:  # each frame that is empty may report it again
            self.counts.bytes += report.nbytes
        transfer.cached, before = frame.cached, transfer.arrived
        transfer.staged[frame.start][report.rank] = frame.stop
        while len(stops := transfer.staged[transfer.arrived]) == len(self._members):
            transfer.arrived = min(stops.values())
        if transfer.arrived > before:
            self.counts.tokens += transfer.arrived - before
            self._engine.scheduler.cache.receive(transfer.sequence, transfer.arrived, transfer.extent.firsts)
        if transfer.arrived == transfer.extent.end:
            self._end(frame.transfer)

    def _end(self, number: int, cause: str | None = None) -> None:
        transfer, scheduler = self._close(number), self._engine.scheduler
        sequence, arrived, extent = transfer.sequence, transfer.arrived, transfer.extent
        self.counts.transfers += 1
        if cause:
            self.counts.failures += 1
            text = "A KV transfer from %s stopped at position %d of %d, and the rest is computed here: %s."
            _log.warning(text, name_of(transfer.source), arrived, extent.end, cause)
        if not sequence.receiving:
            return
        if cause and not scheduler.cache.resumes_anywhere:
            sequence.cached = None
            scheduler.resume(sequence, None)
            return
        sequence.transferred = arrived - extent.firsts[0]
        sequence.cached = max(sequence.cached or 0, min(transfer.cached, arrived, len(sequence.request.prompt)))
        scheduler.resume(sequence, arrived)

    def _close(self, number: int) -> _Transfer:
        transfer = self._transfers.pop(number)
        transfer.ended.set()
        if transfer.channel:
            transfer.channel.cut()
        self._command(Close(number))
        return transfer
