"""The profile run: peak activation memory of the largest step, run through the real modules on the meta device.

No value is computed, so it takes moments and no memory. Shapes are checked and allocations are counted as they would
be on the card.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from polystage.engine.draft_scheduler import pack_drafts
from polystage.engine.input_batch import pack
from polystage.engine.model_runner import ModelRunner
from polystage.engine.request import MAX_LOGPROBS, EngineConfig, Request, SamplingParams
from polystage.engine.sampler import Sampler
from polystage.engine.scheduler import ScheduledSequence
from polystage.engine.sequence import BlockTable, Sequence
from polystage.engine.token_engine import validate_request
from polystage.models.batch import SlotSpec, TokenModel
from polystage.models.weight_builder import WeightBuilder
from polystage.platforms.errors import PolystageError
from polystage.platforms.memory_tracker import MemoryTracker

_COSTLIEST = SamplingParams(
    temperature=1.0, top_k=2, top_p=0.5, presence_penalty=1.0, min_probability=0.1, repeat_window=1
)
_NEIGHBOURS = 1 << 17  # positions shared by the other sequences: enough to fill any attention kernel's working set
_RESULTS: dict[Any, tuple[torch.Size, tuple[int, ...], torch.dtype]] = {}

Observer = Callable[[Any], None]  # is told of each operator that is not a view, as it is launched
AttentionCosts = dict[Any, tuple[int, torch.Size, torch.dtype]]  # each call's peak, and its result


class _TrackAllocations(TorchDispatchMode):
    def __init__(self, observe: Observer | None = None) -> None:
        super().__init__()
        self._observe = observe
        self.tracker = MemoryTracker()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled here, and guarding against it would import the compiler

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, aliases = kwargs or {}, [each.alias_info for each in func._schema.returns]
        if func.is_view or not any(_on_meta(each) for each in (*args, *kwargs.values())):
            return func(*args, **kwargs)
        if self._observe:
            self._observe(func)
        # Torch works out a meta result in slow Python, and a long context repeats the same few thousands of times.
        key = func, _outline(args), _outline(tuple(kwargs.items()))
        if key not in _RESULTS:
            result = func(*args, **kwargs)
            if isinstance(result, Tensor) and (not aliases[0] or result is args[0]):
                _RESULTS[key] = result.shape, result.stride(), result.dtype
        elif aliases[0]:
            result = args[0]
        else:
            shape, stride, dtype = _RESULTS[key]
            result = torch.empty_strided(shape, stride, dtype=dtype, device="meta")
        # A result that aliases an argument is an update, perhaps of the cache.
        for each in [] if any(aliases) else result if isinstance(result, tuple | list) else [result]:
            if isinstance(each, Tensor):
                self.tracker.track(each)
        return result


def _attending_once(pages: Any, tracking: _TrackAllocations, costs: AttentionCosts) -> Any:
    """A long context takes thousands of operations in each layer, so layers that are alike are charged as the first."""

    def once(method: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def charged(self: Any, *args: Any, **settings: Any) -> Tensor:
            given = (*args, *settings.values())
            key = method, self.spec, _outline([each for each in given if isinstance(each, Tensor | int)])
            tracker = tracking.tracker
            if key not in costs:
                tracking.tracker = MemoryTracker()
                result = method(self, *args, **settings)
                costs[key], tracking.tracker = (tracking.tracker.peak, result.shape, result.dtype), tracker
            cost, shape, dtype = costs[key]
            tracker.peak = max(tracker.peak, tracker.live + cost)
            return torch.empty(shape, dtype=dtype, device="meta")

        return charged

    methods = {name: once(getattr(pages, name)) for name in ("attend", "select") if hasattr(pages, name)}
    return type(pages.__name__, (pages,), methods)


def _on_meta(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return any(map(_on_meta, value))
    return value.is_meta if isinstance(value, Tensor) else isinstance(value, torch.device) and value.type == "meta"


def _outline(value: Any) -> Any:
    """All that the shape of a result can depend on."""
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.device
    return tuple(map(_outline, value)) if isinstance(value, tuple | list) else (type(value), value)


@torch.no_grad()  # not inference mode, which would hide the copies made inside a product or a reshape
def profile_run(
    model: TokenModel,
    builder: WeightBuilder,
    limits: EngineConfig,
    observe: Observer | None = None,
    known: dict[Any, AttentionCosts] | None = None,
) -> int:
    """The most bytes that a step holds at once, beyond the weights and the cache.

    Runs that are given the same ``known`` work out each kind of attention once between them.
    """
    tracking, ctx = _TrackAllocations(observe), builder.ctx
    paged = {spec.kernel for spec in builder.states if not isinstance(spec, SlotSpec)}
    costs = ({} if known is None else known).setdefault(replace(_one_block(limits), steps_in_flight=1), {})
    caches = {name: _attending_once(getattr(ctx.kernels, name), tracking, costs) for name in paged}
    kernels = replace(ctx.kernels, **caches)
    runner = ModelRunner(model, replace(builder, ctx=replace(ctx, kernels=kernels)), _one_block(limits))
    step = _largest_step(limits, model)
    packed, what = pack(step, model.axes), f"The model fails on a request of {limits.max_model_len} tokens"
    if model.drafter:
        pack_drafts(step, packed, model, (), 0)
    sampler = Sampler(step, packed, builder.ctx.kernels, runner.token_counts)
    # Every row may be an image token, whose features stay on the device for the whole step.
    features = (1 + model.deepstack) * len(packed.tokens) * model.hidden_size * ctx.dtype.itemsize
    peak = _peak(lambda: runner.finish(packed, runner.start(packed, sampler), sampler), what, tracking)
    peak = runner.persistent_bytes + max(peak, runner.balancer.switch_bytes if runner.balancer else 0)
    return peak + features if model.deepstack else peak


@torch.no_grad()
def profile_graphs(model: TokenModel, builder: WeightBuilder, limits: EngineConfig) -> int:
    """The bytes that captured decode graphs keep to themselves: their inputs, and the pool that they share."""
    if not builder.ctx.kernels.capture:
        return 0
    runner = ModelRunner(model, builder, _one_block(limits))

    def work() -> None:
        for graphs in filter(None, (runner.graphs(), runner.drafts.graphs() if runner.drafts else None)):
            # A kernel may need more for few rows, if it then splits each row's work.
            for size in {graphs.sizes[0], graphs.sizes[-1]}:
                graphs.dummy_run(size)

    return _peak(work, "The model fails on a decode step", _TrackAllocations())


@torch.no_grad()
def profile_call(stage: str, model: Callable[[Any], Any], inputs: Any, observe: Observer | None = None) -> int:
    """The most bytes that a batch stage or a diffusion stage holds at once, beyond its weights."""
    return _peak(lambda: model(inputs), f"Stage {stage} fails on its largest input", _TrackAllocations(observe))


def _peak(work: Callable[[], object], failure: str, tracking: _TrackAllocations) -> int:
    try:
        with tracking:
            work()
    except (RuntimeError, IndexError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise PolystageError(f"{failure} ({cause}). Check the sizes in config.json.") from error
    return tracking.tracker.peak


def _one_block(limits: EngineConfig) -> EngineConfig:
    return replace(limits, blocks=1, windows=tuple(replace(each, blocks=1) for each in limits.windows))


def _largest_step(limits: EngineConfig, model: TokenModel) -> list[ScheduledSequence]:
    """The end of the longest prompt, in a full step whose other rows are as many decoding sequences as may run."""
    others = min(limits.max_num_seqs, limits.max_num_batched_tokens) - 1
    longest, step, budget = limits.max_model_len - 1, [], limits.max_num_batched_tokens
    logprobs = None if model.answers or model.code_width else MAX_LOGPROBS
    # With a drafter, as many rows as may be are draft tokens, each of which is sampled.
    spare = min(budget - others - 1, (others + 1) * limits.max_draft_tokens) if model.drafter else 0
    runs = [1 + (spare + slot) // (others + 1) for slot in range(others + 1)]
    for slot in range(others + 1):
        length = longest if slot == 0 else min(longest, max(_NEIGHBOURS // others, budget))
        count = min(length, budget - sum(runs[slot + 1 :]))
        drafts = max(0, min(runs[slot], length - 1) - 1)
        request = Request(
            str(slot), [0] * (length - drafts), 1, _COSTLIEST, top_logprobs=logprobs, prompt_top_logprobs=logprobs
        )
        sequence = Sequence(validate_request(request, model), limits.block_size)
        sequence.slot, sequence.drafted = slot, length - count
        sequence.tables = [BlockTable([0] * -(-length // limits.block_size))] * (1 + len(limits.windows))
        scored = sequence.prompt_logprob_positions(length - count, length)
        step.append(ScheduledSequence(sequence, 0, length - count, [0] * count, 1 + drafts, scored))
        budget -= count
    return step
