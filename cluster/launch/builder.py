"""The application of a Serve config. No launcher stands by, so the ingress plans for itself each time it starts."""

import asyncio
import time
from pathlib import Path
from typing import Any

import ray

from polystage.actors.ray_env import nodes
from polystage.actors.ray_env.runtime import job_environment
from polystage.cluster.core.request_context import log, logging_to
from polystage.cluster.http.access import Access, allowed_origins, api_keys
from polystage.cluster.launch.ingress import Ingress, deployment
from polystage.cluster.launch.planning import planned
from polystage.cluster.launch.serve_instance import proxy_host
from polystage.placement.deployment import ModelSpec, read_flags, read_models, resolve
from polystage.placement.options import FLAGS
from polystage.placement.plan import Plan
from polystage.placement.yaml_file import Value
from polystage.platforms.errors import PolystageError

_OWN = ("model", "models", "nodes", "ingress_labels", "allowed_origins", "no_api_key")
_VACATING = 30  # seconds
_PATIENCE = 3600  # seconds for the workers to join. Pulling a vendor's image takes many minutes


class SelfPlanned(Ingress):
    async def __init__(  # type: ignore[misc]
        self, wanted: list[ModelSpec], origins: str | None, no_api_key: bool, workers: int
    ) -> None:
        """It returns only once the models answer, since Serve and KubeRay take that for the sign that they do."""
        keys = api_keys(None, await asyncio.to_thread(proxy_host), no_api_key, wanted[0].options.state_dir)
        with logging_to(None):
            if keys.file:
                log(None, "api key", file=keys.file, node=ray.util.get_node_ip_address())
            await _joined(workers)
            plans = await asyncio.to_thread(_plan, wanted)
        self.open(plans, Access.of(keys, origins))
        for each in self.services.all:
            for note in each.status.notes:
                log(None, "planned", model=each.name, text=note)
        await self.services.settled()
        statuses = self.services.statuses
        if all(each.obstacle for each in statuses):
            self.services.stop()
            raise PolystageError("\n".join(f"{each.model}: {each.obstacle}" for each in statuses))


def build(args: dict[str, Any]) -> Any:
    # ``serve run`` gives every value as text, and a config gives YAML's types. Both are read as a file's would be.
    given = Value.of(args, "The application's args")
    keys = given.mapping((), [*_OWN, *FLAGS])
    model, models, workers, labels, origins, keyless = (keys.pop(name, None) for name in _OWN)
    if bool(model) == bool(models):
        raise given.refuse("give either model, or models as a deployment file has them.")
    options = read_flags(keys)
    wanted = read_models(models, options, Path.cwd()) if models else resolve(model.text() if model else "", options)
    if any(each.options.simulate for each in wanted):
        raise given.refuse("simulate needs a Ray of its own. Use polystage serve.")
    listed = [] if origins is None else origins.items() if origins.is_list else [origins]
    allowed = ",".join(each.text() for each in listed) or None
    allowed_origins(allowed or ())
    # A deployment's own runtime_env takes the place of the config's, which this is running under.
    inherited = dict(ray.get_runtime_context().runtime_env) if ray.is_initialized() else {}
    variables = job_environment() | inherited.get("env_vars", {})
    actor: dict[str, Any] = {"runtime_env": inherited | {"env_vars": variables}}
    if labels:
        actor["label_selector"] = {key: each.text() for key, each in labels.mapping((), None).items()}
    made = deployment(SelfPlanned, actor, wanted[0].options.drain_timeout, max_constructor_retry_count=3)
    return made.bind(wanted, allowed, bool(keyless and keyless.as_type(bool)), workers.count() if workers else 1)


async def _joined(workers: int) -> None:
    for _ in range(_PATIENCE):
        if (count := sum(bool(each.offered.get("CPU")) for each in await asyncio.to_thread(nodes.alive))) >= workers:
            return
        await asyncio.sleep(1)
    raise PolystageError(f"Only {count} of the {workers} nodes have joined. Check the workers, or lower nodes.")


def _plan(wanted: list[ModelSpec]) -> list[Plan]:
    """After an update, the ingress before this one holds its cards until it has drained."""
    deadline = time.monotonic() + wanted[0].options.drain_timeout + _VACATING
    while True:
        with planned(wanted, "auto") as made:
            if made.fits:
                return made.plans
        if time.monotonic() > deadline:
            raise PolystageError(made.refusal)
        log(None, "waiting for room", text=made.refusal)
        time.sleep(5)
