"""The self-check: comparing the kernels on a device with their references on the CPU, before anything is served."""

from polystage.platforms.selfcheck.dispatch import verified_dispatch
from polystage.platforms.selfcheck.inputs import CheckConfig, Inputs
from polystage.platforms.selfcheck.probes import EVERY_FORM, PROBES
from polystage.platforms.selfcheck.verify import FaultyCard, compare, verified_kernels

__all__ = [
    "EVERY_FORM",
    "PROBES",
    "CheckConfig",
    "FaultyCard",
    "Inputs",
    "compare",
    "verified_dispatch",
    "verified_kernels",
]
