"""The kernels of the 910B and 910C. Each leaves a call to the reference if its operator is not documented for it."""

from polystage.platforms.ascend import graphs, rowwise
from polystage.platforms.ascend.gated_delta import AscendDeltaRule
from polystage.platforms.ascend.latent_attention import AscendLatentCache, per_head
from polystage.platforms.ascend.matrix import AscendMatrix
from polystage.platforms.ascend.paged_attention import AscendKVCache
from polystage.platforms.expert_counts import scatter_count
from polystage.platforms.kernels import Kernels
from polystage.platforms.transfer import read_early

KERNELS = Kernels(
    matrix=AscendMatrix,
    pages=AscendKVCache,
    latents=AscendLatentCache,
    per_head=per_head,
    rms_norm=rowwise.rms_norm,
    add_rms_norm=rowwise.add_rms_norm,
    rotate=rowwise.rotate,
    route=rowwise.route,
    delta=AscendDeltaRule,
    count=scatter_count,
    capture=graphs.capture,
    read=read_early,
)
