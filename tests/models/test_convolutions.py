"""Convolutions against torch's, in double precision."""

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from polystage.models.checkpoint.files import CheckpointFiles
from polystage.models.checkpoint.source import Source
from polystage.models.checkpoint.weights import Checkpoint
from polystage.models.layers import receptive_field
from polystage.models.layers.convolution import Convolutions
from polystage.models.weight_builder import ModelContext, WeightBuilder
from tests.support.engines import BACK_ENDS, CPU, kernels_of
from tests.support.speech_codecs import drawn


@pytest.mark.parametrize("back_end", BACK_ENDS)
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("kind", "inputs", "outputs", "taps", "stride", "dilation"),
    [
        *(("plain", 16, 20, 7, 1, dilation) for dilation in (1, 3, 9)),
        ("plain", 16, 2, 7, 1, 3),
        ("plain", 3, 5, 3, 1, 2),
        ("plain", 3, 5, 4, 2, 1),
        ("transposed", 5, 3, 11, 5, 1),
        ("transposed", 5, 3, 2, 2, 1),
        ("depthwise", 5, 5, 7, 1, 1),
    ],
)
def test_any_rows_are_torchs(tmp_path, monkeypatch, back_end, causal, kind, inputs, outputs, taps, stride, dilation):
    monkeypatch.setattr(receptive_field, "_CPU_BLOCK", 1)
    shape = (inputs, outputs, taps) if kind == "transposed" else (outputs, 1 if kind == "depthwise" else inputs, taps)
    v, g, bias = drawn("v", shape), drawn("g", (shape[0], 1, 1)), drawn("bias", [outputs])
    save_file({"weight_v": v, "weight_g": g, "bias": bias}, tmp_path / "model.safetensors")
    checkpoint = Checkpoint(CheckpointFiles(Source.open(str(tmp_path))).table(), torch.float32)
    builder, make = (
        WeightBuilder(checkpoint, ModelContext(CPU, torch.float32, kernels_of(back_end))),
        Convolutions(causal, normed=True),
    )
    x, spare = drawn("x", (2002, inputs)), (taps - 1) * dilation + 1 - stride
    weight, left = (g * v / v.norm(dim=(1, 2), keepdim=True)).double(), spare if causal else spare // 2
    if kind == "transposed":
        layer = make.transposed(builder, inputs, outputs, taps, stride)
        theirs = F.conv_transpose1d(x.T.double(), weight, bias.double(), stride).T[spare - left :][: len(x) * stride]
    else:
        groups = inputs // shape[1]
        layer = (
            make(builder, inputs, outputs, taps, stride, dilation) if groups == 1 else make.depthwise(builder, 5, taps)
        )
        theirs = F.conv1d(
            F.pad(x.T.double(), (left, spare - left)), weight, bias.double(), stride, 0, dilation, groups
        ).T
    builder.load()
    for rows in (range(len(theirs)), range(1), range(13, 998), range(len(theirs) - 2, len(theirs))):
        ours = receptive_field.run([layer], x, rows)
        torch.testing.assert_close(ours.double(), theirs[rows.start : rows.stop], atol=5e-5, rtol=0)
