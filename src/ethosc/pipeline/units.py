"""Parses times and sizes. The command line uses this before it loads torch."""

import math
import re
from numbers import Real

from ethosc.errors import InputError

_UNITS = {"": 1, "b": 1, "k": 1024, "kib": 1024, "kb": 1000, "m": 2**20, "mib": 2**20, "mb": 10**6}


def seconds(name: str, value: float | str | None) -> float | None:
    """Parses a number of seconds, or text with a unit, such as 8ms or 500 us."""
    if value is None:
        return None
    units = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "\N{MICRO SIGN}s": 1e-6}
    match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*(\w+)\s*", str(value).lower())
    amount = float(match[1]) * units[match[2]] if match and match[2] in units else value
    if isinstance(amount, str | bool) or not isinstance(amount, Real) or not 0 < amount < math.inf:
        raise InputError(
            f"{name} must be a time with its unit, such as 8ms or 500us, not {value!r}"
        )
    return float(amount)


def byte_count(name: str, value: int | str | None) -> int | None:
    """Parses a number of bytes, or text such as 256KiB or 1.5 MB."""
    if value is None:
        return None
    match = re.fullmatch(r"\s*(\d+(?:\.\d*)?)\s*([a-z]*)\s*", str(value).lower())
    if (
        not match
        or match[2] not in _UNITS
        or not (count := int(float(match[1]) * _UNITS[match[2]]))
    ):
        raise InputError(f"{name} must be a size such as 262144, 256KiB or 1.5MiB, not {value!r}")
    return count
