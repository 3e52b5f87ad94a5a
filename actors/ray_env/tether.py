"""Letting a Serve application know whether its launcher still lives.

Serve's actors outlive the job that deployed them. A placement group does not, however the job ends, so a token one
stands for the launcher.
"""

import asyncio
import contextlib
from collections.abc import Iterator

from ray.util.placement_group import PlacementGroup, placement_group, placement_group_table, remove_placement_group

_NAME = "polystage-launcher"


@contextlib.contextmanager
def tethered() -> Iterator[PlacementGroup]:
    tether = placement_group([{"memory": 1}], name=_NAME)
    try:
        yield tether
    finally:
        remove_placement_group(tether)


def any_launcher() -> bool:
    return any(each["name"] == _NAME and each["state"] != "REMOVED" for each in placement_group_table().values())


async def until_cut(tether: PlacementGroup) -> None:
    while (await asyncio.to_thread(placement_group_table, tether)).get("state", "REMOVED") != "REMOVED":
        await asyncio.sleep(1)
