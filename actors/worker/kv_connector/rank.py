"""What every rank of a prefill or decode engine has for KV transfers: a listener, and a way to obey its driver."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from polystage.actors.worker.kv_connector.channel import Channel, Listener
from polystage.actors.worker.kv_connector.messages import (
    Assemble,
    Close,
    Command,
    Export,
    Frame,
    Member,
    Open,
    Store,
    name_of,
)
from polystage.actors.worker.kv_connector.receiver import ChunkReceiver
from polystage.actors.worker.kv_connector.sender import ChunkSender
from polystage.engine.kv_shard import KVShard
from polystage.engine.kv_transfer import STAGING_BYTES
from polystage.engine.model_runner import ModelRunner
from polystage.engine.request import EngineConfig

TIMEOUT = 15.0  # seconds of silence from a peer, after which a transfer has failed


class TransferRank:
    def __init__(
        self,
        runner: ModelRunner,
        limits: EngineConfig,
        address: str,
        timeout: float = TIMEOUT,
        staging_bytes: int = STAGING_BYTES,
    ) -> None:
        """``address`` is its node's."""
        shard, self.timeout, self.staging_bytes = KVShard(runner, limits), timeout, staging_bytes
        # A driver adds to the first, which serves a caller by the type of its first message, and replaces the second.
        self.handlers: dict[type, Callable[[Channel, Any], None]] = {}
        self.report: Callable[[Any], None] = self._tell_driver
        self._driver: Channel | None = None
        self._telling = threading.Lock()
        self._listener = Listener(address, limits.block_size, timeout, self._serve)
        self.member = Member(self._listener.endpoint, shard.parts)
        name = name_of(self.member.endpoint)
        self._sender = ChunkSender(shard, name, timeout, lambda sent: self.report(sent))
        self.receiver = ChunkReceiver(shard, name, staging_bytes, timeout, lambda staged: self.report(staged))
        self.handlers[Frame] = self.receiver.receive

    def follow(self, commands: Iterable[Any]) -> Iterator[Any]:
        """Obey those of the driver's commands that are about transfers, and pass on the others."""
        for command in commands:
            if isinstance(command, Command):
                self.obey(command)
            else:
                yield command

    def obey(self, command: Command) -> None:
        match command:
            case Assemble():
                self._driver = Channel.dial(command.driver, self.timeout)
                self._driver.send(self.member)
                self._driver.time_out(0)
            case Open():
                self.receiver.open(command)
            case Export():
                self._sender.export(command)
            case Store():
                self.receiver.store()
            case Close():
                self.receiver.close(command.transfer)

    def close(self) -> None:
        self._listener.close()
        with self._telling:
            if self._driver:
                self._driver.close()

    def _serve(self, channel: Channel) -> None:
        message = channel.receive()
        self.handlers[type(message)](channel, message)

    def _tell_driver(self, report: Any) -> None:
        assert self._driver
        with self._telling, contextlib.suppress(OSError):  # a driver that has lost this channel fails its replica
            self._driver.send(report)
