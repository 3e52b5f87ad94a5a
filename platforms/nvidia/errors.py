"""What CUDA's errors mean. Cards that pose as CUDA raise them too."""

from polystage.platforms.accelerator import LESS_MEMORY, ErrorPattern
from polystage.platforms.base import Severity

CUDA_ERRORS = (
    ErrorPattern(r"CUDA out of memory|CUBLAS_STATUS_ALLOC_FAILED", Severity.MEMORY, LESS_MEMORY),
    ErrorPattern(r"CUDA error: out of memory", Severity.PROCESS, f"Free the card of other processes. {LESS_MEMORY}"),
    ErrorPattern(
        r"device-side assert triggered|illegal memory access|illegal instruction|misaligned address"
        r"|unspecified launch failure|launch timed out|CUBLAS_STATUS_EXECUTION_FAILED",
        Severity.PROCESS,
        "A kernel faulted. Run again with CUDA_LAUNCH_BLOCKING=1 to find it.",
    ),
    ErrorPattern(
        r"invalid device ordinal", Severity.PROCESS, "Check that CUDA_VISIBLE_DEVICES names this node's cards."
    ),
    ErrorPattern(
        r"not implemented for '|CUBLAS_STATUS_NOT_SUPPORTED|data type is not supported for NCCL",
        Severity.NONE,
        "The card lacks this type: choose another --dtype.",
    ),
)
NCCL_FAILURE = r"NCCL error|NCCL communicator was aborted|Watchdog caught collective operation timeout"
