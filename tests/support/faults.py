"""Ordering the faults that ``faulty/sitecustomize.py`` carries out. The product has no hook for them."""

import json
import os
import uuid
from pathlib import Path

import psutil

from tests.support.processes import until


def with_faults(folder, **faults):
    """The environment for processes that take their orders from ``folder``."""
    order(folder, **faults)
    path = [str(Path(__file__).with_name("faulty")), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {"FAULTS": str(folder / "faults.json"), "PYTHONPATH": os.pathsep.join(path)}


def order(folder, **faults):
    """Replace the standing orders. Returns the name of the new ones.

    ``gate`` holds the first rank to reach that position until the orders change, ``job_gate`` the first to have a
    job, ``chunk_gate`` the first to reach that chunk, and ``load_gate`` the first to load. ``poison`` is a token, five
    of which in a step kill its ranks. A step of more than ``most_rows`` runs out of memory. ``error`` is raised once in
    a step and ``load_error`` in every load. ``die_loading`` is "once" or "always". ``kernel_error`` is raised by the
    CPU's ``gate`` kernel. ``cut`` breaks one socket of a KV transfer, within its first chunk from that position on.
    """
    name = uuid.uuid4().hex
    (folder / "next.json").write_text(json.dumps(faults | {"name": name}))
    (folder / "next.json").replace(folder / "faults.json")
    return name


def held_at_gate(folder, name):
    """The process that the gate of these orders holds, once it holds one."""
    path = folder / f"{name}.pid"
    until(lambda: path.exists() and path.read_text().endswith("\n"), "a rank to reach the gate")
    return psutil.Process(int(path.read_text()))
