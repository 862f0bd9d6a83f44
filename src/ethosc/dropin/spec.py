"""Which chip and system to compile for. One spec serves ExecuTorch's classes and ethosc's."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from executorch.backends.arm import ethosu as stock

from ethosc.backend.schedule import Schedule
from ethosc.errors import InputError
from ethosc.pipeline.options import Options
from ethosc.pipeline.units import byte_count
from ethosc.quantize.config import QuantConfig
from ethosc.target import Target, resolve
from ethosc.tune import Goal

_TARGET_FLAGS = ("--accelerator-config", "--system-config", "--memory-mode", "--config")
# ExecuTorch adds this for buffers that the delegate owns.
_PERSISTENT_FLAG = "--separate-persistent-region"


class EthosUCompileSpec(stock.EthosUCompileSpec):  # type: ignore[misc]
    def __init__(
        self,
        target: str,
        system_config: str | None = None,
        memory_mode: str | None = None,
        extra_flags: Sequence[str] | None = None,
        config_ini: str | os.PathLike[str] | None = "Arm/vela.ini",
        external_block_placements: Any = None,
        *,
        max_scratch_size: int | None = None,
    ) -> None:
        """`extra_flags` go to Vela. An arena size or a strategy given there is not tuned."""
        named, flags = _split([extra_flags] if isinstance(extra_flags, str) else extra_flags or ())
        flags += [f"--config={path}" for path in named["--config"]]
        config = os.fspath(config_ini or "Arm/vela.ini")
        for flag, value in zip(
            _TARGET_FLAGS, (target, system_config, memory_mode, config), strict=True
        ):
            named[flag] += [] if value is None else [value]
        found = _target(named)
        super().__init__(
            found.name, found.system_config, found.memory_mode, flags, config,
            external_block_placements,
        )  # fmt: skip
        self.max_scratch_size = byte_count("max_scratch_size", max_scratch_size)
        options_of(self)


def options_of(spec: Any) -> Options:
    """The compile options for the current settings of an ethosc or ExecuTorch spec."""
    if not isinstance(spec, stock.EthosUCompileSpec):
        raise InputError(f"expected an EthosUCompileSpec, not {spec!r}")
    placements = spec.external_block_placements
    if placements.cmd_data or placements.weight_data:
        raise InputError(
            "external_block_placements is not supported: commands and weights stay in the .pte"
        )
    named, flags = _split(spec.compiler_flags)
    schedule = Schedule.parse([flag for flag in flags if flag != _PERSISTENT_FLAG])
    budget = byte_count("max_scratch_size", getattr(spec, "max_scratch_size", None))
    goal = Goal(schedule.optimise == "Size", budget)
    # The script plans the program's memory itself, and its budget is for the scratch alone.
    quant = QuantConfig(calibrate=False)
    return Options(_target(named), goal, schedule, quant=quant, counts_arena=False)


def without_effect(spec: Any) -> Iterator[str]:
    """A message for each of the spec's settings that means nothing to ethosc's partitioner."""
    # Only these private methods tell whether a pipeline was set.
    if spec._get_pass_pipeline_config() != spec._create_default_pipeline_config():
        yield (
            "set_pass_pipeline_config has no effect on ethosc, which runs none of ExecuTorch's Arm "
            "passes: it lowers softmax, attention and LeakyReLU whole."
        )
    if spec.tosa_debug_mode is not None:
        yield (
            "dump_debug_info has no effect on ethosc. The listings that "
            "dump_intermediate_artifacts_to writes always give each op's module and source line."
        )
    if _PERSISTENT_FLAG in spec.compiler_flags:
        yield (
            "set_delegate_mutable_buffers has no effect on ethosc. State is kept between calls in "
            "the program's mutable buffers, and the firmware needs no persistent region."
        )


def _split(flags: Sequence[str]) -> tuple[dict[str, list[str]], list[str]]:
    """The values of the flags that describe the target, and the other flags."""
    named: dict[str, list[str]] = {flag: [] for flag in _TARGET_FLAGS}
    others = []
    # A value may be a separate list item, and a path may contain spaces or backslashes.
    for flag in filter(None, re.split(r"\s+(?=--)", " ".join(flags).strip())):
        name, *value = re.split(r"[=\s]+", flag, maxsplit=1)
        if name in named and value:
            named[name].append(value[0].strip("\"'"))
        else:
            others.append(flag)
    return named, others


def _target(named: Mapping[str, list[str]]) -> Target:
    def only(flag: str) -> str | None:
        if len({str(value).lower() for value in named[flag]}) > 1:
            raise InputError(f"the spec has {flag} both as {' and as '.join(named[flag])}")
        return next(iter(named[flag]), None)

    *extra, config = named["--config"]
    chip, system_config, memory_mode = map(only, _TARGET_FLAGS[:3])
    return resolve(chip, system_config, memory_mode, config, more_configs=extra)
