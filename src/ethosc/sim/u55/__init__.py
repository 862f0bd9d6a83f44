"""The instruction set of the Ethos-U55 and Ethos-U65."""

from ethosc.sim.u55.commands import REGISTER_NAMES, decode_work

__all__ = ["REGISTER_NAMES", "decode_work"]
