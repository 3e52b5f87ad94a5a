"""A decode rank's part in a KV transfer: it assembles chunks in host memory, and writes them when the driver says so.

Only the engine's thread writes to the cache, only whole chunks, and only between a transfer's ``Open`` and ``Close``.
So no frame, however broken or late, reaches blocks that have gone to another sequence.
"""

import dataclasses
import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

from polystage.actors.worker.kv_connector.channel import Channel, as_array, describe
from polystage.actors.worker.kv_connector.messages import Frame, Open, Staged
from polystage.engine.kv_shard import KVShard, empty_part
from polystage.engine.kv_transfer import Part

_log = logging.getLogger(__name__)


@dataclass
class _Chunk:
    values: dict[str, Tensor]
    nbytes: int
    unclaimed: set[tuple[str, int]]  # each head of each part that no frame has offered
    missing: int  # how many of them have not been read to their end


@dataclass
class _Transfer:
    opened: Open
    chunks: dict[tuple[int, int], _Chunk] = field(default_factory=dict)  # by start and stop
    stored: set[tuple[int, int]] = field(default_factory=set)


class ChunkReceiver:
    """``receive`` runs on a thread for each frame, and the rest between steps."""

    def __init__(self, shard: KVShard, name: str, room: int, timeout: float, report: Callable[[Staged], None]) -> None:
        self._shard, self._name, self._room, self._timeout, self._report = shard, name, room, timeout, report
        self._parts = {part.name: part for part in shard.parts}
        self._transfers: dict[int, _Transfer] = {}
        self._latest, self._changed = -1, threading.Condition()

    @property
    def nbytes(self) -> int:
        with self._changed:
            return sum(chunk.nbytes for each in self._transfers.values() for chunk in each.chunks.values())

    def open(self, command: Open) -> None:
        with self._changed:
            self._transfers[command.transfer], self._latest = _Transfer(command), command.transfer
            self._changed.notify_all()
        self._shard.pad(command.extent, command.location)

    def close(self, number: int) -> None:
        with self._changed:
            self._transfers.pop(number, None)
            self._changed.notify_all()

    def store(self) -> None:
        with self._changed:
            whole = [
                (transfer, span, chunk)
                for transfer in self._transfers.values()
                for span, chunk in transfer.chunks.items()
                if not chunk.missing
            ]
        for transfer, span, chunk in whole:
            self._shard.restore(chunk.values, transfer.opened.extent, transfer.opened.location, *span)
            with self._changed:
                transfer.stored.add(span)
                del transfer.chunks[span]
                self._changed.notify_all()

    def receive(self, channel: Channel, frame: Frame) -> None:
        """A frame that is refused gets no reply. Its sender then ends the transfer, unless that has ended already."""
        try:
            self._take(channel, frame)
        except Exception as error:
            if frame.transfer in self._transfers:
                _log.warning("Part of a KV transfer was refused: %s.", describe(error))
        else:
            channel.send(None)

    def _take(self, channel: Channel, frame: Frame) -> None:
        heads = [(part.name, head) for part in frame.parts for head in range(part.first, part.stop)]
        if chunk := self._claim(frame, heads):
            for part in frame.parts:
                self._read(channel, part, chunk.values[part.name])
            with self._changed:
                chunk.missing -= len(heads)
                whole = not chunk.missing
            if whole:
                self._report(Staged(self._name, dataclasses.replace(frame, parts=[]), chunk.nbytes))

    def _claim(self, frame: Frame, heads: list[tuple[str, int]]) -> _Chunk | None:
        """The chunk that it may write these heads of, or None if it is empty and nothing more is needed."""
        span, changed = (frame.start, frame.stop), self._changed
        with changed:
            changed.wait_for(lambda: frame.transfer <= self._latest, self._timeout)
            transfer = self._transfers[frame.transfer]
            extent = transfer.opened.extent
            if not extent.start <= frame.start < frame.stop <= extent.end:
                raise ValueError("the frame is outside its transfer")
            counts = {part: count for part in self._shard.parts if (count := len(extent.entries(part, *span)))}
            nbytes = sum(count * part.entry_bytes for part, count in counts.items())

            def settled() -> bool:
                known = span in transfer.chunks or span in transfer.stored or frame.transfer not in self._transfers
                return known or not self.nbytes or self.nbytes + nbytes <= self._room

            # Meanwhile nothing is read, so the sender waits too.
            if not changed.wait_for(settled, self._timeout) or frame.transfer not in self._transfers:
                raise TimeoutError("there was no room for the frame while its transfer lasted")
            if span in transfer.stored:
                if heads:
                    raise ValueError("the frame is a duplicate")
                return None
            if span not in transfer.chunks:
                wanted = {(part.name, head) for part in counts for head in range(part.first, part.stop)}
                values = {part.name: empty_part(part, count) for part, count in counts.items()}
                transfer.chunks[span] = _Chunk(values, nbytes, wanted, len(wanted))
                changed.notify_all()
            chunk = transfer.chunks[span]
            if len(chunk.unclaimed.intersection(heads)) != len(heads):
                raise ValueError("the frame is a duplicate, or has parts that are not wanted")
            if not all(part.serves(self._parts[part.name]) for part in frame.parts):
                raise ValueError("the frame is of another model")
            chunk.unclaimed.difference_update(heads)
            return chunk

    def _read(self, channel: Channel, part: Part, target: Tensor) -> None:
        mine = self._parts[part.name]
        if part == mine:
            channel.receive_tensor(target)
            return
        channel.receive_tensor(arrived := empty_part(part, len(target)))
        as_array(target)[:, part.first - mine.first : part.stop - mine.first] = as_array(arrived.to(target.dtype))
