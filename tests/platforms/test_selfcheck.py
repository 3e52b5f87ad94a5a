import dataclasses

import pytest
import torch

from polystage.platforms.kernels import Kernels
from polystage.platforms.selfcheck import PROBES, CheckConfig, verified_kernels
from tests.support.engines import CPU, kernels_of

BENCH = CheckConfig(CPU, torch.float32, torch.bfloat16, 32)


def test_every_kernel_has_a_probe():
    assert set(PROBES) == {field.name for field in dataclasses.fields(Kernels)}


def test_sound_kernels_are_kept():
    assert verified_kernels(kernels_of("cpu"), BENCH) == (kernels_of("cpu"), [])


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
