"""The CPU's kernels. They compute in float32, and give a row the same bits in any batch and under any chunking."""

from polystage.platforms.cpu import convolution, rowwise, sampling
from polystage.platforms.cpu.gated_delta import PanelDeltaRule
from polystage.platforms.cpu.latent_attention import PanelLatentCache, per_head
from polystage.platforms.cpu.matrix import PanelMatrix
from polystage.platforms.cpu.paged_attention import PanelKVCache
from polystage.platforms.cpu.replay import KernelReplayer
from polystage.platforms.dispatch import DispatchConfig
from polystage.platforms.expert_counts import scatter_count
from polystage.platforms.kernels import Kernels

KERNELS = Kernels(
    matrix=PanelMatrix,
    pages=PanelKVCache,
    latents=PanelLatentCache,
    per_head=per_head,
    rms_norm=rowwise.rms_norm,
    add_rms_norm=rowwise.add_rms_norm,
    rotate=rowwise.rotate,
    route=rowwise.route,
    sample=sampling.sample,
    delta=PanelDeltaRule,
    gate=rowwise.gate,
    convolve=convolution.convolve,
    count=scatter_count,
    dispatch=DispatchConfig(all_to_all=True, small_step=16, ordered=True),  # it has no graphs
    replayer=KernelReplayer,
)
