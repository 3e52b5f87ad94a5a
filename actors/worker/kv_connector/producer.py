"""A prefill engine's side of KV transfers.

A request is scheduled only once its decode engine has asked for it, so its blocks always have somewhere to go. It ends
when that engine's channel does, whichever end closes it and for whatever reason.
"""

import dataclasses
import functools
import itertools
import logging
import time
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any, NamedTuple

from polystage.actors.protocol import wire
from polystage.actors.worker.kv_connector.channel import Channel
from polystage.actors.worker.kv_connector.connector import Connector
from polystage.actors.worker.kv_connector.messages import Export, Frame, Member, Sent, Want, digest_of, name_of
from polystage.engine.kv_transfer import Location, Part, mismatch, plan_routes
from polystage.engine.request import Output, Request
from polystage.engine.sequence import Sequence

_log = logging.getLogger(__name__)
# Of the memory for staging: the most that a chunk takes, and the least that it counts for, which bounds the threads.
_LARGEST_CHUNK, _SMALLEST_CHUNK = 1 / 8, 1 / 64
_ONE_TRANSFER = 1 / 2  # so that a decode engine that has stalled holds up no other
_REMEMBERED = 4096  # keys of ended requests, whose decode engines are told at once not to wait


class _Routes(NamedTuple):
    encoded: dict[str, bytes]  # as ``Export.routes``
    position_bytes: int  # these two on the rank of either engine that has most
    state_bytes: int


@dataclass(eq=False)
class _Transfer:
    want: Want
    channel: Channel
    routes: _Routes
    sent: int  # the position that the next chunk starts at
    sequence: Sequence | None = None  # once its request is here too
    staged: int = 0  # bytes of its chunks that some rank still holds


@dataclass
class _Chunk:
    transfer: _Transfer
    nbytes: int
    ranks: int  # that have yet to report


class _Closed(NamedTuple):
    transfer: _Transfer


class _Overdue(NamedTuple):
    transfer: _Transfer


