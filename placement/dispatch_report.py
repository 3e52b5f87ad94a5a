"""What a plan says of how rows reach their experts in steps of each size."""

import itertools

from polystage.placement.kernel_trace import Shard
from polystage.platforms.dispatch import ExpertsShape, Method


def dispatch_note(shard: Shard, shape: ExpertsShape | None) -> str | None:
    if shard.parallel.data == 1:
        return None
    config, tensor, largest = shard.kernels.dispatch, shard.parallel.tensor, shard.limits.max_num_batched_tokens
    fused, small = config.fused, min(config.small_step, largest)
    # Each method with the largest step that takes it. All steps that are not small take the same.
    sizes = itertools.chain(range(1, small + 1), [largest])
    limits = {config.method(rows, tensor, shape): rows for rows in sizes}
    names = {method: fused.title if fused and method is Method.FUSED else method.value for method in limits}
    *smaller, last = limits
    ways = [f"{names[method]} while no group has more than {limits[method]} in a step" for method in smaller]
    note = f"tokens reach their experts by {', by '.join([*ways, names[last]])}{' beyond that' * bool(smaller)}."
    if fused and shape and limits.get(Method.FUSED, 0) < small and (remedy := fused.remedy(shape, -(-small // tensor))):
        note += f" With {remedy}, {fused.title} would take steps of up to {small}."
    return note
