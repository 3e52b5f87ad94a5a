"""A small probe of each kernel, with the cases in which its code differs. Each runs on any device."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from polystage.platforms.kernels import OPTIONAL, SCORING, Kernels
from polystage.platforms.reference.activation import GELU_TANH, Activation
from polystage.platforms.reference.compressed_attention import EntryCacheSpec
from polystage.platforms.reference.gated_delta import DeltaShape, DeltaWeights
from polystage.platforms.reference.latent_attention import LatentCacheSpec
from polystage.platforms.reference.matrix import Matrix, MatrixSpec, MatrixVariant
from polystage.platforms.reference.paged_attention import AttentionMetadata, KVCacheSpec
from polystage.platforms.reference.quantization import QuantSpec
from polystage.platforms.reference.rowwise import SOFTMAX, Rotation, Scoring
from polystage.platforms.reference.sampling import SamplingMetadata
from polystage.platforms.selfcheck import dispatch
from polystage.platforms.selfcheck.inputs import CheckConfig, Inputs
from polystage.platforms.slot_mapping import rows_of

EVERY_FORM: frozenset[MatrixVariant | str] = (
    OPTIONAL
    | SCORING
    | {"activations"}  # a model's own are probed at its sizes
    | frozenset(
        MatrixVariant(stored, routed)
        for stored in (
            torch.bfloat16,
            QuantSpec("fp8", 128, 128, torch.float32),
            QuantSpec("fp8", 128, 128, torch.float32, fp8_inputs=True),
            QuantSpec("fp8", 1, 512, torch.float32, fp8_inputs=True),
            QuantSpec("int8", 1, 512, torch.float32, int8_inputs=True),
            QuantSpec("int8", 1, 32, torch.float16),
            QuantSpec("int4", 1, 32, torch.float16),
        )
        for routed in (False, True)
    )
)


def rounds_inputs(stored: torch.dtype | QuantSpec) -> bool:
    """Whether a card may round a product's inputs to 8 bits. The reference never does."""
    return isinstance(stored, QuantSpec) and (stored.int8_inputs or stored.fp8_inputs)


def by_expert(ids: Tensor, weights: Tensor, experts: int) -> list[Tensor]:
    """How often a router chose each expert for each row, and with what weight. Its results come in any order."""
    chosen = ids[..., None] == torch.arange(experts, device=ids.device)
    return [chosen.sum(1), (chosen * weights[..., None]).sum(1)]


def _matrix(kernels: Kernels, random: Inputs) -> list[Tensor]:
    config, results = random.config, []
    ids = (torch.arange(22).view(11, 2) % 4).to(config.device)

    def filled(spec: MatrixSpec) -> Matrix:
        made = kernels.matrix(spec, config.dtype, config.device)
        for group in range(spec.groups):
            for row in range(0, spec.rows, spec.outputs):
                made.write(group, row, random.weights(spec.outputs, spec.columns, spec.stored))
        return made

    for stored, routed in config.matrices:
        if isinstance(stored, QuantSpec):
            by_row = stored.int8_inputs or (stored.fp8_inputs and stored.height == 1)
            width = 512 if by_row else min(stored.width, 128)
            stored = stored._replace(height=math.gcd(stored.height, 128), width=width)
        if routed:
            up, down = (filled(MatrixSpec(rows, 128, stored, 3, rows == 256, routed)) for rows in (256, 128))
            results.append(up.experts(down, random(11, 128), ids, random.wide(11, 2)))
        else:
            plain = filled(MatrixSpec(80, 128, stored))
            results += [plain(random(1, 128)), plain(random(11, 128), random(80)), plain.lookup(ids[:, 1] * 25)]
            results.append(plain.only(range(37, 70), random(2, 128)))
            results.append(filled(MatrixSpec(256, 256, stored, gated=True))(random(3, 256)))
            if rounds_inputs(stored):  # a card may do so only for many rows
                results.append(filled(MatrixSpec(128, 512, stored))(random(80, 512)))
    for activation in (Activation(1.702, limit=1.5, shift=1.0), GELU_TANH) if "activations" in config.forms else ():
        results.append(filled(MatrixSpec(64, 128, config.stored, gated=True, activation=activation))(random(3, 128)))
    return results


