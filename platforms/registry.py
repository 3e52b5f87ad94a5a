"""Finding platforms, ours and those that other packages add. A platform's code is imported only when it is wanted."""

import functools
import pkgutil
import warnings
from collections.abc import Callable, Iterator
from importlib.metadata import entry_points
from typing import TypeVar

from polystage.platforms.base import Platform
from polystage.platforms.cards import Card, Device
from polystage.platforms.errors import PolystageError

GROUP = "polystage.platforms"

# Whatever may pose as CUDA is asked before NVIDIA: Kunlun, and plug-ins before that.
_BUILT_IN = {
    "kunlun": "polystage.platforms.kunlun.platform:KunlunPlatform",
    "ascend": "polystage.platforms.ascend.platform:AscendPlatform",
    "nvidia": "polystage.platforms.nvidia.platform:NvidiaPlatform",
    "cpu": "polystage.platforms.cpu.platform:CpuPlatform",
}
_T = TypeVar("_T")


@functools.cache
def get_platform(name: str) -> Platform:
    if name in _BUILT_IN:
        return pkgutil.resolve_name(_BUILT_IN[name])()
    found = entry_points(group=GROUP, name=name)
    if not found:
        raise PolystageError(f"There is no platform {name}. Use one of {', '.join(_names())}, or install its plug-in.")
    try:
        platform = found[name].load()()
        if not isinstance(platform, Platform) or platform.name != name:
            raise TypeError(f"{found[name].value} is not a Platform named {name}")
    except Exception as error:
        raise PolystageError(_broken(name, error)) from error
    return platform


def platforms() -> list[Platform]:
    """All that load, in the order of discovery, with the CPU last."""
    return [*_ask_accelerators(lambda platform: platform), get_platform("cpu")]


def catalogue() -> dict[str, Card]:
    """Every kind of accelerator that can be planned for, by name."""
    parts = _ask_accelerators(lambda platform: platform.cards())
    return dict(sorted({name: card for part in parts for name, card in part.items()}.items()))


def discover() -> list[Device]:
    """This node's accelerators. They are all one vendor's, because Ray gives a node one kind."""
    return next(filter(None, _ask_accelerators(lambda platform: platform.discover())), [])


def _names() -> list[str]:
    return [*sorted(entry_points(group=GROUP).names - _BUILT_IN.keys()), *_BUILT_IN]


def _ask_accelerators(question: Callable[[Platform], _T]) -> Iterator[_T]:
    """A broken plug-in is passed over with a warning, so that it cannot stop the other platforms."""
    for name in _names():
        if name == "cpu":
            continue
        try:
            yield question(get_platform(name))
        except Exception as error:
            if name in _BUILT_IN:
                raise
            warnings.warn(_broken(name, error.__cause__ or error), stacklevel=3)


def _broken(name: str, error: BaseException) -> str:
    cause = str(error).strip().partition("\n")[0]
    return f"The platform plug-in {name} is broken ({type(error).__name__}: {cause}). Update or uninstall it."
