"""From the float graph to integer regions. Importing this registers every op and its traits."""

from ethosc.lower import rules  # noqa: F401
