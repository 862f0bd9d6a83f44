"""Reads, times, checks and reschedules command streams. It needs a payload and a target only."""

from ethosc.stream.operations import Rewritten
from ethosc.stream.timing import Timing, time_stream

__all__ = ["Rewritten", "Timing", "time_stream"]
