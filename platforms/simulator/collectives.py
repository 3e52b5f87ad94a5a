"""The vendor's collective back end, carried by gloo."""

import datetime
import functools
import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.cuda.nccl
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d as c10d

from polystage.platforms.collectives import TorchGroup
from polystage.platforms.simulator.node import SimulatedNode
from polystage.platforms.simulator.npu_dispatch import COMMUNICATORS, Communicator

_ASYNCHRONOUS = ("all_gather", "all_reduce", "all_to_all_single", "broadcast", "irecv", "isend", "reduce_scatter")


class Collectives:
    def __init__(self, node: SimulatedNode) -> None:
        self._node = node
        self._groups: set[str] = set()  # the names of those that were asked for on the vendor's back end
        self._latest: str | None = None  # the group of the latest call, if it is one of those
        self._pending: dict[Any, str] = {}  # work on them that nothing has waited for, and its group

    def install(self) -> None:
        """Torch will not let a plug-in take the name nccl, so the one function that makes groups is wrapped."""
        make, backend = c10d._new_process_group_helper, self._node.platform.backend

        def make_on_gloo(*args: Any, **kwargs: Any) -> Any:
            call = inspect.signature(make).bind(*args, **kwargs)
            name = call.arguments["group_name"]
            self._groups.discard(name)  # names are used again once their groups are destroyed
            COMMUNICATORS.pop(name, None)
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
        self._track_pending_work()
        if backend == "hccl":
            self._name_communicators()

    def _name_communicators(self) -> None:
        """The fused operators that talk to other ranks are given a communicator by its name."""

        def name(group: Any, rank: int) -> str:
            a3 = self._node.slot(self._node.current()).card.name == "ascend-910c"
            COMMUNICATORS[group.group_name] = Communicator(TorchGroup(group), a3)
            return group.group_name

        def backend_of(group: Any, device: torch.device, _find: Any = dist.ProcessGroup._get_backend) -> Any:
            if device.type == "npu" and group.group_name in self._groups:
                return SimpleNamespace(get_hccl_comm_name=functools.partial(name, group))
            return _find(group, device)

        dist.ProcessGroup._get_backend = backend_of  # type: ignore[method-assign, assignment]

    def _track_pending_work(self) -> None:
        def tracked(collective: Callable[..., Any]) -> Callable[..., Any]:
            @functools.wraps(collective)
            def call(*args: Any, **kwargs: Any) -> Any:
                if (work := collective(*args, **kwargs)) is not None and self._latest is not None:
                    self._pending[work] = self._latest
                return work

            return call

        def wait(work: Any, *args: Any, _wait: Any = dist.Work.wait, **kwargs: Any) -> Any:
            self._pending.pop(work, None)
            return _wait(work, *args, **kwargs)

        vars(dist).update({name: tracked(getattr(dist, name)) for name in _ASYNCHRONOUS})
        dist.Work.wait = wait  # type: ignore[method-assign, assignment]

    def check(self, func: Any, args: tuple[Any, ...], tensors: list[Tensor], on_cards: int) -> None:
        """Refuse a call that the vendor's library would. ``on_cards`` is how many of its tensors are on one."""
        if "barrier" in func.__name__:
            return
        group = c10d.ProcessGroup.unbox(next(each for each in args if isinstance(each, torch.ScriptObject)))
        node, vendors = self._node, group.group_name in self._groups
        if vendors and node.recorder and "alltoall" in func.__name__:
            raise RuntimeError("An all-to-all takes its splits from the host, which a capture would freeze")
        if on_cards != (len(tensors) if vendors else 0):
            kind = "cpu" if vendors else node.platform.device_type
            raise RuntimeError(f"No backend type associated with device type {kind}")
        self._latest = group.group_name if vendors else None
        # The rule is that of torch.distributed.new_group for NCCL. A card would not report it, but hang now and then.
        if vendors and any(name != group.group_name for name in self._pending.values()):
            raise RuntimeError("This may deadlock: wait for the work pending on one process group before using another")
        if vendors and group.group_name in COMMUNICATORS:
            raise RuntimeError("A communicator that the fused dispatch and combine use must carry nothing else")
        if vendors and not all(each.is_contiguous() for each in tensors):
            raise RuntimeError("Tensors must be contiguous")
        allowed = node.rules.reduces if "reduce" in func.__name__ else node.rules.moves
        for each in tensors:
            if vendors and each.dtype not in allowed:
                raise RuntimeError(node.rules.bad_collective.format(dtype=each.dtype))