def _pages(kernels: Kernels, random: Inputs) -> list[Tensor]:
    config, block, results = random.config, random.config.block_size, []
    steps, window = [(block - 2, 5), (4, 1), (1, 4), (1, 1)], 5 * ("window" in config.forms)
    softcap, sinks = 2.0 * ("softcap" in config.forms), random.wide(4) + 2 if "sinks" in config.forms else None
    # Vendors choose an operator for 16 bits by the head size, and by the kind of step.
    for size in (64,) if config.dtype == torch.float32 else (64, 128):
        plain = KVCacheSpec(kv_heads=2, head_size=size, dtype=config.kv_cache_dtype)
        results += _steps(kernels, random, plain, steps, 0.0, None)
        if window or sinks is not None:
            results += _steps(kernels, random, dataclasses.replace(plain, window=window), steps, 0.0, sinks)
        if softcap:
            results += _steps(kernels, random, plain, steps, softcap, sinks)
    return results


def _steps(
    kernels: Kernels,
    random: Inputs,
    spec: KVCacheSpec,
    steps: list[tuple[int, int]],
    softcap: float,
    sinks: Tensor | None,
) -> list[Tensor]:
    """Attention of two sequences, with so many rows in each step. A decode step has the index of a graph, if any."""
    device, dtype, block_size = random.config.device, random.config.dtype, random.config.block_size
    pages, results = kernels.pages(spec, 4, block_size, dtype, device), []
    for starts, counts in zip(np.cumsum([(0, 0), *steps[:-1]], 0), np.array(steps), strict=True):
        layout = AttentionMetadata(starts, counts, np.array([[2, 0], [3, 1]]))
        if kernels.capture and counts.max() == 1:
            index = pages.fixed_index(2, 3, block_size, device)
            pages.refill(index, layout, block_size)
        else:
            index = pages.index(layout, block_size, device)
        rows = random.heads(int(counts.sum()), 8, spec.head_size, quantized=spec.quantized)
        queries, keys, values = rows.to(dtype).to(device).split([4, 2, 2], dim=1)
        results.append(pages.attend(queries, keys, values, index, 0.125, softcap, sinks))
    return results


def _latents(kernels: Kernels, random: Inputs) -> list[Tensor]:
    """Prompts, a later chunk and a decode step, at the only sizes that vendors' operators take."""
    device, dtype, block_size = random.config.device, random.config.dtype, random.config.block_size
    cache = kernels.latents(LatentCacheSpec(heads=2, rank=512, rope=64, index_size=128), 6, block_size, dtype, device)
    tables, starts = np.array([[2, 0, 5], [3, 1, 4]]), np.zeros(2, np.int64)
    results = []
    # The indexer's keys are one vector at lengths so far apart that rounding cannot change their order.
    key, query, weight, reach = random.host(128), random.host(32, 128), random.host(32), block_size + 18
    lengths = 1.05 ** (random.host(reach).argsort() - reach / 2)
    for counts in np.array([[block_size - 2, 5], [18, 1], [1, 1]]):
        layout, rows = AttentionMetadata(starts, counts, tables), int(counts.sum())
        if kernels.capture and rows == 2:
            index = cache.fixed_index(2, 3, block_size, device)
            cache.refill(index, layout, block_size)
        else:
            index = cache.index(layout, block_size, device)
        latents, ropes = random(rows, 576).split([512, 64], 1)
        inputs = random(rows, 2, 512), random(rows, 2, 64), latents, ropes, index, 0.06
        results.append(cache.attend(*inputs))
        if "indexer" in random.config.forms:
            signs = 1 - 2 * (torch.arange(rows)[:, None] % 2)
            given = query.repeat(rows, 1, 1), signs * weight, lengths[rows_of(layout)[1], None] * key
            queries, weights, keys = (each.to(dtype).to(device) for each in given)
            selected = cache.select(queries, weights, keys, index, 16)
            results += [selected.sort().values, cache.attend(*inputs, selected)]
        starts = starts + counts
    return results


