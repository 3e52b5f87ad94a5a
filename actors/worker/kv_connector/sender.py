"""A prefill rank's part in a KV transfer: it copies chunks to the host, and sends them while later steps run."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable

import torch
from torch import Tensor

from polystage.actors.protocol import wire
from polystage.actors.worker.kv_connector.channel import Channel, describe, in_background
from polystage.actors.worker.kv_connector.messages import Export, Frame, Member, Sent, name_of
from polystage.engine.kv_shard import KVShard


class ChunkSender:
    """It remembers nothing of a transfer. The driver bounds the chunks that have not been reported as ``Sent``."""

    def __init__(self, shard: KVShard, name: str, timeout: float, report: Callable[[Sent], None]) -> None:
        self._shard, self._name, self._timeout, self._report = shard, name, timeout, report
        self._firsts = {part.name: part.first for part in shard.parts}

    def export(self, command: Export) -> None:
        """Between steps."""
        members, frame = _decoded(command.routes[self._name]), command.frame
        names = {part.name for member in members for part in member.parts}
        copies = self._shard.export(names, command.extent, command.location, frame.start, frame.stop)
        in_background(self._send_chunk, command.chunk, frame, members, copies)

    def _send_chunk(
        self, chunk: int, frame: Frame, members: list[Member], copies: dict[str, Callable[[], Tensor]]
    ) -> None:
        errors: list[str] = []
        try:
            if (device := self._shard.device).type != "cpu":
                getattr(torch, device.type).set_device(device)  # a thread waits for events only on its own card
            values = {name: read() for name, read in copies.items()}
            for thread in [in_background(self._send_frame, frame, each, values, errors) for each in members]:
                thread.join()
        except Exception as error:
            errors.append(describe(error))
        self._report(Sent(chunk, errors[0] if errors else None))

    def _send_frame(self, frame: Frame, member: Member, values: dict[str, Tensor], errors: list[str]) -> None:
        """One goes even if it is empty, so that every decode rank hears of every chunk."""
        parts = [part for part in member.parts if part.name in values]
        try:
            with contextlib.closing(Channel.dial(member.endpoint, self._timeout)) as channel:
                channel.send(dataclasses.replace(frame, parts=parts))
                for part in parts:
                    first = self._firsts[part.name]
                    channel.send_tensor(values[part.name][:, part.first - first : part.stop - first])
                channel.receive()  # that it was taken
        except Exception as error:
            errors.append(f"sending to {name_of(member.endpoint)}, {describe(error)}")


@functools.lru_cache(256)
def _decoded(members: bytes) -> list[Member]:
    return wire.decode(members)
