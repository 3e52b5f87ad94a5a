"""A transformers language model behind our runner: its layers, with our matrices and our paged attention."""

import contextlib
import copy
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from polystage.models.batch import Batch, TokenModel
from polystage.models.families.transformers_backend.architecture import ATTENTION
from polystage.models.families.transformers_backend.experts import Experts
from polystage.models.families.transformers_backend.outline import AttentionCall, Outline, Stack, WithoutValues
from polystage.models.families.transformers_backend.sharding import bind_shard, gather_columns
from polystage.models.phases import Spans
from polystage.models.weight_builder import WeightBuilder
from polystage.platforms.collectives import Group
from polystage.platforms.reference.paged_attention import KVCacheSpec

# From a module, [1, heads, rows, size] queries, keys and values, a mask and settings, to [1, rows, heads, size].
Attend = Callable[[nn.Module, Tensor, Tensor, Tensor, Any, dict[str, Any]], Tensor]


class _PartEnds(Exception):
    """Carries the output of a pipeline part's last layer out of the model's own loop."""


class _Absent(nn.Module):
    """A layer that another part of the pipeline has."""

    def __init__(self, theirs: nn.Module, later: bool) -> None:
        super().__init__()
        vars(self).update({name: value for name, value in vars(theirs).items() if not name.startswith("_")})
        self._later = later

    def forward(self, hidden: Tensor, *_: Any, polystage_received: Tensor | None = None, **__: Any) -> Tensor:
        if self._later:
            raise _PartEnds(hidden)
        return hidden if polystage_received is None else polystage_received


def _part(skeleton: Any, stack: Stack, layers: Collection[int], ends: bool) -> Any:
    """A copy with only these layers. The tail goes with the last layer."""
    last, held = max(layers, default=-1), skeleton.get_submodule
    stand_ins: dict[int, Any] = {
        id(held(name)): _Absent(held(name), number > last)
        for number, name in enumerate(stack.layers)
        if number not in layers
    }
    dropped = stack.ends * (not ends) + stack.tail * (last < len(stack.layers) - 1)
    return copy.deepcopy(skeleton, stand_ins | {id(held(name)): nn.Identity() for name in dropped})


class TransformersModel(TokenModel):
    """A step's rows pass as one sequence, which is right if only attention mixes them. ``verify`` checks that."""

    def __init__(self, skeleton: Any, outline: Outline, layers: Collection[int], builder: WeightBuilder) -> None:
        """``layers`` count only where the outline has a stack."""
        self._ctx, self._output, mesh = builder.ctx, outline.output, builder.ctx.mesh
        module = _part(skeleton, outline.stack, layers, mesh.first) if outline.stack else copy.deepcopy(skeleton)
        self._module, self._body = module, module.get_decoder()
        self.hidden_size, self.vocab_size = module.config.hidden_size, module.config.vocab_size
        held = dict(module.named_modules())
        self.calls = [each for each in outline.calls if each.module in held]
        self.pages = [KVCacheSpec(len(each.share(mesh.tensor)[1]), each.head_size, each.window) for each in self.calls]
        for kernel in {kernel for each in self.calls for kernel in each.kernels}:
            builder.uses(kernel)
        self._first_state = len(builder.states)  # a drafter's follow its target's
        bind_shard(module, builder, self.calls)
        self.experts = [each for each in module.modules() if isinstance(each, Experts)]

    def embed(self, batch: Batch) -> Tensor:
        """The tokens themselves: a model may do more with them than look them up."""
        return batch.tokens

    def forward(self, batch: Batch, hidden: Tensor) -> Tensor:
        mine = slice(self._first_state, self._first_state + len(self.calls))
        layers = zip(self.calls, batch.states[mine], batch.indices[mine], strict=True)

        def attend(_: nn.Module, q: Tensor, k: Tensor, v: Tensor, __: Any, settings: dict[str, Any]) -> Tensor:
            return _attend(*next(layers), self._ctx.mesh.tensor, q, k, v, settings)

        return self._through(hidden, batch.positions, attend)

    def logits(self, hidden: Tensor, spans: Spans = ()) -> Tensor:
        """The whole model's own code, which may scale or cap them, with its layers' work already done."""
        with _replaced(self._body, "forward", lambda *_, **__: self._output(last_hidden_state=hidden[None])):
            tokens = torch.zeros(1, len(hidden), dtype=torch.int64, device=hidden.device)
            return self._module(input_ids=tokens, use_cache=False).logits[0].float()

    def eager(self, given: Tensor) -> Tensor:
        """For one sequence, by the model's own attention and masks: its logits, or a pipeline part's output."""
        self._module.config._attn_implementation = "eager"
        try:
            if self._ctx.mesh.first and self._ctx.mesh.last:
                return self._module(input_ids=given[None], use_cache=False).logits[0].float()
            return self._through(given, torch.arange(len(given), device=given.device)[None], None)
        finally:
            self._module.config._attn_implementation = ATTENTION

    def _through(self, given: Tensor, positions: Tensor, attend: Attend | None) -> Tensor:
        """From tokens, or from the output of the pipeline's part before."""
        inputs = {"input_ids": given[None]}
        if given.is_floating_point():  # what the model does to embeddings before its first layer is thrown away
            inputs = {"inputs_embeds": torch.zeros_like(given[None]), "polystage_received": given[None]}
        try:
            with WithoutValues() if given.is_meta else contextlib.nullcontext():
                output = self._body(**inputs, position_ids=positions, use_cache=False, polystage_attend=attend)
            hidden = output.last_hidden_state
        except _PartEnds as end:
            (hidden,) = end.args
        return hidden[0].to(self._ctx.dtype).contiguous()


def _attend(
    call: AttentionCall, pages: Any, index: Any, group: Group, q: Tensor, k: Tensor, v: Tensor, settings: dict[str, Any]
) -> Tensor:
    """Where the projections have given a rank every head, it attends with its own and gathers the others."""
    gathers, sinks, size = group.size > 1 and q.shape[1] == call.heads, settings.get("s_aux"), v.shape[3]
    if gathers:
        heads, kv_heads = (slice(each.start, each.stop) for each in call.share(group))
        q, k, v, sinks = q[:, heads], k[:, kv_heads], v[:, kv_heads], None if sinks is None else sinks[heads]
    if size < call.head_size:
        v = F.pad(v, (0, call.head_size - size))
    queries, keys, values = (each[0].transpose(0, 1).to(v.dtype).contiguous() for each in (q, k, v))
    scale, softcap = settings.get("scaling") or call.head_size**-0.5, settings.get("softcap") or 0.0
    mixed = pages.attend(queries, keys, values, index, scale, softcap, None if sinks is None else sinks.float())
    if gathers:
        shares = (call.share(Group(rank, group.size))[0] for rank in range(group.size))
        mixed = gather_columns(group, mixed, [len(each) * call.head_size for each in shares])
    mixed = mixed.view(1, len(queries), -1, call.head_size)
    return mixed if size == call.head_size else mixed[..., :size].contiguous()


@contextlib.contextmanager
def _replaced(module: nn.Module, name: str, value: Any) -> Iterator[None]:
    vars(module)[name] = value
    try:
        yield
    finally:
        del vars(module)[name]
