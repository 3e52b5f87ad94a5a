"""Giving a model one rank's share of its weights.

Where transformers' ``base_model_tp_plan`` pairs column-parallel layers with a row-parallel one, they are split so, with
one reduction. Any other linear layer is split by output and gathered, which is right whatever the model does with it.
"""

import re
from collections.abc import Collection
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from polystage.models.checkpoint.weights import Weight
from polystage.models.families.transformers_backend.experts import Experts, find_experts
from polystage.models.families.transformers_backend.outline import AttentionCall
from polystage.models.layers.external_modules import MatrixWeight, bind_weights, is_table, linear_weight
from polystage.models.layers.vocab_embedding import VocabParallelEmbedding
from polystage.models.weight_builder import WeightBuilder
from polystage.platforms.collectives import Group

_UNIT = 32  # ranks cut a width at multiples of this, which suits vector kernels


def gather_columns(group: Group, x: Tensor, widths: list[int]) -> Tensor:
    """Every rank's ``x``, side by side."""
    parts = group.all_gather(F.pad(x, (0, max(widths) - x.shape[1])))
    return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], 1)


class _Gathered:
    def __init__(self, whole: Weight, builder: WeightBuilder) -> None:
        group = self._group = builder.ctx.mesh.tensor
        shares = [group.share(len(whole.rows), _UNIT, rank) for rank in range(group.size)]
        self._matrix, self._widths = builder.matrix(whole.narrow(rows=shares[group.rank])), list(map(len, shares))

    def __call__(self, x: Tensor, bias: Tensor | None) -> Tensor:
        y = gather_columns(self._group, self._matrix(x), self._widths)
        return y if bias is None else y.add_(bias)


class _Reduced:
    def __init__(self, mine: Weight, builder: WeightBuilder) -> None:
        self._matrix, self._group = builder.matrix(mine), builder.ctx.mesh.tensor

    def __call__(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return self._group.all_reduce(self._matrix(x, bias if self._group.rank == 0 else None))


class _Table(VocabParallelEmbedding):
    lookup = VocabParallelEmbedding.embed

    def __call__(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return self.logits(x) if bias is None else self.logits(x).add_(bias)


def bind_shard(module: Any, builder: WeightBuilder, calls: Collection[AttentionCall] = ()) -> None:
    adopted: dict[nn.Parameter, Any] = {}
    for name, theirs in find_experts(module).items():
        parent = name.rpartition(".")[0]
        module.set_submodule(name, Experts(theirs, builder / parent))
        adopted |= _routers(module.get_submodule(parent), len(theirs.down_proj), builder / parent)
    if builder.ctx.mesh.tensor.size > 1:
        plan, kv_heads = getattr(module.config, "base_model_tp_plan", None) or {}, {c.module: c.kv_heads for c in calls}
        for name, block in module.named_modules():
            key = re.sub(r"\.\d+", ".*", name.removeprefix(f"{module.base_model_prefix}."))
            styles = {each: plan.get(f"{key}.{each}") for each in _owners(block)}
            adopted |= _paired(block, styles, kv_heads.get(name), builder / name)
        for name, leaf in module.named_modules():
            if isinstance(weight := getattr(leaf, "weight", None), nn.Parameter) and weight not in adopted:
                adopted |= _by_output(leaf, builder / name)
    bind_weights(module, builder, adopted)


def _routers(block: nn.Module, experts: int, builder: WeightBuilder) -> dict[Any, Tensor]:
    """They stay plain tensors: a small error changes which experts run, and their code may convert their weights."""
    return {
        each.weight: builder.derived(tuple(each.weight.shape), builder.linear(name, *each.weight.shape).read)
        for name, each in block.named_modules()
        if isinstance(each, nn.Linear) and each.out_features == experts and not name.endswith("_proj")
    }


def _owners(block: nn.Module) -> set[str]:
    return {name.rpartition(".")[0] for name, _ in block.named_parameters()}


def _paired(
    block: nn.Module, styles: dict[str, str | None], kv_heads: int | None, builder: WeightBuilder
) -> dict[nn.Parameter, Any]:
    """Nothing, unless the plan accounts for all of the block's parameters. Attention has ``kv_heads``."""
    group = builder.ctx.mesh.tensor
    inward, outward = ([name for name in sorted(styles) if styles[name] == each] for each in ("colwise", "rowwise"))
    layers: dict[str, Any] = {name: block.get_submodule(name) for name in (*inward, *outward)}
    others = {style for name, style in styles.items() if name not in layers}
    if not inward or len(outward) != 1 or not all(isinstance(each, nn.Linear) for each in layers.values()):
        return {}
    width = layers[outward[0]].in_features
    if kv_heads is None:
        sound = not others and width >= group.size and all(layers[name].out_features == width for name in inward)
    else:
        sound = others <= {"replicated_with_grad_allreduce"} and kv_heads % group.size == 0
    adopted: dict[nn.Parameter, Any] = {}
    for name, layer in layers.items() if sound else ():
        whole, count = builder.linear(name, *layer.weight.shape), layer.out_features if name in inward else width
        mine = group.share(count, _UNIT if kv_heads is None else 1)
        held = (
            builder.matrix(whole.narrow(rows=mine)) if name in inward else _Reduced(whole.narrow(columns=mine), builder)
        )
        adopted[layer.weight] = MatrixWeight(held, layer.weight.shape, builder)
        if name in inward and layer.bias is not None:
            adopted[layer.bias] = builder.vector(builder.weight(f"{name}.bias", count).narrow(columns=mine))
    return adopted


def _by_output(leaf: Any, builder: WeightBuilder) -> dict[nn.Parameter, Any]:
    shape = leaf.weight.shape
    if is_table(leaf):
        return {leaf.weight: MatrixWeight(_Table(builder, *shape), shape, builder)}
    whole = linear_weight(leaf, builder)
    if whole is None or len(whole.rows) < builder.ctx.mesh.tensor.size:
        return {}
    return {leaf.weight: MatrixWeight(_Gathered(whole, builder), shape, builder)}
