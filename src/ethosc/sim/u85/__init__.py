"""The instruction set of the Ethos-U85."""

from ethosc.sim.u85.commands import REGISTER_NAMES, decode_work

__all__ = ["REGISTER_NAMES", "decode_work"]
