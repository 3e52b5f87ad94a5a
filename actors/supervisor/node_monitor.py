"""Noticing a lost node in seconds. Ray takes up to a minute to give one up."""

import asyncio
import contextlib

from ray.exceptions import RayError

from polystage.actors.ray_env import nodes
from polystage.placement.plan import StagePlan

_TIMEOUT = 4.0  # seconds for a node to answer
_KNOWN_DOWN = 0.3  # the same, for one that did not answer the time before
_HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"


class NodeMonitor:
    """A node is asked only when there is a reason to: a rank on it is silent or dead, or a replica needs a place."""

    def __init__(self) -> None:
        self._down: set[str] = set()

    async def reachable(self) -> list[nodes.RayNode]:
        return await self._answering(await asyncio.to_thread(nodes.alive))

    async def lost(self, stage: StagePlan) -> bool:
        """Whether one of a stage's nodes has gone."""
        try:
            alive = await asyncio.to_thread(nodes.alive)
        except RayError:
            return False  # the head is away, which says nothing about the others
        found = await self._answering([node for node in alive if any(node.matches(r.selector) for r in stage.ranks)])
        return not all(any(node.matches(rank.selector) for node in found) for rank in stage.ranks)

    async def _answering(self, among: list[nodes.RayNode]) -> list[nodes.RayNode]:
        async def answers(node: nodes.RayNode) -> bool:
            with contextlib.suppress(OSError, asyncio.TimeoutError):
                await asyncio.wait_for(ping(node), _KNOWN_DOWN if node.id in self._down else _TIMEOUT)
                self._down.discard(node.id)
                return True
            self._down.add(node.id)
            return False

        return [node for node, up in zip(among, await asyncio.gather(*map(answers, among)), strict=True) if up]


async def ping(node: nodes.RayNode) -> None:
    """Its raylet's gRPC server replies to this, or under TLS hangs up. A stopped or cut-off one does neither."""
    reader, writer = await asyncio.open_connection(node.address, node.port)
    with contextlib.closing(writer), contextlib.suppress(ConnectionResetError):
        writer.write(_HTTP2_PREFACE)
        await reader.read(1)
