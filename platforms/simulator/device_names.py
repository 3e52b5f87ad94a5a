"""Translating between the device names that callers use and the one that torch knows the simulated cards by."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from polystage.platforms.simulator.node import SimulatedNode
from polystage.platforms.simulator.tensors import CardTensor

NO_CUDA = "Torch not compiled with CUDA enabled"
_DEVICE, _IS_CUDA = (vars(torch._C.TensorBase)[name].__get__ for name in ("device", "is_cuda"))


class DeviceNameMode(TorchFunctionMode):
    def __init__(self, node: SimulatedNode) -> None:
        super().__init__()
        self._node = node

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if args and isinstance(args[0], CardTensor):
            if func == _DEVICE:
                return self._node.public(args[0].card)
            if func == _IS_CUDA:
                return self._node.platform.device_type == "cuda"
            if func is Tensor.new_tensor:  # torch would take the type of device from the tensor, but not the card
                kwargs = {"device": self._node.public(args[0].card)} | kwargs
        if func is Tensor.cuda:
            index = self._node.index(args[1] if len(args) > 1 else kwargs.get("device"))
            return args[0].to(self._private(torch.device("cuda", index)))
        if func is Tensor.to and len(args) > 1:
            args = (args[0], self._private(args[1]), *args[2:])
        if "device" in kwargs and func is not torch._C._nn._parse_to:
            kwargs = kwargs | {"device": self._private(kwargs["device"])}
        return func(*args, **kwargs)

    def _private(self, value: Any) -> Any:
        if not isinstance(value, str | torch.device):
            return value
        node, device = self._node, torch.device(value)
        if device.type == node.platform.device_type:
            return torch.device(node.private_type, node.index(device))
        if device.type == "cuda":
            raise AssertionError(NO_CUDA)
        return value
