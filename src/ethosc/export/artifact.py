"""A compiled model as plain data, so that the writers do not depend on the compiler's state."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from ethosc.errors import CompileError
from ethosc.export.delegate import Delegate
from ethosc.export.files import Files
from ethosc.program import Partition
from ethosc.report import Report
from ethosc.report.wording import size
from ethosc.target.runtimes import Runtime


@dataclass(frozen=True)
class Artifact:
    files: Files
    report: Report
    sample: Sequence[np.ndarray] = field(repr=False)
    """One real-valued input for each of the signature's arguments, for a header's test vector."""
    arena_budget: int | None = None
    velas_tflite: bytes | None = field(default=None, repr=False)
    """The .tflite from Vela alone. It is set only when it is better than ethosc's."""

    @property
    def program(self) -> Partition[Delegate]:
        return self.files.program

    @property
    def pte(self) -> bytes:
        self.require_fits(Runtime.EXECUTORCH)
        return self.files.pte

    @property
    def tflite(self) -> bytes:
        if self.velas_tflite:
            return self.velas_tflite
        self.require_fits(Runtime.TFLITE_MICRO)
        return self.files.tflite

    def require_fits(self, runtime: Runtime) -> None:
        """Checks the SRAM budget again, since the compile may have met it for another runtime."""
        if self.arena_budget and (needed := self.files.arena_size(runtime)) > self.arena_budget:
            raise CompileError(
                f"on {runtime.described} the model needs {size(needed)} of SRAM ({needed} bytes), "
                f"and the budget is {size(self.arena_budget)}. Compile it with "
                f'runtime="{runtime}", so that the budget is met there'
            )
