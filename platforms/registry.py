"""Finding a platform by name. Its code is imported only then."""

import functools
import pkgutil

from polystage.platforms.base import Platform

_BUILT_IN = {"cpu": "polystage.platforms.cpu.platform:CpuPlatform"}


@functools.cache
def get_platform(name: str) -> Platform:
    return pkgutil.resolve_name(_BUILT_IN[name])()
