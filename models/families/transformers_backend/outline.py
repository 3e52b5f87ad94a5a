"""What a model asks of attention and whether it can be a pipeline, found by running it on two tokens with no values."""

import contextlib
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from polystage.models.families.transformers_backend.architecture import Architecture
from polystage.models.layers.heads import GroupedHeads

# Settings of attention that ours implements, or that change nothing.
_KNOWN = {"scaling", "sliding_window", "softcap", "s_aux", "dropout", "position_ids", "use_cache", "cache_position"}
_KNOWN |= {"return_dict", "output_attentions", "output_hidden_states", "output_router_logits", "is_causal"}
_KERNELS = {"softcap": "softcap", "s_aux": "sinks"}


@dataclass(frozen=True)
class AttentionCall(GroupedHeads):
    module: str
    head_size: int
    window: int
    kernels: tuple[str, ...]  # the optional ones that it needs


class Stack(NamedTuple):
    """The modules of a model that is an embedding, layers that pass on only their output, a tail and a head."""

    ends: tuple[str, ...]  # the embedding and the head
    layers: tuple[str, ...]
    tail: tuple[str, ...]  # such as a last norm


class Outline(NamedTuple):
    calls: list[AttentionCall]
    output: type  # of what the model's body returns
    stack: Stack | None


class WithoutValues(TorchDispatchMode):
    """On the meta device, reading a tensor's value gives zero.

    Rotary layers ask whether a position is beyond their limit, which the context is cut to prevent.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
            return torch.zeros((), dtype=args[0].dtype).item()
        return func(*args, **kwargs or {})


class _DataFlow(TorchDispatchMode):
    """Follows all that is computed from the embeddings, to see that each layer takes only the last one's output."""

    def __init__(self, module: nn.Module, stack: Stack, width: int) -> None:
        super().__init__()
        self._stack, self._width, self._chained = stack, width, True
        self._called: list[str] = []
        # By storage: how many of the stack's modules had been called when it was made, and a tensor to keep it alive.
        self._made: dict[int, tuple[int, Tensor]] = {}
        self._stream: Tensor | None = None
        module.get_submodule(stack.ends[0]).register_forward_hook(lambda _, __, embedded: self._note(embedded))
        for name in stack.layers:
            module.get_submodule(name).register_forward_hook(self._leave)
        for name in (*stack.layers, *stack.tail):
            module.get_submodule(name).register_forward_pre_hook(lambda _, args, name=name: self._enter(name, args))

    @property
    def is_chain(self) -> bool:
        layers, tail = self._called[: len(self._stack.layers)], self._called[len(self._stack.layers) :]
        return self._chained and tuple(layers) == self._stack.layers and set(tail) == set(self._stack.tail)

    def _enter(self, name: str, args: tuple[Any, ...]) -> None:
        self._called.append(name)
        if not args or not isinstance(args[0], Tensor) or args[0].shape != (1, 2, self._width):
            self._chained = False
            return
        self._chained &= name in self._stack.tail or self._stream is None or args[0] is self._stream
        self._note(args[0])

    def _leave(self, _: nn.Module, __: Any, output: Any) -> None:
        self._chained &= isinstance(output, Tensor)
        self._stream = output

    def _note(self, x: Tensor) -> None:
        self._made[x.untyped_storage()._cdata] = len(self._called), x

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = (each.untyped_storage()._cdata for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor))
        ages = {self._made[each][0] for each in given if each in self._made}
        self._chained &= ages <= {len(self._called)}
        result = func(*args, **kwargs or {})
        for each in tree_leaves(result) if ages else ():
            if isinstance(each, Tensor):
                self._note(each)
        return result


def trace(architecture: Architecture, module: Any) -> Outline:
    """``module`` is a copy of the skeleton, with weights on the meta device."""
    names, calls, config = {each: name for name, each in module.named_modules()}, [], module.config

    def attend(layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Any, settings: dict[str, Any]) -> Tensor:
        given = [name for name, value in settings.items() if value is not None]
        odd = [name for name in given if name not in _KNOWN]
        odd += ["a mask of its own"] * (mask is not None) + ["values wider than its keys"] * (v.shape[3] > k.shape[3])
        odd += ["a view of later tokens"] * (not getattr(layer, "is_causal", True))
        odd += ["more keys than tokens"] * (k.shape[2] != q.shape[2])
        if odd:
            raise architecture.failure(f"its attention needs {odd[0]}")
        window, kernels = (
            settings.get("sliding_window") or 0,
            tuple(_KERNELS[name] for name in given if name in _KERNELS),
        )
        calls.append(AttentionCall(q.shape[1], k.shape[1], names[layer], k.shape[3], window, kernels))
        return (q[..., : v.shape[3]] + k[:, :1, :, :1] + v[:, :1]).transpose(1, 2)

    stack, tokens = _stack(architecture.skeleton), torch.zeros(1, 2, dtype=torch.int64, device="meta")
    flow = _DataFlow(module, stack, config.hidden_size) if stack else None
    with WithoutValues(), flow or contextlib.nullcontext():
        output = module.get_decoder()(input_ids=tokens, position_ids=tokens, use_cache=False, polystage_attend=attend)
    if len(calls) < config.num_hidden_layers:
        raise architecture.failure("not every layer has attention that transformers lets us replace")
    return Outline(calls, type(output), stack if flow and flow.is_chain else None)


def _stack(skeleton: Any) -> Stack | None:
    """Going by where its parameters are."""
    names, body = {each: name for name, each in skeleton.named_modules()}, skeleton.get_decoder()
    embedding, head = skeleton.get_input_embeddings(), skeleton.get_output_embeddings()
    weighted = [each for each in body.children() if each is not embedding and list(each.parameters())]
    lists = [each for each in weighted if isinstance(each, nn.ModuleList)]
    if len(lists) != 1 or head is None:
        return None
    tail = tuple(names[each] for each in weighted if each is not lists[0])
    stack = Stack((names[embedding], names[head]), tuple(names[each] for each in lists[0]), tail)
    parts = tuple(f"{name}." for each in stack for name in each)
    owners = {each: name for name, each in skeleton.named_parameters()}
    unshared = all(owners[each] == name for name, each in lists[0].named_parameters(names[lists[0]], True, False))
    return stack if unshared and all(name.startswith(parts) for name in owners.values()) else None
