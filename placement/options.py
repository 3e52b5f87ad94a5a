"""What a user may ask of a deployment. The command line's flags and the Python API's keywords are these fields."""

from dataclasses import dataclass, field, fields
from typing import Any

from polystage.platforms.errors import PolystageError

DEGREES = ("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size")
_LEAST = {"max_model_len": 2, "max_queued_requests": 0, "drain_timeout": 0, "recovery_timeout": 0}
_DTYPES = {"half": "float16", "float": "float32"} | {name: name for name in ("auto", "bfloat16", "float16", "float32")}


def _option(default: Any, text: str) -> Any:
    return field(default=default, metadata={"help": text})


@dataclass(frozen=True)
class Options:
    revision: str | None = _option(None, "A branch, tag or commit of a hub model.")
    served_model_name: str | None = _option(None, "The name that clients ask for. Default: MODEL as given.")
    dtype: str = _option("auto", "The compute type: auto, bfloat16, float16 or float32.")
    quantization: str = _option("auto", "auto and none lose nothing; int8 and int4 convert the weights as they load.")
    max_model_len: int | None = _option(None, "The most tokens in a prompt and its answer. Default: all that fit.")
    max_num_seqs: int | None = _option(None, "The most requests that run at once.")
    max_num_batched_tokens: int | None = _option(None, "The most tokens in one step; longer prompts take several.")
    enable_prefix_caching: bool = _option(True, "Reuse the cache of a prompt's beginning.")
    enable_chunked_prefill: bool = _option(True, "Always on; accepted so that other servers' commands carry over.")
    enable_output_caching: bool = _option(True, "Always on: the prefix cache holds answers too.")
    tensor_parallel_size: int | None = _option(None, "Ranks that split each layer. Give no size, and all are chosen.")
    pipeline_parallel_size: int | None = _option(None, "Parts that the layers are divided into.")
    data_parallel_size: int | None = _option(None, "Replicas of the whole model.")
    enable_expert_parallel: bool | None = _option(None, "Deal out whole experts to the tensor-parallel ranks.")
    device: str = _option("auto", "A platform or card to use, such as ascend, nvidia-t4 or cpu. Default: the largest.")
    gpu_memory_utilization: float | None = _option(None, "The share of each device to use. Default: all but a reserve.")
    simulate: str | None = _option(None, "Run on the CPU under the rules of this fleet, such as 2xascend-910b.")
    max_queued_requests: int = _option(1024, "Requests that may wait beyond those that run. Any more get a 429.")
    hang_timeout: int = _option(15, "Seconds of silence, at the least, after which a rank counts as stuck.")
    recovery_timeout: int = _option(600, "Seconds that a request waits for a failed model to come back.")
    drain_timeout: int = _option(60, "Seconds that requests in flight are given to finish on SIGTERM.")
    warm_spares: bool = _option(True, "Keep a started process beside each rank, so that a restart is quick.")
    threads_per_rank: int | None = _option(None, "CPU threads for each rank. Default: its share of the node's cores.")

    def __post_init__(self) -> None:
        if self.dtype not in _DTYPES:
            raise PolystageError(f"--dtype {self.dtype} is unknown. Use auto, bfloat16, float16 or float32.")
        object.__setattr__(self, "dtype", _DTYPES[self.dtype])
        if self.quantization not in ("auto", "none", "int8", "int4"):
            raise PolystageError(
                f"--quantization {self.quantization} is unknown. Use none, int8 or int4, or auto, which reads a "
                "quantised checkpoint's format from its files."
            )
        if not self.enable_chunked_prefill:
            raise PolystageError("Chunked prefill is always on. Raise --max-num-batched-tokens to take longer chunks.")
        if not self.enable_output_caching:
            raise PolystageError(
                "Answers are cached along with prompts. Use --no-enable-prefix-caching to cache neither."
            )
        if self.gpu_memory_utilization is not None and not 0 < self.gpu_memory_utilization <= 1:
            raise PolystageError(
                f"--gpu-memory-utilization must be above 0 and at most 1, not {self.gpu_memory_utilization}."
            )
        for each in fields(self):
            value, least = getattr(self, each.name), _LEAST.get(each.name, 1)
            most = (
                1 << 30
                if each.name == "max_model_len"
                else 1024
                if each.name in (*DEGREES, "threads_per_rank")
                else 1 << 17
            )
            if (
                each.type in (int, int | None)
                and value is not None
                and (type(value) is not int or not least <= value <= most)
            ):
                raise PolystageError(f"{flag(each.name)} must be a whole number from {least} to {most}, not {value!r}.")

    @property
    def degrees(self) -> tuple[int, int, int] | None:
        """Tensor, pipeline and data. Once one is given, the others are 1."""
        tensor, pipeline, data = given = [getattr(self, name) for name in DEGREES]
        return (tensor or 1, pipeline or 1, data or 1) if any(given) else None


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
