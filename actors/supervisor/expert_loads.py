"""Gathering the experts' load for a scrape. It is large, so it is in no heartbeat, published state or checkpoint."""

import asyncio
import contextlib
import itertools
from collections.abc import Sequence
from typing import Any

from ray.exceptions import RayError

from polystage.actors.protocol.messages import StageExpertLoad
from polystage.actors.supervisor.replica import Replica
from polystage.engine.expert_load import ExpertLoad

_TIMEOUT = 2  # seconds, after which a rank's previous answer stands
_Stage = tuple[str, str]  # a model, and one of its stages


class ExpertLoads:
    """Its totals go on when a replica restarts or is replaced."""

    def __init__(self) -> None:
        self._latest: dict[tuple[_Stage, str, int], ExpertLoad] = {}  # by stage, epoch and rank
        self._ended: dict[_Stage, StageExpertLoad] = {}
        self._asking = asyncio.Lock()  # an earlier answer must not replace a later one

    async def gather(self, replicas: Sequence[Replica]) -> list[StageExpertLoad]:
        async with self._asking:
            stages = {(each.stage.model, each.stage.name) for each in replicas}
            groups = [(each.number, each.group) for each in replicas if each.group and each.state == "ready"]
            # The first rank of each pipeline stage has the sum over all that share its layers.
            asked = {
                ((group.stage.model, group.stage.name), group.epoch, rank): (number, group.processes[rank].actor)
                for number, group in groups
                if group.stage.parallel.expert_parallel and not group.stopped
                for rank in group.stage.parallel.group(0, "pipeline")
            }
            await asyncio.gather(*(self._ask(key, actor) for key, (_, actor) in asked.items()))
            epochs = {each.group.epoch for each in replicas if each.group}
            for key in [key for key in self._latest if key[1] not in epochs]:
                _add(self._ended.setdefault(key[0], StageExpertLoad(*key[0])), self._latest.pop(key))
            self._ended = {stage: load for stage, load in self._ended.items() if stage in stages}
            found = {stage: _add(StageExpertLoad(*stage), load) for stage, load in self._ended.items()}
            for key, load in self._latest.items():
                total = _add(found.setdefault(key[0], StageExpertLoad(*key[0])), load)
                if key in asked:
                    part = asked[key][0], key[2]
                    total.shares[part], total.balancedness[part] = load.shares, load.balancedness
            return list(found.values())

    async def _ask(self, key: tuple[_Stage, str, int], actor: Any) -> None:
        with contextlib.suppress(RayError, asyncio.TimeoutError):
            if load := await asyncio.wait_for(actor.expert_load.remote(), _TIMEOUT):
                self._latest[key] = load


def _add(total: StageExpertLoad, load: ExpertLoad | StageExpertLoad) -> StageExpertLoad:
    for layer, rows in load.rows.items():
        # After an update, a model of the same name may have another number of experts.
        total.rows[layer] = list(map(sum, itertools.zip_longest(total.rows.get(layer, ()), rows, fillvalue=0)))
    total.moves += load.moves
    total.failures += load.failures
    return total
