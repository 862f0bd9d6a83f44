"""Chooses among forms and Vela's options, by the timing model of the user's target."""

from ethosc.tune.goal import Goal
from ethosc.tune.schedules import Trial
from ethosc.tune.search import Tuner

__all__ = ["Goal", "Trial", "Tuner"]
