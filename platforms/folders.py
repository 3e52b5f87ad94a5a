"""polystage's cache and state folders."""

import os
from pathlib import Path


def cache_folder() -> Path:
    """For what it can make again: compiled kernels and logs."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "polystage"


def state_folder() -> Path:
    """For what users give it to keep."""
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "polystage"
