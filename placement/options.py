"""What a user may ask of a deployment. The command line's flags and the Python API's keywords are these fields."""

from dataclasses import dataclass, field, fields
from typing import Any

from polystage.platforms.errors import PolystageError

_DTYPES = {"half": "float16", "float": "float32"} | {name: name for name in ("auto", "bfloat16", "float16", "float32")}


def _option(default: Any, text: str) -> Any:
    return field(default=default, metadata={"help": text})


@dataclass(frozen=True)
class Options:
    revision: str | None = _option(None, "A branch, tag or commit of a hub model.")
    served_model_name: str | None = _option(None, "The name that clients ask for. Default: MODEL as given.")
    dtype: str = _option("auto", "The compute type: auto, bfloat16, float16 or float32.")
    max_model_len: int | None = _option(None, "The most tokens in a prompt and its answer. Default: all that fit.")
    max_num_seqs: int | None = _option(None, "The most requests that run at once.")
    max_num_batched_tokens: int | None = _option(None, "The most tokens in one step; longer prompts take several.")
    enable_prefix_caching: bool = _option(True, "Reuse the cache of a prompt's beginning.")
    threads_per_rank: int | None = _option(None, "CPU threads for each rank. Default: its share of the node's cores.")

    def __post_init__(self) -> None:
        if self.dtype not in _DTYPES:
            raise PolystageError(f"--dtype {self.dtype} is unknown. Use auto, bfloat16, float16 or float32.")
        object.__setattr__(self, "dtype", _DTYPES[self.dtype])
        for each in fields(self):
            value, least = getattr(self, each.name), 2 if each.name == "max_model_len" else 1
            if each.type == int | None and value is not None and (type(value) is not int or value < least):
                raise PolystageError(f"{flag(each.name)} must be a whole number of at least {least}, not {value!r}.")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
