"""vLLM's ``--eplb-config``: the settings of the expert-parallel load balancer."""

from dataclasses import dataclass, fields
from typing import Any

from polystage.platforms.errors import PolystageError

MOST_MOVES = 4  # slots that one rank rewrites in one layer at a time, which bounds both the pause and the memory
_MOST = 1 << 30
_IGNORED = ("use_async", "communicator")  # weights are always read from the checkpoint, beside the steps


@dataclass(frozen=True)
class EplbConfig:
    window_size: int = 1000  # the latest steps, whose load decides a placement
    step_interval: int = 3000  # from one rebalancing to the next
    num_redundant_experts: int = 0  # slots in each layer, over all ranks, beyond one for each expert
    log_balancedness: bool = False
    log_balancedness_interval: int = 1  # steps

    def __post_init__(self) -> None:
        for each in fields(self):
            value, least = getattr(self, each.name), 0 if each.name == "num_redundant_experts" else 1
            if type(value) is not each.type or (each.type is int and not least <= value <= _MOST):
                wanted = f"a whole number from {least} to {_MOST}" if each.type is int else "true or false"
                raise PolystageError(f"{each.name} in --eplb-config must be {wanted}, not {value!r}.")

    @classmethod
    def parse(cls, given: dict[str, Any]) -> "EplbConfig":
        known = [each.name for each in fields(cls)]
        if unknown := given.keys() - {*known, *_IGNORED, "policy"}:
            raise PolystageError(f"--eplb-config has no key {min(unknown)}. Its keys are {', '.join(known)}.")
        if given.get("policy", "default") != "default":
            raise PolystageError(f"--eplb-config has no policy {given['policy']}. Leave that key out.")
        return cls(**{key: given[key] for key in known if key in given})
