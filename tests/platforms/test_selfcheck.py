import dataclasses

import pytest
import torch

from polystage.platforms.kernels import SCORING, Kernels
from polystage.platforms.reference.paged_attention import KV_CACHE_DTYPES, PagedKVCache
from polystage.platforms.selfcheck import PROBES, CheckConfig, compare, verified_kernels
from tests.support.engines import CPU, kernels_of

BENCH = CheckConfig(CPU, torch.float32, torch.bfloat16, 32)


def test_every_kernel_has_a_probe():
    assert set(PROBES) == {field.name for field in dataclasses.fields(Kernels)}


def test_sound_kernels_are_kept():
    assert verified_kernels(kernels_of("cpu"), BENCH) == (kernels_of("cpu"), [])


@pytest.mark.parametrize("stored", KV_CACHE_DTYPES)
def test_sound_attention_of_every_kind_is_kept(stored):
    config = BENCH._replace(forms=SCORING, kv_cache_dtype=stored)
    assert compare("pages", kernels_of("cpu"), config) is None


class Uncapped(PagedKVCache):
    def attend(self, queries, keys, values, index, scale, softcap, sinks):
        return super().attend(queries, keys, values, index, scale, 0, sinks)


class Sinkless(PagedKVCache):
    def attend(self, *arguments):
        return super().attend(*arguments[:-1])


class Wider(PagedKVCache):
    def __init__(self, spec, *rest):
        super().__init__(dataclasses.replace(spec, window=spec.window and spec.window + 1), *rest)


class Unscaled(PagedKVCache):
    def _read(self, cache, scales, slots, dtype):
        return super()._read(cache, None if scales is None else torch.ones_like(scales), slots, dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("pages", "needs"),
    [
        (Uncapped, {"forms": {"softcap"}}),
        (Sinkless, {"forms": {"sinks"}}),
        (Wider, {"forms": {"window"}}),
        (Unscaled, {"kv_cache_dtype": "int8"}),
    ],
)
def test_attention_is_checked_for_what_the_model_needs_of_it(pages, needs, dtype):
    config = BENCH._replace(dtype=dtype)
    assert compare("pages", Kernels(pages=pages), config) is None
    assert "differs" in compare("pages", Kernels(pages=pages), config._replace(**needs))


def test_sound_latent_kernels_are_kept():
    fast = Kernels(latents=kernels_of("cpu").latents, per_head=kernels_of("cpu").per_head)
    assert verified_kernels(fast, BENCH._replace(forms=frozenset({"latents", "indexer", "per_head"}))) == (fast, [])


def test_a_latent_model_on_the_reference_kernel_is_not_recorded():
    recording = Kernels(capture=lambda work: lambda *_: work())
    assert verified_kernels(recording, BENCH) == (recording, [])
    kernels, (note,) = verified_kernels(recording, BENCH._replace(forms=frozenset({"latents"})))
    assert kernels == Kernels() and "not recorded" in note


def crash(*_):
    raise RuntimeError("no image for this chip\nand a long trace")


@pytest.mark.parametrize(
    ("broken", "words"),
    [
        (lambda x, weight, eps: Kernels().rms_norm(x, weight, eps) * 1.001, "differs from its reference by 1.0e-03"),
        (lambda x, weight, eps: x * torch.nan, "differs"),
        (lambda x, weight, eps: x[:1], "gave shape (1, 80)"),
        (crash, "failed (RuntimeError: no image for this chip)"),
    ],
)
def test_a_wrong_kernel_yields_to_its_reference_and_says_so(broken, words):
    kernels, (note,) = verified_kernels(dataclasses.replace(kernels_of("cpu"), rms_norm=broken), BENCH)
    assert kernels == dataclasses.replace(kernels_of("cpu"), rms_norm=Kernels().rms_norm)
    assert "rms_norm" in note and words in note
