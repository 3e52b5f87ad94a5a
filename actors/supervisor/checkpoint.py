"""Keeping the supervisor's state in the cluster's own store, from which it carries on after a restart."""

import asyncio
import io
import pickle
from typing import Any

import ray

from polystage.actors.ray_env import internals
from polystage.actors.supervisor.deployment import Deployment


class _Pickler(pickle.Pickler):
    """What belongs to an event loop is left out: events and locks come back new, and tasks as None."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, asyncio.Event | asyncio.Lock):
            return type(value), ()
        return (type(None), ()) if isinstance(value, asyncio.Future) else NotImplemented


def dumps(deployment: Deployment) -> bytes:
    _Pickler(file := io.BytesIO()).dump(deployment)
    return file.getvalue()


async def save(name: str, deployment: Deployment) -> None:
    await asyncio.to_thread(internals.kv_put, name, _writer() + dumps(deployment))


def load(name: str) -> Deployment | None:
    """Only the actor that wrote a checkpoint reads it, so no other release or deployment ever does."""
    data = internals.kv_get(name) or b""
    return pickle.loads(data.removeprefix(_writer())) if data.startswith(_writer()) else None


def _writer() -> bytes:
    return str(ray.get_runtime_context().get_actor_id()).encode()