def _entries(kernels: Kernels, random: Inputs) -> list[Tensor]:
    device, dtype, size = random.config.device, random.config.dtype, random.config.block_size
    cache = kernels.entries(EntryCacheSpec(64, window=7), 2, size, dtype, device)
    index = cache.index(AttentionMetadata(np.array([0]), np.array([size + 3]), np.array([[1, 0]])), size, device)
    cache.write(index, random(size + 3, 64))
    return [cache.attend(kernels.per_head, random(size + 3, 2, 64) / 8, random.wide(2), index, None, None, 0)]


def _per_head(kernels: Kernels, random: Inputs) -> list[Tensor]:
    sizes = (80, 50), (128, 256)  # Ascend's operator takes only multiples of 128
    return [kernels.per_head(random(3, 3, inputs)[:, 1:], random(2, inputs, outputs) / 11) for inputs, outputs in sizes]


def _rms_norm(kernels: Kernels, random: Inputs) -> list[Tensor]:
    return [kernels.rms_norm(x, random(x.shape[-1]), 1e-6) for x in (random(3, 80), random(3, 4, 64)[:, :2])]


def _add_rms_norm(kernels: Kernels, random: Inputs) -> list[Tensor]:
    residual = random(3, 80)
    return [kernels.add_rms_norm(residual, random(3, 80), 0.5, random(80), 1e-6), residual]


def _rotate(kernels: Kernels, random: Inputs) -> list[Tensor]:
    results = []
    for pairs, interleaved in ((32, False), (16, True)):
        results.append(random(3, 6, 64))
        angles = random.wide(3, pairs)
        kernels.rotate(results[-1][:, :4], results[-1][:, 4:], Rotation(angles.cos(), angles.sin(), interleaved))
    return results


