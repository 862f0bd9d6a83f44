"""Imports an `nn.Module`, an `ExportedProgram`, or a file that holds one."""

import functools
from typing import Any

from ethosc.data.samples import SampleReader
from ethosc.graph.traits import Trait
from ethosc.importers.source import Source
from ethosc.importers.torch import mutation
from ethosc.importers.torch.capture import capture, start_float
from ethosc.importers.torch.export import refuse_hidden_state
from ethosc.importers.torch.loader import load_program
from ethosc.importers.torch.specs import signature_of
from ethosc.messages import Notes, quiet


def read(model: Any, example_inputs: Any, data: SampleReader, notes: Notes) -> Source:
    loaded = load_program(model, example_inputs, data, notes)
    program = loaded.program
    with quiet():
        captured, initial = capture(program)
        if loaded.module is not None and not any(x.has(Trait.RANDOM) for x in captured.calls):
            refuse_hidden_state(loaded.module, loaded.arguments, start_float(program))
    notes += mutation.unwritten_inputs(program)
    signature = signature_of(program, captured, initial)
    reference = functools.partial(start_float, program)
    return Source(captured, signature, reference, "PyTorch", loaded.example)