class Producer(Connector):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._requests: dict[str, Request] = {}  # these three by key
        self._transfers: dict[str, _Transfer] = {}
        self._ended: OrderedDict[str, None] = OrderedDict()
        self._keys: dict[str, str] = {}  # by request id
        self._chunks: dict[int, _Chunk] = {}
        self._numbers = itertools.count()
        self._routes = functools.lru_cache(256)(self._plan)
        self._rank.handlers[Want] = self._serve

    def add(self, request: Request) -> None:
        if request.kv_transfer is None:
            self._engine.add(request)
            return
        if (key := request.kv_transfer.key) in self._requests or request.id in self._keys:
            raise ValueError("its id or the key of its KV transfer is in use")
        request = dataclasses.replace(request, grammar=None, matcher=None, top_logprobs=None, prompt_top_logprobs=None)
        self._requests[key], self._keys[request.id] = request, key
        if key in self._ended:
            self._end(key)

    def abort(self, request_id: str) -> None:
        if (key := self._keys.get(request_id)) is not None:
            self._forget(key)
        self._engine.abort(request_id)

    def _serve(self, channel: Channel, want: Want) -> None:
        """On the channel's thread."""
        try:
            if setting := mismatch(self._engine.scheduler.limits, want.limits):
                raise ValueError(f"the decode engine has another {setting}")
            transfer = _Transfer(want, channel, self._routes(want.members), want.extent.start)
        except ValueError as error:
            _log.warning("A KV transfer was refused: %s.", error)
            return
        deadline = time.monotonic() + self._rank.timeout

        def watch() -> None:
            if transfer.sequence is None and time.monotonic() > deadline:
                self._post(_Overdue(transfer))

        self._post(transfer)
        try:
            channel.keep_alive(watch)
        finally:
            self._post(_Closed(transfer))

    def _plan(self, encoded: bytes) -> _Routes:
        receivers: list[Member] = wire.decode(encoded)
        routes = plan_routes([each.parts for each in self._members], [each.parts for each in receivers])
        by_sender, held = {}, [each.parts for each in receivers]
        for number, sender in enumerate(self._members):
            mine = [Member(receivers[to].endpoint, parts) for (by, to), parts in routes.items() if by == number]
            by_sender[name_of(sender.endpoint)] = wire.encode(mine)
            layers = {part.layer for member in mine for part in member.parts}
            held.append([part for part in sender.parts if part.layer in layers])
        return _Routes(by_sender, max(map(_position_bytes, held)), max(map(_state_bytes, held)))

    def _advance(self, events: list[Any]) -> None:
        for event in events:
            self._take(event)
        for key, transfer in list(self._transfers.items()):
            if transfer.sequence:
                self._export(transfer, transfer.sequence)
            elif key in self._requests:
                self._schedule(key, transfer)

    def _take(self, event: Any) -> None:
        match event:
            case _Transfer(want=Want(key=key)):
                if key in self._ended or self._transfers.setdefault(key, event) is not event:
                    event.channel.cut()
            case _Closed(transfer):
                self._fail(transfer)
            case _Overdue(transfer) if transfer.want.key not in self._requests:
                self._fail(transfer, "its request never came")
            case Sent():
                chunk = self._chunks[event.chunk]
                chunk.ranks -= 1
                if not chunk.ranks:
                    chunk.transfer.staged -= self._chunks.pop(event.chunk).nbytes
                if event.error:
                    self._fail(chunk.transfer, event.error)

    def _schedule(self, key: str, transfer: _Transfer) -> None:
        request = self._requests[key]
        if digest_of(request) != transfer.want.digest:
            self._fail(transfer, "the decode engine has another prompt")
            return
        try:
            self._engine.add(request)
        except ValueError as error:
            self._end(key, f"The engine refused the request: {error}.")
            return
        transfer.sequence = self._engine.scheduler[request.id]
        transfer.sequence.pause = transfer.want.extent.end

    def _export(self, transfer: _Transfer, sequence: Sequence) -> None:
        """As much as is computed, and there is room for. After a preemption it goes on once that much is again."""
        limits, room = self._engine.scheduler.limits, self._rank.staging_bytes
        routes, extent = transfer.routes, transfer.want.extent
        most = min(limits.max_num_batched_tokens, int(_LARGEST_CHUNK * room / (routes.position_bytes or 1)) or 1)
        while sequence.tables and (start := transfer.sent) < sequence.prefilled:
            stop = min(start + most, sequence.prefilled)
            nbytes = (stop - start) * routes.position_bytes + routes.state_bytes * (stop == extent.end)
            nbytes = max(nbytes, int(_SMALLEST_CHUNK * room), 1)
            staged = sum(each.nbytes for each in self._chunks.values())
            if (staged and staged + nbytes > room) or transfer.staged >= _ONE_TRANSFER * room:
                return
            number, frame = next(self._numbers), Frame(transfer.want.transfer, start, stop, sequence.cached or 0, [])
            self._command(Export(number, frame, extent, Location.of(sequence, limits), routes.encoded))
            self._chunks[number] = _Chunk(transfer, nbytes, len(self._members))
            transfer.sent, transfer.staged = stop, transfer.staged + nbytes

    def _fail(self, transfer: _Transfer, cause: str | None = None) -> None:
        """Unless it has ended. Only the decode engine knows whether it had all that it wanted."""
        if self._transfers.get(key := transfer.want.key) is transfer:
            if cause:
                _log.warning("A KV transfer was given up: %s.", cause)
            self._end(key)

    def _end(self, key: str, error: str | None = None) -> None:
        transfer, request = self._transfers.get(key), self._requests.get(key)
        cached = transfer.sequence.cached if transfer and transfer.sequence else 0
        self._forget(key)
        if request:
            self._outputs.append(Output(request.id, [], "error" if error else "stop", error, cached=cached or 0))

    def _forget(self, key: str) -> None:
        if request := self._requests.pop(key, None):
            del self._keys[request.id]
        if transfer := self._transfers.pop(key, None):
            transfer.channel.cut()
            if transfer.sequence:
                self._engine.abort(transfer.sequence.request.id)
        self._ended[key] = None
        if len(self._ended) > _REMEMBERED:
            self._ended.popitem(last=False)


def _position_bytes(parts: list[Part]) -> int:
    return sum(-(-part.entry_bytes // part.ratio) for part in parts if part.ratio)


def _state_bytes(parts: list[Part]) -> int:
    return sum(part.entry_bytes for part in parts if not part.ratio)
