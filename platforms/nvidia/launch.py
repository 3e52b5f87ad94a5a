"""Starting a Triton program, by name."""

import functools
import importlib
from typing import Any


def launch(name: str, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    """The first argument is a tensor. Programs allocate nothing, so they are skipped on the meta device."""
    if not arguments[0].is_meta:
        program(name)[grid](*arguments, **constants)


@functools.cache
def program(name: str) -> Any:
    module, _, function = name.partition(".")
    return getattr(importlib.import_module(f"polystage.platforms.nvidia.programs.{module}"), function)


def covering(count: int) -> int:
    """The least power of two that is not below ``count``. Triton's blocks have no other sizes."""
    return 1 << max(0, count - 1).bit_length()


def pieces(count: int, size: int) -> int:
    return -(-count // size)
