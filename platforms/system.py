"""What a platform can learn about its node without touching a card. The simulator answers in its place."""

import glob
import importlib.metadata
import importlib.util
import re
import subprocess
from pathlib import Path

import torch

_TIMEOUT = 30  # seconds; a management tool hangs when its driver does


class System:
    """Nothing here raises: what is absent or broken is empty."""

    def run(self, *command: str) -> str:
        """What a tool prints."""
        try:
            done = subprocess.run(
                command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", timeout=_TIMEOUT
            )
        except (OSError, subprocess.TimeoutExpired):
            return ""
        return done.stdout

    def files(self, pattern: str) -> list[str]:
        return sorted(glob.glob(pattern))  # noqa: PTH207 (Path.glob takes no absolute pattern)

    def read(self, pattern: str) -> str:
        """The text of the first file that matches."""
        try:
            return Path(self.files(pattern)[0]).read_text(errors="replace")
        except (IndexError, OSError):
            return ""

    def has_module(self, name: str) -> bool:
        """Found without importing it, which would load the vendor's libraries."""
        try:
            return importlib.util.find_spec(name) is not None
        except (ImportError, ValueError):
            return False

    def version(self, distribution: str) -> str:
        try:
            return importlib.metadata.version(distribution)
        except importlib.metadata.PackageNotFoundError:
            return ""

    def cuda_build(self) -> str:
        """The CUDA release that torch was built with."""
        return torch.version.cuda or ""

    def cuda_targets(self) -> list[str]:
        """What torch has kernels for, such as ``sm_80``. Its public query would start the driver."""
        return (getattr(torch._C, "_cuda_getArchFlags", str)() or "").split()


def release(version: str, parts: int = 3) -> tuple[int, ...]:
    """The leading numbers of a version: (2, 9, 0) of 2.9.0.post2+cpu, and (8, 3) of 8.3.RC1."""
    found = re.match(r"\d+(\.\d+)*", version)
    return tuple(map(int, found[0].split(".")[:parts])) if found else ()


def labelled(text: str, label: str) -> str:
    """The word after ``label:`` or ``label=``."""
    found = re.search(rf"\b{label} *[:=] *([\w.+-]+)", text)
    return found[1] if found else ""
