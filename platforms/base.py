"""What a vendor supplies. Nothing here, or in a subclass, does anything on import."""

from abc import ABC, abstractmethod

import torch

from polystage.platforms.cards import Card, Device
from polystage.platforms.kernels import Kernels


class Platform(ABC):
    name: str
    device_type: str  # torch's name for its devices
    resource: str | None  # Ray's name for them; None if ranks need not have one to themselves

    @abstractmethod
    def discover(self) -> list[Device]:
        """This node's cards, without creating a context on any. Empty, never an error, where there are none."""

    @abstractmethod
    def activate(self, index: int) -> torch.device:
        """Set this process up for the card with that id, and bind the calling thread to it.

        This is the one hook for vendor set-up. It runs before a stage is built and may affect the whole process.
        """

    def kernels(self, card: Card) -> Kernels:
        """The fastest kernels for a card. They must also accept meta tensors, and load without the card."""
        return Kernels()
