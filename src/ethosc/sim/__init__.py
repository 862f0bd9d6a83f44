"""A functional simulator of the Ethos-U55, U65 and U85: what a command stream computes.

It runs whole operations in stream order, and checks that the stream's waits keep DMA in that
order too. It says nothing about timing.
"""

from ethosc.sim.decoder import listing
from ethosc.sim.operation import Operation
from ethosc.sim.simulator import Observer, Simulator
from ethosc.sim.stream import chip_name

__all__ = ["Observer", "Operation", "Simulator", "chip_name", "listing"]
