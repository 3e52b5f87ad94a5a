"""A deployment's ranks and placement groups. They are detached, and found again by their names."""

import contextlib
import functools
import uuid
from collections.abc import Collection
from typing import Any

import ray
from ray.exceptions import RayActorError
from ray.util.placement_group import PlacementGroup, placement_group_table, remove_placement_group

from polystage.actors.protocol.messages import NAMESPACE
from polystage.actors.worker.rank import MAX_CONCURRENCY, RankActor


class RankProcess:
    """A checkpoint keeps only its name."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __reduce__(self) -> tuple[Any, ...]:
        return RankProcess, (self.name,)

    @classmethod
    def spawn(cls, supervisor: str, **options: Any) -> "RankProcess":
        process = cls(new_name(supervisor))
        options |= {"name": process.name, "namespace": NAMESPACE, "lifetime": "detached"}
        kind = RankActor.options(max_concurrency=MAX_CONCURRENCY, enable_task_events=False, **options)
        process.actor = kind.remote(process.name, supervisor)
        return process

    @functools.cached_property
    def actor(self) -> Any:
        try:
            return ray.get_actor(self.name, NAMESPACE)
        except ValueError:
            raise RayActorError from None

    def kill(self) -> None:
        with contextlib.suppress(RayActorError):
            ray.kill(self.actor)


def new_name(supervisor: str) -> str:
    return f"{supervisor}#{uuid.uuid4().hex}"


def sweep(supervisor: str, ranks: Collection[str] = (), placements: Collection[str] = ()) -> None:
    """Remove all that a supervisor of this name has made, but the ``ranks`` and the ``placements``, which are ids."""
    for each in ray.util.list_named_actors(all_namespaces=True):
        if each["namespace"] == NAMESPACE and _maker(each["name"]) == supervisor and each["name"] not in ranks:
            RankProcess(each["name"]).kill()
    for key, each in placement_group_table().items():
        if _maker(each["name"]) == supervisor and each["state"] != "REMOVED" and key not in placements:
            remove_placement_group(PlacementGroup(ray.PlacementGroupID.from_hex(key)))


def _maker(name: str) -> str:
    return name.rpartition("#")[0]
