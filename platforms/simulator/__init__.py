"""A vendor's cards, emulated on the CPU under those cards' rules. docs/simulator.md says what that proves."""

from polystage.platforms.simulator.install import check, simulate

__all__ = ["check", "simulate"]
