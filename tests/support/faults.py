"""Ordering the faults that ``faulty/sitecustomize.py`` carries out. The product has no hook for them."""

import json
import os
import uuid
from pathlib import Path


def with_faults(folder, **faults):
    """The environment for processes that take their orders from ``folder``."""
    order(folder, **faults)
    path = [str(Path(__file__).with_name("faulty")), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {"FAULTS": str(folder / "faults.json"), "PYTHONPATH": os.pathsep.join(path)}


def order(folder, **faults):
    """Replace the standing orders."""
    (folder / "next.json").write_text(json.dumps(faults | {"name": uuid.uuid4().hex}))
    (folder / "next.json").replace(folder / "faults.json")
