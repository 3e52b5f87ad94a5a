"""An inference server on Ray. The names in ``__all__`` are the whole public Python API."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from polystage.platforms.errors import PolystageError

if TYPE_CHECKING:
    from polystage.cluster.launch.python_api import application, plan, run, serve
    from polystage.cluster.launch.server import Server

__all__ = ["PolystageError", "Server", "application", "plan", "run", "serve"]

# Otherwise importing torch imports torch_npu, and fails on a node without CANN, such as a cluster's head.
# Each platform imports its own extension when a rank is activated.
os.environ.setdefault("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")


def __getattr__(name: str) -> Any:
    # Imported on first use: they bring in Ray, which the engine's users and --help do without.
    if name in __all__:
        return getattr(importlib.import_module("polystage.cluster.launch.python_api"), name)
    raise AttributeError(f"module 'polystage' has no attribute {name!r}")
