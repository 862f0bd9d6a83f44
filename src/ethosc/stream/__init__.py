"""Reads, times, checks and reschedules command streams. It needs a payload and a target only."""

from ethosc.stream.hazards import require_no_hazard
from ethosc.stream.mend import made_safe
from ethosc.stream.operations import Rewritten
from ethosc.stream.search import Figures, Rescheduler, sram_of
from ethosc.stream.timing import Timing, time_stream

__all__ = [
    "Figures",
    "Rescheduler",
    "Rewritten",
    "Timing",
    "made_safe",
    "require_no_hazard",
    "sram_of",
    "time_stream",
]
