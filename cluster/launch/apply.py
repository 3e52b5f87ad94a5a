"""Changing what a running server serves. It takes the right to use that server's Ray, which no API key gives."""

import contextlib
import dataclasses
import os
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError

from polystage.actors.ray_env import runtime
from polystage.actors.supervisor.actor import Change
from polystage.actors.supervisor.handle import RUN_PREFIX, check_release, deployments, find_supervisor, unless_refused
from polystage.cluster.launch import local_servers
from polystage.cluster.launch.terminal import Terminal
from polystage.placement.deployment import ModelSpec, resolve
from polystage.placement.options import Options
from polystage.platforms.errors import PolystageError

_POLL = 0.5  # seconds


def apply(
    model: str, options: Options, server: str | None, address: str | None, dry_run: bool, terminal: Terminal
) -> list[str]:
    """Returns what became, or would become, of each model. Raises if the change is refused or rolled back."""
    specs, revision = list(map(_absolute, resolve(model, options))), uuid.uuid4().hex
    with contextlib.ExitStack() as stack:
        stack.callback(terminal.done)
        supervisor = stack.enter_context(_supervisor_of(server, address or os.environ.get("RAY_ADDRESS")))
        try:
            check_release(supervisor)
            terminal.doing("planning")
            terminal.show_events(ray.get(supervisor.state.remote()).statuses, show=False)
            change = Change(revision, unless_refused(ray.get(supervisor.inherit.remote(specs))))
            summary: list[str] = unless_refused(ray.get(supervisor.plan.remote(change)))
            if not dry_run:
                unless_refused(ray.get(supervisor.apply.remote(change)))
                _follow(supervisor, revision, terminal)
        except RayError:
            raise PolystageError("The server has stopped. Start it again with the new settings.") from None
        return summary


def _absolute(spec: ModelSpec) -> ModelSpec:
    """The server has another working folder."""
    if not (path := Path(spec.model).expanduser()).is_dir():
        return spec
    name = spec.options.served_model_name or spec.model
    return ModelSpec(str(path.absolute()), dataclasses.replace(spec.options, served_model_name=name))


@contextlib.contextmanager
def _supervisor_of(server: str | None, address: str | None) -> Iterator[Any]:
    if address and address != "local":
        with runtime.connected(address):
            names = [each for each in deployments() if not each.startswith(RUN_PREFIX)]
            yield find_supervisor(_choose(names, lambda name: name == server, server, f"on the cluster at {address}"))
        return
    found = {each.url: each for each in local_servers.running()}

    def matches(url: str) -> bool:
        return str(server).removesuffix("/").removesuffix("/v1") in (
            url,
            url.partition("//")[2],
            url.rpartition(":")[2],
        )

    local = found[_choose(list(found), matches, server, "on this machine for this user. For a cluster, give --address")]
    with runtime.connected(local.address, local.token):
        yield find_supervisor(local.application)


def _choose(names: list[str], matches: Callable[[str], bool], asked: str | None, where: str) -> str:
    if not names:
        raise PolystageError(f"No server is running {where}.")
    if len(found := [each for each in names if not asked or matches(each)]) != 1:
        raise PolystageError(f"Say which server with --server: {' or '.join(names)}.")
    return found[0]


def _follow(supervisor: Any, revision: str, terminal: Terminal) -> None:
    """The rollout goes on if this is interrupted."""
    while True:
        state = ray.get(supervisor.state.remote())
        terminal.show_events(state.statuses)
        if state.update.revision != revision:
            raise PolystageError("A later change has taken this one's place. See polystage status.")
        if state.update.state == "rolled back":
            raise PolystageError(
                f"The change has been rolled back, and what was running is again.\n{state.update.detail}"
            )
        if state.update.state == "failed":
            raise PolystageError(state.update.detail)
        if state.update.ended:
            return
        loading = (each for each in state.models if each.current and any(r.state == "starting" for r in each.replicas))
        if model := next(loading, None):
            terminal.doing(f"{model.plan.model}: {model.progress.doing}", model.progress.fraction)
        ray.get(supervisor.watch.remote(state.serial, _POLL))
