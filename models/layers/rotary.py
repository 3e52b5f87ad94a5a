"""Rotary position embeddings (RoPE): the frequencies of each scaling method, and the angles for a batch."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from polystage.models.config import LAYER_TYPES, Config
from polystage.platforms.reference.rowwise import Rotation


@dataclass(frozen=True)
class RotarySpec:
    """``dynamic`` and ``longrope`` have other frequencies for sequences beyond the trained length.

    Transformers switches to them when a sequence gets there, which invalidates its cached keys. Here, as in vLLM, a
    deployment that allows such sequences uses them for all, so a key never depends on what follows it.
    """

    frequencies: tuple[float, ...]  # one per pair of channels
    context: int  # the most positions
    gain: float = 1.0  # multiplies queries and keys
    interleaved: bool = False
    sections: tuple[int, ...] = ()  # with several axes, how many pairs each one turns
    interleaved_axes: bool = False  # the axes take turns through the pairs, rather than each taking a run
    score_gain: float = 1.0  # YaRN's ``mscale_all_dim`` factor squared, which DeepSeek multiplies its scores by
    short_context: int | None = None  # the trained length, where the positions beyond need ``long_frequencies``
    long_frequencies: tuple[float, ...] = ()

    def lengthened(self) -> "RotarySpec":
        """With its long frequencies, if it has any."""
        return replace(self, frequencies=self.long_frequencies or self.frequencies)

    @property
    def axes(self) -> list[int]:
        """The axis that turns each pair. Taking turns, the first also has those that the others leave."""
        if not self.interleaved_axes:
            return [axis for axis, pairs in enumerate(self.sections) for _ in range(pairs)]
        turns = (divmod(pair, len(self.sections)) for pair in range(sum(self.sections)))
        return [axis if turn < self.sections[axis] else 0 for turn, axis in turns]


class Rotary:
    def __init__(self, spec: RotarySpec, device: torch.device) -> None:
        self._spec = spec
        self._frequencies = torch.tensor(spec.frequencies, dtype=torch.float32).to(device)
        self._axes = torch.tensor(spec.axes).to(device) if spec.sections else None

    def __call__(self, positions: Tensor) -> Rotation:
        """``positions`` is [axes, rows]."""
        per_pair = positions if self._axes is None else positions.index_select(0, self._axes)
        angles = (per_pair.T.float() * self._frequencies).contiguous()
        cos, sin = angles.cos(), angles.sin()
        if self._spec.gain != 1:
            cos, sin = cos * self._spec.gain, sin * self._spec.gain
        return Rotation(cos, sin, self._spec.interleaved)


def read_rotary(
    config: Config,
    head_size: int,
    context: int,
    theta: float,
    share: float | None = None,
    axes: int = 1,
    interleaved_axes: bool = False,
    text_only: bool = False,
    layer_type: str | None = None,
) -> RotarySpec:
    """Read ``rope_parameters``, or the older ``rope_scaling`` and the keys beside it.

    The other arguments are the family's defaults. ``share`` is how much of a head turns, if it need not be all.
    With ``text_only``, a model that has several axes is given one. A ``layer_type`` is for a model with parameters for
    each type, where the older keys are those of full attention.
    """
    context = config.count("max_position_embeddings", context)
    # Where both are present, the older key is what a model card told the user to add, and transformers prefers it.
    newer, older = config.section("rope_parameters"), config.section("rope_scaling")
    if layer_type:
        if set(newer.values) - set(LAYER_TYPES):
            raise config.refuse("rope_parameters", f"must have an object for each of {' and '.join(LAYER_TYPES)}")
        newer = newer.section(layer_type)
    local = layer_type == "sliding_attention"
    rope = older if older.values and not local else newer

    def setting(key: str, default: float) -> float:
        outer = "rope_local_base_freq" if local and key == "rope_theta" else key
        return rope.number(key, newer.number(key, config.number(outer, default)))

    theta = setting("rope_theta", theta)
    turning = int(head_size * setting("partial_rotary_factor", share or 1))
    if turning != head_size and (share is None or not 0 < turning < head_size):
        holder = next((each for each in (rope, newer) if "partial_rotary_factor" in each), config)
        raise holder.refuse(
            "partial_rotary_factor", "must be at most 1" if share else "this family rotates whole heads"
        )
    if turning % 2:
        raise config.refuse("head_dim", f"rotary positions need an even number of channels, not {turning}")
    sections = _sections(older, newer, turning, axes) if axes > 1 else ()
    if sections:
        rope.expect("mrope_interleaved", interleaved_axes)
    if text_only:  # text has the same position on every axis, so it does not matter which turns which channel
        rope.get("mrope_section")
        rope.get("mrope_interleaved")
    key = "rope_type" if "rope_type" in rope else "type"
    kind = "default" if sections and rope.get(key) == "mrope" else rope.choice(key, *_SCALINGS)
    trained = config.count("original_max_position_embeddings", rope.count("original_max_position_embeddings", context))
    plain = plain_frequencies(theta, turning)
    scaled = _SCALINGS[kind](rope, _Unscaled(plain, theta, trained, context))
    rope.get("type")
    rope.refuse_unread(everything=True)
    return RotarySpec(
        tuple(scaled.frequencies.tolist()),
        scaled.context,
        scaled.gain,
        sections=sections,
        interleaved_axes=interleaved_axes,
        score_gain=scaled.score_gain,
        short_context=scaled.short_context if scaled.short_context != scaled.context else None,
        long_frequencies=() if scaled.long_frequencies is None else tuple(scaled.long_frequencies.tolist()),
    )


def plain_frequencies(theta: float, channels: int) -> Tensor:
    return 1 / theta ** (torch.arange(0, channels, 2, dtype=torch.float32) / channels)


def dynamic_stretch(factor: float) -> float:
    """How much ``dynamic`` slows the slowest pair, for a sequence of ``factor`` times the trained length."""
    return factor * factor - factor + 1


def _sections(older: Config, newer: Config, turning: int, axes: int) -> tuple[int, ...]:
    """``mrope_section``, wherever it is. There is no default: a guess would give wrong answers and no error."""
    holders = [each for each in (older, newer) if "mrope_section" in each] or [older if older.values else newer]
    sections = holders[0].get("mrope_section")
    for other in holders[1:]:
        if other.get("mrope_section") != sections:
            raise other.refuse("mrope_section", f"the other spelling says {sections}; keep one of them")
    sound = isinstance(sections, list) and all(type(each) is int and each > 0 for each in sections)
    if not sound or len(sections) != axes or 2 * sum(sections) != turning:
        why = f"must be {axes} positive numbers that add up to {turning // 2}, half of the {turning} channels that turn"
        raise holders[0].refuse("mrope_section", why)
    return tuple(sections)


@dataclass(frozen=True)
class _Unscaled:
    frequencies: Tensor
    theta: float
    trained: int  # the context before it was stretched
    context: int


class _Scaled(NamedTuple):
    frequencies: Tensor
    context: int
    gain: float = 1.0
    score_gain: float = 1.0
    short_context: int | None = None
    long_frequencies: Tensor | None = None


def _dynamic(rope: Config, base: _Unscaled) -> _Scaled:
    factor = max(rope.number("factor"), 1)
    slowed = base.frequencies / dynamic_stretch(factor) ** torch.linspace(0, 1, len(base.frequencies))
    return _Scaled(base.frequencies, int(base.context * factor), short_context=base.context, long_frequencies=slowed)


def _llama3(rope: Config, base: _Unscaled) -> _Scaled:
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    if high <= low:
        raise rope.refuse("high_freq_factor", "must exceed low_freq_factor")
    turns = base.trained * base.frequencies / (2 * math.pi)
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    return _Scaled(torch.lerp(base.frequencies / rope.number("factor"), base.frequencies, kept), base.context)


def _yarn(rope: Config, base: _Unscaled) -> _Scaled:
    factor, pairs = rope.number("factor", base.context / base.trained), len(base.frequencies)

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(base.trained / (2 * math.pi * times), base.theta)

    def gain_at(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    first, last = pair_that_turns(rope.number("beta_fast", 32)), pair_that_turns(rope.number("beta_slow", 1))
    if rope.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    stretched = ((torch.arange(pairs) - first) / (last - first or 0.001)).clamp(0, 1)
    above, below = (rope.number(key) if rope.get(key) else 0 for key in ("mscale", "mscale_all_dim"))
    gain = rope.number("attention_factor", gain_at(above) / gain_at(below) if above and below else gain_at(1))
    rope.get("finetuned")  # a note from training
    frequencies = torch.lerp(base.frequencies, base.frequencies / factor, stretched)
    return _Scaled(frequencies, max(base.context, int(base.trained * factor)), gain, gain_at(below) ** 2)


def _longrope(rope: Config, base: _Unscaled) -> _Scaled:
    def divided_by(key: str) -> Tensor:
        factors = rope.items(key, (int, float))
        if len(factors) != len(base.frequencies) or min(factors) <= 0:
            raise rope.refuse(key, f"must hold {len(base.frequencies)} positive numbers")
        return base.frequencies / torch.tensor(factors)

    short, slowed = divided_by("short_factor"), divided_by("long_factor")
    factor = rope.number("factor", base.context / base.trained)
    gain = rope.number("attention_factor", math.sqrt(1 + math.log(max(factor, 1), base.trained)))
    return _Scaled(short, max(base.context, base.trained), gain, short_context=base.trained, long_frequencies=slowed)


_SCALINGS: dict[str, Callable[[Config, _Unscaled], _Scaled]] = {
    "default": lambda rope, base: _Scaled(base.frequencies, base.context),
    "linear": lambda rope, base: _Scaled(base.frequencies / rope.number("factor"), base.context),
    "dynamic": _dynamic,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}
