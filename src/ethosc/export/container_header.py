"""A header that wraps a .pte or a .tflite. Its constants come from parsing the written file."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ethosc.errors import Error
from ethosc.export.c_header import Buffer, Header, StateBuffer, first_state
from ethosc.export.c_source import aligned
from ethosc.formats import tflite_micro
from ethosc.formats.metadata import Metadata
from ethosc.formats.program import Endpoint, Program
from ethosc.formats.tflite_graphs import Graphs
from ethosc.runtime import LoadedModel, read_program

# ExecuTorch needs extra bytes in this allocator to align the scratch and to look up kernels.
_ALLOCATOR_BYTES = 16 + 1024


def describe(
    file: bytes,
    input_names: Sequence[str],
    output_names: Sequence[str],
    sample: Sequence[np.ndarray] | None,
) -> Header:
    """Takes the source model's input and output names. A `sample` input adds a test vector."""
    program = read_program(file)
    calls = program.npu_calls
    metadata = next(call.metadata for call in calls if call.metadata)
    scratch = max(call.payload.scratch_size for call in calls)
    fast = max(call.metadata.fast_scratch_size for call in calls if call.metadata)
    sizes = {"SCRATCH_SIZE": scratch, "FAST_SCRATCH_SIZE": fast}
    inputs = [_buffer(end, program.takes_pixels(end)) for end in program.inputs]
    outputs = _outputs(program)
    if sample is not None:
        given, made = _test_vector(file, input_names, sample)
        inputs = [replace(x, test=test) for x, test in zip(inputs, given, strict=True)]
        outputs = [replace(x, test=test) for x, test in zip(outputs, made, strict=True)]
    if program.container == ".pte":
        runtime = "ExecuTorch"
        sizes["ARENA_SIZE"] = temporary_size(scratch)
        sizes["PLANNED_SIZE"] = sum(program.arena_sizes)
        inputs, outputs = _named(inputs, input_names), _named(outputs, output_names)
    else:
        runtime = "TFLite Micro"
        graphs = Graphs(file)
        sizes["ARENA_SIZE"] = tflite_micro.arena_size(graphs)
        sizes["RESOURCE_VARIABLES"] = len(tflite_micro.resource_variables(graphs))
    states = _states(program, metadata, inputs, outputs)
    return Header(runtime, file, metadata, sizes, inputs, outputs, states)


def temporary_size(scratch: int) -> int:
    """The size of ExecuTorch's temporary allocator, from which its backend takes the scratch."""
    return aligned(scratch + _ALLOCATOR_BYTES)


def _buffer(endpoint: Endpoint, is_image: bool) -> Buffer:
    return Buffer(endpoint.port, endpoint.tensor.dtype, is_image)


def _outputs(program: Program) -> list[Buffer]:
    """Runs the model once if a CPU kernel sets the output shapes, as in a detector's .tflite."""
    buffers = [_buffer(end, False) for end in program.outputs]
    if program.container == ".pte" or not program.cpu_operators:
        return buffers
    if all(buffer.port.shape for buffer in buffers):
        return buffers
    try:
        loaded = LoadedModel(program.content)
        _, made = loaded.record([np.zeros(x.port.shape, x.tensor.dtype) for x in loaded.inputs])
    except Error:
        # The host cannot run a kernel that only the firmware has, so keep the file's shapes.
        return buffers
    return [buffer.with_shape(x.shape) for buffer, x in zip(buffers, made, strict=True)]


def _named(buffers: Sequence[Buffer], names: Sequence[str]) -> list[Buffer]:
    """Names every buffer. A .pte records only the names of the NPU's inputs and outputs."""
    pairs = zip(buffers, names, strict=True)
    return [replace(buffer, port=replace(buffer.port, name=name)) for buffer, name in pairs]


def _test_vector(
    file: bytes, names: Sequence[str], sample: Sequence[np.ndarray]
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    loaded = LoadedModel(file)
    if len(loaded.inputs) < len(sample):
        # A .tflite lacks the inputs that the model never reads.
        sample = [sample[names.index(endpoint.port.name)] for endpoint in loaded.inputs]
    return loaded.record(sample)


def _states(
    program: Program, metadata: Metadata, inputs: Sequence[Buffer], outputs: Sequence[Buffer]
) -> list[StateBuffer]:
    given, made = ([buffer.port.name for buffer in side] for side in (inputs, outputs))
    states = []
    for tie in metadata.state:
        if tie.initial is not None and program.container == ".pte":
            states.append(StateBuffer(tie.input, tie.initial, {"INPUT": -1, "OUTPUT": -1}))
        elif tie.input in given and tie.output in made:
            at = {"INPUT": given.index(tie.input), "OUTPUT": made.index(tie.output)}
            initial = first_state(inputs[at["INPUT"]], tie)
            states.append(StateBuffer(tie.input, initial, at))
    return states
