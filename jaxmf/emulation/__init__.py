"""Neural-network emulators of data vectors measured from mocks."""

from jaxmf.emulation.emulator import Emulator
from jaxmf.emulation.training import train, train_density
from jaxmf.emulation.training_loop import Recipe

__all__ = ["Emulator", "Recipe", "train", "train_density"]
