"""Which chip and system to compile for."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from ethosc.backend.schedule import Schedule
from ethosc.pipeline.options import Options, byte_count
from ethosc.quantize.config import QuantConfig
from ethosc.target import resolve
from ethosc.tune import Goal


class EthosUCompileSpec:
    def __init__(
        self,
        target: str,
        system_config: str | None = None,
        memory_mode: str | None = None,
        extra_flags: Sequence[str] | None = None,
        config_ini: str | os.PathLike[str] | None = "Arm/vela.ini",
        *,
        max_scratch_size: int | None = None,
    ) -> None:
        """`extra_flags` are Vela's. An arena size or a strategy among them is not tuned."""
        flags = [extra_flags] if isinstance(extra_flags, str) else extra_flags or ()
        schedule = Schedule.parse(flags)
        self.target = target
        self._options = Options(
            resolve(target, system_config, memory_mode, config_ini),
            Goal(schedule.optimise == "Size", byte_count("max_scratch_size", max_scratch_size)),
            schedule,
            quant=QuantConfig(calibrate=False),
        )
        self._keep: Path | None = None

    def dump_intermediate_artifacts_to(self, output_path: str | os.PathLike[str] | None) -> Self:
        """Keeps the IR, the TOSA and Vela's results in a folder."""
        self._keep = None if output_path is None else Path(output_path)
        return self
