"""Running all the choices of a request, and merging their output."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass, field

from polystage.cluster.tasks.generate.output_processor import Delta, OutputProcessor

_WORTH_SHARING = 256  # tokens of a prompt


@dataclass
class Answers:
    """All the choices of a request: ``each`` in a row for every prompt."""

    id: str
    choices: list[OutputProcessor]
    each: int
    at_once: int  # as many as could run, so that the rest cost nothing while they wait
    spell: Callable[[int], bytes]
    created: int = field(default_factory=lambda: int(time.time()))

    def pieces(self) -> AsyncGenerator[Delta, None]:
        """As ``OutputProcessor.pieces``. If one choice fails, all stop."""
        return self.choices[0].pieces() if len(self.choices) == 1 else self._interleaved()

    async def whole(self) -> list[Delta]:
        wholes = [Delta(index=each.index) for each in self.choices]
        async with contextlib.aclosing(self.pieces()) as pieces:
            async for piece in pieces:
                wholes[piece.index].extend(piece)
        return wholes

    async def _interleaved(self) -> AsyncGenerator[Delta, None]:
        arrivals: asyncio.Queue[Delta | Exception] = asyncio.Queue()
        waiting, begun = iter(self.choices), [asyncio.Event() for _ in self.choices]

        async def work() -> None:
            try:
                for answer in waiting:
                    first = answer.index - answer.index % self.each
                    if first != answer.index and len(answer.request.prompt) >= _WORTH_SHARING:
                        await begun[first].wait()  # and then its prompt is in the prefix cache
                    async with contextlib.aclosing(answer.pieces()) as pieces:
                        async for piece in pieces:
                            begun[answer.index].set()
                            arrivals.put_nowait(piece)
            except Exception as error:
                arrivals.put_nowait(error)

        workers, left = [asyncio.create_task(work()) for _ in self.choices[: self.at_once]], len(self.choices)
        try:
            while left:
                if isinstance(piece := await arrivals.get(), Exception):
                    raise piece
                left -= bool(piece.finish)
                yield piece
        finally:
            for worker in workers:
                worker.cancel()
