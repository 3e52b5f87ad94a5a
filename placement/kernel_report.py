"""What a stage gets on its cards: which operations are not fused, and whether decode steps are graphs.

An operation is not fused if the card's kernel leaves it to the reference, which it does on the meta device too.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from polystage.engine.graph_runner import capture_sizes
from polystage.models.stage import Stage, TokenStage
from polystage.placement.dispatch_report import dispatch_note
from polystage.placement.kernel_trace import Shard, Trace, trace
from polystage.placement.plan import StagePlan
from polystage.placement.stage_cache import cached_per_stage
from polystage.platforms.dispatch import ExpertsShape
from polystage.platforms.reference.activation import GELU_TANH, SILU
from polystage.platforms.reference.quantization import QuantSpec
from polystage.platforms.selfcheck.calls import Call, format_name
from polystage.platforms.selfcheck.dispatch import experts_shape

# Convolutions and unquantised products are not named: each is one operator of torch, and so the vendor's own kernel.
_NAMES = {
    "rms_norm": "RMSNorm",
    "add_rms_norm": "RMSNorm",
    "rotate": "rotary embedding",
    "route": "expert routing",
    "gate": "sigmoid gating",
    "delta": "gated delta rule",
    "sample": "sampling",
    "latents": "latent attention (MLA)",
    "entries": "compressed attention",
}
_ACTIVATIONS = {SILU: "SwiGLU", GELU_TANH: "GeGLU"}
_CACHES = ("pages", "latents", "entries")
_CACHE_WRITES = "KV cache writes"


def with_kernel_report(stage: Stage[Any], plan: StagePlan) -> StagePlan:
    """The same plan, with ``dispatch`` filled in, and ``unfused`` and ``why_eager`` if it is on cards."""
    shard = Shard.of(plan, 0)
    if shard.card.host:
        return replace(plan, dispatch=dispatch_note(shard, None))
    # Neither depends on the size of the cache, which differs from one plan of a model to the next.
    pools = tuple(replace(each, blocks=1) for each in plan.limits.windows)
    limits = replace(plan.limits, blocks=1, windows=pools, max_idle_blocks=None)
    unfused, why_eager, shape = _report(stage, shard._replace(layers=None, limits=limits))
    why_eager = "as asked" if plan.enforce_eager else why_eager
    return replace(plan, unfused=list(unfused), why_eager=why_eager, dispatch=dispatch_note(shard, shape))


def kernel_notes(plan: StagePlan) -> Iterator[str]:
    card = plan.ranks[0].card.name
    if plan.unfused:
        yield f"In stage {plan.name}, these are not fused on {card}, and run in plain torch: {', '.join(plan.unfused)}."
    if plan.unfused is not None and plan.kind == "token" and plan.role != "prefill":
        eager = f"Decode steps run eagerly, without graphs: {plan.why_eager}."
        yield eager if plan.why_eager else "Decode steps are replayed as graphs."
    if plan.dispatch:
        yield f"In stage {plan.name}, {plan.dispatch}"


@cached_per_stage
def _report(stage: Stage[Any], shard: Shard) -> tuple[tuple[str, ...], str | None, ExpertsShape | None]:
    prefill = _unfused(calls := trace(stage, shard))
    if not isinstance(stage, TokenStage):
        return tuple(prefill), "it has no decode steps", None
    decode = _unfused(trace(stage, shard, decoding=True))
    names = tuple(
        name + (" in prefill" if name not in decode else " in decode" if name not in prefill else "")
        for name in prefill | decode
    )
    return names, _why_eager(stage, shard, decode), experts_shape(calls, shard.parallel.expert)


def _why_eager(stage: TokenStage, shard: Shard, decode: dict[str, str]) -> str | None:
    model, builder = stage.build(shard.context(shard.kernels, (0,), first=False))
    if not shard.kernels.capture:
        return f"polystage has none for {shard.card.name}"
    if not capture_sizes(model, builder.ctx, shard.limits):
        return "polystage has none for this kind of model"
    slow = [name for name, kernel in decode.items() if kernel in _CACHES and name != _CACHE_WRITES]
    return f"{slow[0]} is not fused" if slow and not getattr(shard.kernels.capture, "piecewise", False) else None


def _unfused(calls: Trace) -> dict[str, str]:
    """The name of each, with its kernel, in the order of a step."""
    return {name: call.kernel for call, functions in calls.items() if functions for name in _names(call, functions)}


def _names(call: Call, functions: set[str]) -> Iterator[str]:
    """A kernel may leave all of a call to the reference, or only a part such as its activation."""
    if call.kernel == "matrix":
        spec = call.matrices[0]
        quantized = [each.stored for each in call.matrices if isinstance(each.stored, QuantSpec)]
        activating = {each for each in functions if each.startswith("activation.")}
        if functions - activating and (spec.routed or quantized):
            formats = " and ".join(dict.fromkeys(map(format_name, quantized)))
            yield f"{formats} {'experts' if spec.routed else 'matmuls'}".lstrip()
        elif activating:
            yield _ACTIVATIONS.get(spec.activation, "clamped SwiGLU")
    elif call.kernel == "pages":
        writing = all(each.startswith(("kv_quantization.", "paged_attention._write")) for each in functions)
        yield _CACHE_WRITES if writing else _attention(*call.arguments)
    elif functions == {"gated_delta._convolve"}:
        yield "gated delta's convolution"
    elif call.method == "select":
        yield "sparse attention's indexer"
    elif call.kernel == "latents" and call.arguments[-1]:
        yield "sparse latent attention"
    elif call.kernel in _NAMES:
        yield _NAMES[call.kernel]


def _attention(spec: Any, *arguments: Any) -> str:
    *_, softcap, sinks = arguments
    extras = ["a soft-cap"] * bool(softcap) + ["sinks"] * bool(sinks)
    extras += ["an 8-bit cache"] * spec.quantized
    return f"{'sliding-window ' * bool(spec.window)}attention" + f" with {' and '.join(extras)}" * bool(extras)
