"""What the importers of files share about `end_at`."""

from __future__ import annotations

import difflib
import shlex
from collections.abc import Collection, Sequence

from ethosc.errors import InputError


def require_known(names: Sequence[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            close = difflib.get_close_matches(name, known) or [x for x in known if name in x][:3]
            hint = f" Did you mean {' or '.join(map(repr, close))}?" if close else ""
            raise InputError(f"end_at names {name!r}, and the model computes no such tensor.{hint}")
    if len(set(names)) < len(names):
        raise InputError("end_at names a tensor twice")


def advice(names: Sequence[str]) -> str:
    """How to leave out a step that reads these tensors."""
    flags = " ".join(f"--end-at {shlex.quote(name)}" for name in names)
    if not names:
        return "Leave that step out of the model, and do it in the application."
    return f"To do that step in the application, end the model with {flags} (end_at= in Python)."
