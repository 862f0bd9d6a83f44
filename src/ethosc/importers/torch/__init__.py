"""Imports an `nn.Module`, an `ExportedProgram`, or a file that holds one."""

import functools
from typing import Any

from ethosc.data.samples import SampleReader
from ethosc.importers.source import Source
from ethosc.importers.torch import mutation
from ethosc.importers.torch.capture import capture, start_float
from ethosc.importers.torch.loader import load_program
from ethosc.importers.torch.specs import signature_of
from ethosc.messages import quiet


def read(model: Any, example_inputs: Any, data: SampleReader, notes: list[str]) -> Source:
    program, example = load_program(model, example_inputs, data, notes)
    with quiet():
        captured = capture(program)
    notes += mutation.unwritten_inputs(program)
    reference = functools.partial(start_float, program)
    return Source(captured, signature_of(program, captured), reference, "PyTorch", example)
