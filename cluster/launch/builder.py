"""The application of a Serve config. Serve builds it before it changes anything, so a bad change is refused here."""

import asyncio
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray.serve.exceptions import RayServeException

from polystage.actors.ray_env import internals
from polystage.actors.ray_env.runtime import job_environment
from polystage.actors.supervisor.actor import Change, Lifetime, Refusal
from polystage.actors.supervisor.handle import check_release, start_supervisor, stop_supervisor
from polystage.cluster.core.request_context import log
from polystage.cluster.http.access import Access, allowed_origins, api_keys
from polystage.cluster.launch import ingress
from polystage.cluster.launch.serve_instance import proxy_host
from polystage.placement.deployment import read_flags, read_models, resolve
from polystage.placement.options import FLAGS
from polystage.placement.yaml_file import Value
from polystage.platforms.errors import PolystageError

_OWN = ("model", "models", "nodes", "ingress_labels", "allowed_origins", "no_api_key")


class _Refused(PolystageError, RayServeException):
    """Serve reports its own kind of error by the message alone, and does not try again."""


@dataclass
class _Arguments:
    change: Change
    labels: dict[str, str]
    origins: str | None
    no_api_key: bool

    def check(self, application: str) -> str:
        """Have the supervisor plan them. Returns the node for its ingresses."""
        supervisor = start_supervisor(application, Lifetime(application), self.labels)
        node = check_release(supervisor)
        if isinstance(planned := ray.get(supervisor.plan.remote(self.change)), Refusal):
            if not ray.get(supervisor.state.remote()).models:
                stop_supervisor(application, supervisor)
                raise PolystageError(planned.message)
            raise PolystageError(f"The change is refused, and what was running still is.\n{planned.message}")
        return node

    async def connect(self, application: str) -> tuple[Any, Access]:
        """In each ingress as it starts. The first to bring a revision begins its rollout."""
        state_dir = self.change.specs[0].options.state_dir
        keys = api_keys(None, await asyncio.to_thread(proxy_host), self.no_api_key, state_dir)
        if keys.file:
            log(None, "api key", file=keys.file, node=ray.util.get_node_ip_address())
        supervisor = start_supervisor(application, Lifetime(application), self.labels)
        applied = await supervisor.apply.remote(self.change)
        models = (await supervisor.state.remote()).models
        if isinstance(applied, Refusal):
            if not models:
                await asyncio.to_thread(stop_supervisor, application, supervisor)
                raise PolystageError(applied.message)
            log(None, "refused", text=applied.message)
        elif applied:
            for name, note in ((each.plan.model, note) for each in models if each.current for note in each.notes):
                log(None, "planned", model=name, text=note)
        return supervisor, Access.of(keys, self.origins)


def build(args: dict[str, Any]) -> Any:
    try:
        arguments = _read(args)
        node = arguments.check(name) if (name := _being_built(args)) else None
    except PolystageError as error:
        raise _Refused(str(error)) from None
    # A deployment's own runtime_env takes the place of the config's, which this is running under.
    inherited = dict(ray.get_runtime_context().runtime_env) if ray.is_initialized() else {}
    actor: dict[str, Any] = {"runtime_env": inherited | {"env_vars": job_environment() | inherited.get("env_vars", {})}}
    options, labels = arguments.change.specs[0].options, arguments.labels
    # The replicas must share a state folder, so they share a node unless the config asks for more than one by labels.
    if node and not (labels and options.api_server_count):
        actor |= {"label_selector": {"ray.io/node-id": node}, "fallback_strategy": [{"label_selector": labels}]}
    elif labels:
        actor["label_selector"] = labels
    return ingress.application(
        arguments.connect, options, arguments.change.revision, ingress.replica_count(options, bool(node)), actor
    )


def _read(args: dict[str, Any]) -> _Arguments:
    # ``serve run`` gives every value as text, and a config gives YAML's types. Both are read as a file's would be.
    given = Value.of(args, "The application's args")
    keys = given.mapping((), [*_OWN, *FLAGS])
    model, models, workers, labels, origins, keyless = (keys.pop(name, None) for name in _OWN)
    if bool(model) == bool(models):
        raise given.refuse("give either model, or models as a deployment file has them.")
    options = read_flags(keys)
    specs = read_models(models, options, Path.cwd()) if models else resolve(model.text() if model else "", options)
    if any(each.options.simulate for each in specs):
        raise given.refuse("simulate needs a Ray of its own. Use polystage serve.")
    listed = [] if origins is None else origins.items() if origins.is_list else [origins]
    allowed = ",".join(each.text() for each in listed) or None
    allowed_origins(allowed or ())
    selector = {key: each.text() for key, each in labels.mapping((), None).items()} if labels else {}
    keyless_given = bool(keyless and keyless.as_type(bool))
    variables = ray.get_runtime_context().runtime_env.get("env_vars") if ray.is_initialized() else None
    change = Change(uuid.uuid4().hex, specs, workers.count() if workers else 1, variables)
    return _Arguments(change, selector, allowed, keyless_given)


def _being_built(args: dict[str, Any]) -> str | None:
    """Serve does not tell a builder the application's name, but has already stored its config."""
    if not ray.is_initialized() or not ray.get_runtime_context().get_task_id():
        return None
    applications = (internals.serve_details() or {}).get("applications", {})
    names = [
        name
        for name, each in applications.items()
        if each["status"] == "DEPLOYING" and (each.get("deployed_app_config") or {}).get("args") == args
    ]
    return names[0] if len(names) == 1 else None
