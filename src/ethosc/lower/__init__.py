"""Lowers the float graph to integer regions. Importing this registers every op's rule."""

from ethosc.lower import rules  # noqa: F401
