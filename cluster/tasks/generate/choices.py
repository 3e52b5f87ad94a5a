"""Running all the choices of a request, and merging their output."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass, field

from polystage.cluster.tasks.generate.output_processor import Delta, OutputProcessor
from polystage.cluster.tasks.position import Position

_WORTH_SHARING = 256  # tokens of a prompt


@dataclass
class Generation:
    """All the choices of a request: ``each`` in a row for every prompt."""

    id: str
    choices: list[OutputProcessor]
    each: int
    at_once: int  # as many as could run, so that the rest cost nothing while they wait
    spell: Callable[[int], bytes]
    origin: int  # a CRC of what the answers are computed from: the model's files and the prompts
    created: int = field(default_factory=lambda: int(time.time()))

    def keep_transcripts(self, key: str) -> None:
        """Have the ranks keep its answers for a while, for ``resume`` on any ingress that is given the same key."""
        for each in self.choices:
            each.request.transcript = f"{key}-{each.index}"

    async def resume(self, positions: list[Position]) -> None:
        """As ``OutputProcessor.resume``, with a position for each choice."""
        kept = await self.choices[0].stage_client.transcripts([each.request.transcript for each in self.choices])
        tasks = list(map(asyncio.create_task, map(OutputProcessor.resume, self.choices, positions, kept)))
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    def deltas(self) -> AsyncGenerator[Delta, None]:
        """As ``OutputProcessor.deltas``. If one choice fails, all stop."""
        return self.choices[0].deltas() if len(self.choices) == 1 else self._interleaved()

    async def collect(self) -> list[Delta]:
        totals = [Delta(index=each.index) for each in self.choices]
        async with contextlib.aclosing(self.deltas()) as deltas:
            async for delta in deltas:
                totals[delta.index].extend(delta)
        return totals

    async def _interleaved(self) -> AsyncGenerator[Delta, None]:
        arrivals: asyncio.Queue[Delta | Exception] = asyncio.Queue()
        unfinished = [each for each in self.choices if not each.finished]
        waiting, begun = iter(unfinished), [asyncio.Event() for _ in self.choices]

        async def work() -> None:
            try:
                for choice in waiting:
                    first = choice.index - choice.index % self.each
                    shares = first != choice.index and len(choice.request.prompt) >= _WORTH_SHARING
                    if shares and not self.choices[first].finished:
                        await begun[first].wait()  # and then its prompt is in the prefix cache
                    async with contextlib.aclosing(choice.deltas()) as deltas:
                        async for delta in deltas:
                            begun[choice.index].set()
                            arrivals.put_nowait(delta)
            except Exception as error:
                arrivals.put_nowait(error)

        workers, left = [asyncio.create_task(work()) for _ in unfinished[: self.at_once]], len(unfinished)
        try:
            while left:
                if isinstance(delta := await arrivals.get(), Exception):
                    raise delta
                left -= bool(delta.finish)
                yield delta
        finally:
            for worker in workers:
                worker.cancel()
