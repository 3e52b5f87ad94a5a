"""The vendor's collective back end, carried by gloo."""

import datetime
import inspect
from typing import Any

import torch
import torch.cuda.nccl
from torch import Tensor
from torch.distributed import distributed_c10d as c10d

from polystage.platforms.simulator.node import SimulatedNode


class Collectives:
    def __init__(self, node: SimulatedNode) -> None:
        self._node = node
        self._groups: set[str] = set()  # the names of those that were asked for on the vendor's back end

    def install(self) -> None:
        """Torch will not let a plug-in take the name nccl, so the one function that makes groups is wrapped."""
        make, backend = c10d._new_process_group_helper, self._node.platform.backend

        def make_on_gloo(*args: Any, **kwargs: Any) -> Any:
            call = inspect.signature(make).bind(*args, **kwargs)
            name = call.arguments["group_name"]
            self._groups.discard(name)  # names are used again once their groups are destroyed
            if call.arguments["backend"] != backend:
                return make(*args, **kwargs)
            call.arguments.update(backend=c10d.Backend("gloo"), backend_options=None, device_id=None)
            group, store = make(*call.args, **call.kwargs)
            if group in c10d._world.pg_map:
                c10d._world.pg_map[group] = (backend, store)  # new groups inherit this
                self._groups.add(name)
            return group, store

        c10d._new_process_group_helper = make_on_gloo
        # A torch without NCCL lacks these. It asks for the version while it reports any failed collective.
        vars(c10d).update(default_pg_nccl_timeout=datetime.timedelta(minutes=10))
        vars(torch.cuda.nccl).update(version=lambda: (0, 0, 0))

    def check(self, func: Any, args: tuple[Any, ...], tensors: list[Tensor], on_cards: int) -> None:
        """Refuse a call that the vendor's library would. ``on_cards`` is how many of its tensors are on one."""
        if "barrier" in func.__name__:
            return
        group = c10d.ProcessGroup.unbox(next(each for each in args if isinstance(each, torch.ScriptObject)))
        node, vendors = self._node, group.group_name in self._groups
        if on_cards != (len(tensors) if vendors else 0):
            kind = "cpu" if vendors else node.platform.device_type
            raise RuntimeError(f"No backend type associated with device type {kind}")
        allowed = node.rules.reduces if "reduce" in func.__name__ else node.rules.moves
        for each in tensors:
            if vendors and each.dtype not in allowed:
                raise RuntimeError(node.rules.bad_collective.format(dtype=each.dtype))
