"""A compiled file as the generated firmware holds it."""

from __future__ import annotations

import zlib
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from ethosc.errors import InputError
from ethosc.export import tflite
from ethosc.formats import pte_endpoints
from ethosc.formats.metadata import Metadata
from ethosc.formats.program import CpuCall, NpuCall, Program
from ethosc.runtime import read_program
from ethosc.sim import Simulator, chip_name

_CONVERSIONS = {*pte_endpoints.QUANTIZE, *pte_endpoints.DEQUANTIZE, *pte_endpoints.CASTS}
_STATE_COPY = "aten::copy_"
"""With the conversions, this is all that a .pte runs on the CPU if its model is on the NPU."""


@dataclass(frozen=True)
class FirmwareModel:
    program: Program
    """Always that of a .tflite."""

    @classmethod
    def read(cls, path: Path) -> FirmwareModel:
        """A .pte gives the .tflite of the same compile, whose inputs and outputs are integers."""
        program = read_program(path)
        if program.container == ".pte":
            program = read_program(_as_tflite(path, program))
        return cls(program)

    @cached_property
    def metadata(self) -> Metadata:
        """A file that Vela wrote has none, so that one's is what its commands show."""
        if self.program.metadata:
            fast = max(x.metadata.fast_scratch_size for x in self.program.npu_calls if x.metadata)
            return replace(self.program.metadata, fast_scratch_size=fast)
        payloads = [replace(x.payload, fast_scratch_size=None) for x in self.program.npu_calls]
        fast = max(Simulator(payload).fast_scratch_size for payload in payloads)
        mode = "Dedicated_Sram" if fast else "Shared_Sram"
        return Metadata(chip_name(payloads[0]), "", mode, fast, (), ())

    @property
    def family(self) -> str:
        """Such as u55."""
        return chip_name(self.program.npu_calls[0].payload).split("-")[1]

    @cached_property
    def only_call(self) -> NpuCall | None:
        """The call that is the whole model, if there is one. Arm's driver alone can then run it."""
        program = self.program
        call, *others = program.steps
        edges = {end.value for end in (*program.inputs, *program.outputs)}
        if others or not isinstance(call, NpuCall) or not edges.issubset(call.arguments):
            return None
        return call

    @cached_property
    def identity(self) -> int:
        """A checksum that tells models apart. Files with the same command stream share it."""
        if call := self.only_call:
            return zlib.crc32(call.payload.commands + call.payload.weights)
        return zlib.crc32(self.program.content)


def _as_tflite(path: Path, program: Program) -> bytes:
    calls = program.npu_calls
    on_cpu = sorted(set(program.cpu_operators) - _CONVERSIONS - {_STATE_COPY})
    if on_cpu:
        reason = f"runs {', '.join(on_cpu)} on the CPU"
    elif len(calls) != 1 or not all(isinstance(x, CpuCall | NpuCall) for x in program.steps):
        reason = "is not one command stream for the NPU"
    elif (metadata := calls[0].metadata) is None:
        reason = "was not compiled by ethosc"
    else:
        own = {tie.output for tie in metadata.state if tie.initial is not None}
        made = [port.name for port in metadata.outputs if port.name not in own]
        if made == [end.port.name for end in program.outputs]:
            return tflite.write(calls[0].payload, metadata)
        reason = "has an output that the NPU does not compute"
    raise InputError(
        f"{path} {reason}, so it needs ExecuTorch. Generated firmware runs on Arm's driver or on "
        "TFLite Micro, and takes a .pte only if the whole model is on the NPU."
    )