def _route(kernels: Kernels, random: Inputs) -> list[Tensor]:
    cases, results = [(16, 3, True, None, SOFTMAX), (16, 2, False, random.wide(16), SOFTMAX)], []
    if "sigmoid_route" in random.config.forms:
        cases.append((256, 8, True, random.wide(256), Scoring(True, 8, 4, 2.5)))
        cases.append((160, 8, True, random.wide(160), Scoring(True)))
    for experts, top_k, normalize, bias, scoring in cases:
        # No two are equal in any type, since devices break ties differently.
        logits = (random.host(5, experts).argsort() - experts // 2) / (64 if scoring.sigmoid else 4)
        logits = logits.to(random.config.dtype).to(random.config.device)
        results += by_expert(*kernels.route(logits, top_k, normalize, bias, scoring), experts)
    return results


def _sample(kernels: Kernels, random: Inputs) -> list[Tensor]:
    temperature, top_p, min_p, uniform = np.array(
        [[0, 1, 0.7, 1, 1.3], [1, 1, 1, 0.8, 0.9], [0, 0, 0, 0, 0.05], [0.5, 0.3, 0.9, 0.6, 0.2]], np.float32
    )
    return [
        kernels.sample(
            random.wide(5, 100) * 3, SamplingMetadata(temperature, np.array([0, 0, 5, 0, 20]), top_p, min_p, uniform)
        )
    ]


def _delta(kernels: Kernels, random: Inputs) -> list[Tensor]:
    dtype, shapes = random.config.dtype, [DeltaShape(key_heads=2, value_heads=4, key_size=32, value_size=48, taps=4)]
    if dtype != torch.float32:  # the only size that vendors' operators take
        shapes.append(DeltaShape(1, 2, 128, 128, taps=4, narrow_memory=dtype == torch.bfloat16))
    return [each for shape in shapes for each in _delta_steps(kernels, random, shape)]


def _delta_steps(kernels: Kernels, random: Inputs, shape: DeltaShape) -> Iterator[Tensor]:
    """Prompts, a step that mixes a prompt with decoding, and a decode step."""
    device, heads = random.config.device, shape.value_heads
    filters, log_rates = random.wide(shape.taps, shape.channels), random.wide(heads) - 2
    rule = kernels.delta(
        shape, DeltaWeights(filters, log_rates, random.wide(heads), random.wide(shape.value_size), 1e-6)
    )
    tails = torch.full((3, *rule.tail_shape), torch.nan, dtype=random.config.dtype, device=device)
    memories = torch.full((3, *rule.memory_shape), torch.nan, dtype=rule.memory_dtype, device=device)
    for starts, counts in (([0, 0], [67, 2]), ([67, 2], [1, 4]), ([68, 6], [1, 1])):
        layout = AttentionMetadata(np.array(starts), np.array(counts), np.zeros((2, 0), np.int64))
        x, controls = random(sum(counts), shape.channels + shape.widths[2]), random(sum(counts), 2 * heads)
        yield rule(x, controls, tails, memories, rule.index(layout, torch.tensor([2, 0]).to(device)))


def _gate(kernels: Kernels, random: Inputs) -> list[Tensor]:
    return [kernels.gate(random(3, 80), logits) for logits in (random(3, 100)[:, 20:], random(3, 1))]


def _convolve(kernels: Kernels, random: Inputs) -> list[Tensor]:
    x, weight, bias = random(1, 5, 7, 6, 9), random(11, 5, 3, 3, 3), random(11)
    return [kernels.convolve(x, weight, bias, stride) for stride in ((1, 1, 1), (2, 1, 1))]


def _capture(kernels: Kernels, random: Inputs) -> list[Tensor]:
    """That a replay reads its tensors afresh. Each of a model's own graphs is checked when it is recorded."""
    x, out = random(3, 80), random(3, 80)

    def work() -> None:
        torch.mul(x, 2, out=out)

    replay = _captured(kernels, random.config, work)
    x.copy_(random(3, 80))
    replay()
    return [out]


def _count(kernels: Kernels, random: Inputs) -> list[Tensor]:
    """In a graph too, so that a card which cannot capture this kernel loses it, and not its graphs."""
    device = random.config.device
    ids, amounts = random.host(2048, 40).argmax(1).to(device), (random.host(2048) > -1).float().to(device)
    layers = torch.zeros(3, 40, dtype=torch.float32, device=device)
    replay = _captured(kernels, random.config, lambda: kernels.count(layers[1], ids, amounts))
    layers.fill_(1)  # a capture may have run it any number of times
    kernels.count(layers[2], ids, amounts)
    replay()
    return [layers.long()]


def _captured(kernels: Kernels, config: CheckConfig, work: Callable[[], None]) -> Callable[[], None]:
    """Does ``work``. The result does it again, as a graph if there are any."""
    work()
    if not kernels.capture or config.device.type == "meta":
        return work
    return functools.partial(kernels.capture(work), kernels.pages.fixed_index(1, 1, config.block_size, config.device))


def _replayer(kernels: Kernels, random: Inputs) -> list[Tensor]:
    replay, results = kernels.replayer() if kernels.replayer else None, []
    update, weight = random(3, 80), random(80)
    for _ in range(3):
        run = functools.partial(kernels.add_rms_norm, x := random(3, 80), update, 1.0, weight, 1e-5)
        results += [(replay(run, weight, [x]) if replay else run()).clone(), x]
    return results


def _read(kernels: Kernels, random: Inputs) -> list[Tensor]:
    x = random(3, 80)
    return [x if x.is_meta else kernels.read(x * 2)()]


PROBES: dict[str, Callable[[Kernels, Inputs], list[Tensor]]] = {
    "matrix": _matrix,
    "pages": _pages,
    "latents": _latents,
    "entries": _entries,
    "per_head": _per_head,
    "rms_norm": _rms_norm,
    "add_rms_norm": _add_rms_norm,
    "rotate": _rotate,
    "route": _route,
    "sample": _sample,
    "delta": _delta,
    "gate": _gate,
    "convolve": _convolve,
    "dispatch": dispatch.probe,
    "capture": _capture,
    "count": _count,
    "replayer": _replayer,
    "read": _read,
}
