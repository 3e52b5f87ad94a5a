"""A cache of per-stage measurements, which lives only as long as the stage."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, Concatenate, ParamSpec, TypeVar
from weakref import WeakKeyDictionary

from polystage.models.stage import Stage

_Stage = TypeVar("_Stage", bound=Stage[Any])
_Rest = ParamSpec("_Rest")
_Result = TypeVar("_Result")


def cached_per_stage(
    measure: Callable[Concatenate[_Stage, _Rest], _Result],
) -> Callable[Concatenate[_Stage, _Rest], _Result]:
    """As ``functools.cache``, but it does not keep the stage alive: each replan opens a new one, with its tensor table.

    Neither the other arguments nor the result may refer to the stage.
    """
    results: WeakKeyDictionary[_Stage, dict[Hashable, _Result]] = WeakKeyDictionary()

    @functools.wraps(measure)
    def cached(stage: _Stage, /, *args: _Rest.args, **kwargs: _Rest.kwargs) -> _Result:
        known, key = results.setdefault(stage, {}), (args, *kwargs.items())
        if key not in known:
            known[key] = measure(stage, *args, **kwargs)
        return known[key]

    return cached
