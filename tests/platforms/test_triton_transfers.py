"""A KV cache that moves between NVIDIA's kernels and the references: on a card, or else in Triton's interpreter."""

import pytest

from tests.support import nvidia
from tests.support.kv_layouts import check_latents, check_memories, check_pages

ctx, device = nvidia.ctx, nvidia.device  # fixtures
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.mark.parametrize("stored", ["auto", "int8", "fp8"])
def test_pages(ctx, stored):
    check_pages(ctx.kernels, ctx.device, ctx.dtype, stored)


def test_latents_and_recurrent_state(ctx):
    check_latents(ctx.kernels, ctx.device, ctx.dtype)
    check_memories(ctx.kernels, ctx.device, ctx.dtype, 16, 32)
