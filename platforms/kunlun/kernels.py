"""The P800's kernels. Each leaves a call to the reference if its operator is not known to take it."""

from polystage.platforms.dispatch import DispatchConfig
from polystage.platforms.expert_counts import scatter_count
from polystage.platforms.kernels import Kernels
from polystage.platforms.kunlun import rowwise
from polystage.platforms.kunlun.gated_delta import KunlunDeltaRule
from polystage.platforms.kunlun.graphs import PiecewiseCapture
from polystage.platforms.kunlun.latent_attention import KunlunLatentCache
from polystage.platforms.kunlun.matrix import KunlunMatrix
from polystage.platforms.kunlun.paged_attention import KunlunKVCache
from polystage.platforms.transfer import read_early

KERNELS = Kernels(
    matrix=KunlunMatrix,
    pages=KunlunKVCache,
    latents=KunlunLatentCache,
    rms_norm=rowwise.rms_norm,
    add_rms_norm=rowwise.add_rms_norm,
    rotate=rowwise.rotate,
    route=rowwise.route,
    delta=KunlunDeltaRule,
    count=scatter_count,
    dispatch=DispatchConfig(all_to_all=True),
    capture=PiecewiseCapture(),
    read=read_early,
)
