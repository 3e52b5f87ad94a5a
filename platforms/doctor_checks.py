"""The checks of ``polystage doctor``. Each runs in a process of its own, which a bad driver or kernel may crash.

``python -m polystage.platforms.doctor_checks JOB`` takes a JSON object and prints a line of JSON for each finding.
"""

import dataclasses
import datetime
import json
import os
import platform as host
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
from polystage.platforms.network import connect_store, host_store, interface_of
from polystage.platforms.ports import quiet_port
from polystage.platforms.registry import discover, get_platform, platforms

_PACKAGES = ("polystage", "torch", "ray", "transformers", "numpy")
_VARIABLES = ("ASCEND_", "BKCL_", "CUDA_VISIBLE", "GLOO_", "HCCL_", "NCCL_", "XPU_", "XMLIR_")


def describe(job: dict[str, Any]) -> Iterator[dict[str, Any]]:
    versions = {"python": host.python_version()} | {name: metadata.version(name) for name in _PACKAGES}
    for each in platforms():
        versions |= each.versions()
    yield {
        "system": f"{host.system()} {host.release()} on {host.machine()}, {cores()} cores",
        "versions": versions,
        "mismatches": [text for each in platforms() for text in each.mismatches()],
        "variables": {name: value for name, value in sorted(os.environ.items()) if name.startswith(_VARIABLES)},
        "devices": [dataclasses.asdict(each) for each in discover() + get_platform("cpu").discover()],
        "kernels": list(selfcheck.PROBES),
        "free_port": quiet_port(job["address"]),
    }


def kernels(job: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The named kernels, in each type that the card computes in, against the references on the CPU."""
    card, platform, device = _activate(job)
    for name in job["kernels"]:
        faults = []
        for dtype in card.dtypes:
            config = selfcheck.CheckConfig(
                device, getattr(torch, dtype), torch.bfloat16, card.block_size, selfcheck.EVERY_FORM
            )
            if fault := selfcheck.compare(name, platform.kernels(card), config):
                faults.append(f"in {dtype} it {fault}")
        yield {"fault": "; ".join(faults) or None}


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
        card = Card(**fields["card"] | {"dtypes": tuple(fields["card"]["dtypes"])})
        return Device(card, fields["id"], fields["capacity"])

    mine = device(job["device"])
    platform = get_platform(mine.card.platform)
    if job["simulated"] and platform.mask:
        from polystage.platforms.simulator import simulate

        os.environ[platform.mask] = ",".join(each["id"] for each in job["simulated"])
        simulate([device(each) for each in job["simulated"]])
    return mine.card, platform, platform.activate(mine.id)


if __name__ == "__main__":
    _job = json.loads(sys.argv[1])
    for _finding in {"describe": describe, "kernels": kernels, "collective": collective}[_job["check"]](_job):
        print("\nfinding", json.dumps(_finding), flush=True)  # marked, since drivers print too
