"""The checks of ``polystage doctor``. Each runs in a process of its own, which a bad driver or kernel may crash.

Run as a module, it reads a job as JSON from standard input, and prints a line of JSON for each finding.
"""

import contextlib
import dataclasses
import datetime
import json
import os
import platform as host
import re
import sys
from collections.abc import Iterator
from importlib import metadata
from typing import Any

import torch
import torch.distributed as dist

from polystage.platforms import selfcheck
from polystage.platforms.base import Platform
from polystage.platforms.cards import Card, Device
from polystage.platforms.cpu.platform import cores
from polystage.platforms.kernels import Kernels
from polystage.platforms.network import connect_store, host_store, interface_of
from polystage.platforms.ports import quiet_port
from polystage.platforms.registry import discover, get_platform, platforms
from polystage.platforms.selfcheck import CheckConfig
from polystage.platforms.selfcheck.timing import kernel_seconds
from polystage.platforms.selfcheck.verify import has_sized_probe

_PACKAGES = ("polystage", "torch", "ray", "transformers", "numpy", "numba", "triton")
_VARIABLES = re.compile("ASCEND_|BKCL_|CUDA_VISIBLE|GLOO_|HCCL_|NCCL_|PYTORCH_|TASK_QUEUE_|TRITON_|XPU_|XMLIR_")


def describe(job: dict[str, Any]) -> Iterator[dict[str, Any]]:
    versions = {"python": host.python_version()}
    for name in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    for each in platforms():
        versions |= each.versions()
    yield {
        "system": f"{host.system()} {host.release()} on {host.machine()}, {cores()} cores",
        "versions": versions,
        "mismatches": [text for each in platforms() for text in each.mismatches()],
        "variables": {name: value for name, value in sorted(os.environ.items()) if _VARIABLES.match(name)},
        "devices": [dataclasses.asdict(each) for each in discover() + get_platform("cpu").discover()],
        "kernels": list(selfcheck.PROBES),
        "free_port": quiet_port(job["address"]),
    }


def kernels(job: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The named kernels, in each type that the card computes in, against the references on the CPU."""
    card, platform, device = _activate(job)
    configs = [
        CheckConfig(device, getattr(torch, each), torch.bfloat16, card.block_size, selfcheck.EVERY_FORM)
        for each in card.dtypes
    ]
    for name in job["kernels"]:
        yield _checked(name, platform.kernels(card), configs)


def model(job: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The same at the sizes of a stage's first rank. The finding is empty for a kernel that is not tried at those."""
    from polystage.actors.protocol import wire
    from polystage.models.registry import open_model
    from polystage.placement.kernel_trace import Shard, check_config

    device, plan = _activate(job)[2], wire.decode(bytes.fromhex(job["stage"]))
    shard = Shard.of(plan, 0)
    config = check_config(plan.stage_of(open_model(*job["origin"])), shard, device)
    for name in job["kernels"]:
        called = any(each.kernel == name and has_sized_probe(each) for each in config.calls)
        yield _checked(name, shard.kernels, [config]) if called else {}


def _checked(name: str, fast: Kernels, configs: list[CheckConfig]) -> dict[str, Any]:
    """In the first type, the reference is also checked on the card, and both are timed."""

    def fault(subject: str, kernels: Kernels, config: CheckConfig) -> str | None:
        found = selfcheck.compare(name, kernels, config)
        return found and f"in {str(config.dtype).removeprefix('torch.')} {subject} {found}"

    reference, first = Kernels(), configs[0]
    faults, fused = [fault("it", fast, each) for each in configs], getattr(fast, name) is not getattr(reference, name)
    plain = fault("plain torch", reference, first) if fused and first.device.type != "cpu" else None
    return {
        "fault": "; ".join(filter(None, [*faults, plain])) or None,
        "seconds": None if faults[0] or not fused else kernel_seconds(name, fast, first),
        "reference_seconds": None if (plain if fused else faults[0]) else kernel_seconds(name, reference, first),
    }


def collective(job: dict[str, Any]) -> Iterator[dict[str, Any]]:
    card, platform, device = _activate(job)
    for name, value in platform.collective_environment(job["address"], interface_of(job["address"])).items():
        os.environ.setdefault(name, value)
    rank, size, (address, port), timeout = (
        job["rank"],
        job["size"],
        job["store"],
        datetime.timedelta(seconds=job["timeout"]),
    )
    store = (connect_store if rank else host_store)(address, port, timeout)
    dist.init_process_group(platform.backend, store=store, rank=rank, world_size=size)
    group = platform.group(dist.group.WORLD, one_host=False)
    yield {"fault": None if group.probe(getattr(torch, card.dtypes[0]), device) else "gave a wrong result"}
    store.set(f"done {rank}", "")
    store.wait([f"done {each}" for each in range(size if rank == 0 else 0)])


def _activate(job: dict[str, Any]) -> tuple[Card, Platform, torch.device]:
    def device(fields: dict[str, Any]) -> Device:
        card = Card(**fields["card"] | {"dtypes": tuple(fields["card"]["dtypes"]), "speed": None})
        return Device(card, fields["id"], fields["capacity"])

    mine = device(job["device"])
    platform = get_platform(mine.card.platform)
    if job["simulated"] and platform.mask:
        from polystage.platforms.simulator import simulate

        os.environ[platform.mask] = ",".join(each["id"] for each in job["simulated"])
        simulate([device(each) for each in job["simulated"]])
    return mine.card, platform, platform.activate(mine.id)


if __name__ == "__main__":
    _job = json.load(sys.stdin)
    _checks = {"describe": describe, "kernels": kernels, "model": model, "collective": collective}
    for _finding in _checks[_job["check"]](_job):
        print("\nfinding", json.dumps(_finding), flush=True)  # marked, since drivers print too
