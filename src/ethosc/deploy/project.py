"""The files of a firmware project. The C sources and their templates are in templates/."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import jinja2

from ethosc.deploy import link, resolver, self_test
from ethosc.deploy.measurement import beat_events
from ethosc.deploy.model import FirmwareModel
from ethosc.errors import InputError
from ethosc.export import c_header, driver_header
from ethosc.export import c_source as c
from ethosc.export.c_header import Buffer, Header, StateBuffer
from ethosc.formats import tflite_micro
from ethosc.formats.program import Endpoint, PlannedTensor
from ethosc.formats.tflite_graphs import Graphs
from ethosc.runtime import LoadedModel

DRIVER, TFLITE_MICRO = "driver", "tflite-micro"
_TITLES = {DRIVER: "Arm's driver alone", TFLITE_MICRO: "TFLite Micro"}
_SAME_NAME = (
    "CMakeLists.txt",
    "model/ethosc.h",
    "model/ethosc.c",
    "validate/board.h",
    "validate/main.c",
    "corstone300/board.c",
    "corstone300/corstone300.h",
    "corstone300/startup.c",
    "corstone300/firmware.ld",
    "corstone300/toolchain.cmake",
)


@dataclass(frozen=True)
class Project:
    runtime: str
    header: Header
    """The model's data, sizes, inputs, outputs and states."""
    files: dict[Path, bytes]
    """By their paths within the project."""
    warning: str | None


@dataclass(frozen=True)
class _Places:
    """C expressions for where the runtime keeps the file's tensors, by the tensors' indices."""

    read: dict[int, str]
    written: dict[int, str]


def generate(
    model: FirmwareModel,
    runtime: str | None = None,
    name: str = "model",
    labels: Sequence[str] = (),
) -> Project:
    if not re.fullmatch(r"(?!ethos|board$)[a-z][a-z0-9_]+", name):
        raise InputError(
            f"{name!r} cannot name a model in C. Use lower-case letters, digits and '_', and "
            "avoid 'board' and 'ethos...', which the project's other files use."
        )
    loaded = LoadedModel(model.program.content)
    _check_labels(labels, loaded.outputs)
    runtime = runtime or (DRIVER if model.only_call else TFLITE_MICRO)
    data, sizes, places = _on_driver(model) if runtime == DRIVER else _on_tflite_micro(model)
    states = _states(model, places)
    operators, test = resolver.methods(Graphs(model.program.content)), self_test.expected(loaded)
    inputs = [Buffer(x.port, x.tensor.dtype, model.program.takes_pixels(x)) for x in loaded.inputs]
    outputs = [_output(x, test.shapes.get(x.value)) for x in loaded.outputs]
    sizes |= {"LABEL_COUNT": len(labels)} if labels else {}
    header = Header(
        _TITLES[runtime], data, model.metadata, sizes, inputs, outputs, list(states.values())
    )
    # The application writes the input of a state= pair where that state is kept between runs.
    places = replace(places, read=places.read | {x: f"state{i}" for i, x in enumerate(states)})
    source = f"{name}.c" if runtime == DRIVER else f"{name}.cc"
    environment = _environment(
        name=name,
        NAME=name.upper(),
        source=source,
        runtime=runtime,
        runtime_title=header.runtime,
        on_driver=runtime == DRIVER,
        target=c.identifier(model.metadata.target).replace("_", "-"),
        family=model.family,
        memory_mode=c.identifier(model.metadata.memory_mode),
        model_in_sram="sram_only" in model.metadata.memory_mode.lower(),
        has_fast_scratch=bool(model.metadata.fast_scratch_size),
        constants="\n".join([*c_header.constants(header, name.upper()), *_images(header, name)]),
        sizes=sizes,
        inputs=_tensors(model, loaded.inputs, inputs, places.read),
        outputs=_tensors(model, loaded.outputs, outputs, places.written),
        states=header.states,
        labels=labels,
        operators=operators,
        test=test,
        identity=model.identity,
        protocol=link,
        beat_events=beat_events(model.family),
    )
    templates = {path: path for path in _SAME_NAME}
    templates |= {f"model/{name}.h": "model/model.h", f"model/{source}": "model/model.c"}
    texts = {path: _rendered(environment, template) for path, template in templates.items()}
    texts[f"model/{name}_data.h"] = _data_header(header, name)
    files = {Path(path): text.encode() for path, text in texts.items()}
    return Project(runtime, header, files, test.warning)


def _on_driver(model: FirmwareModel) -> tuple[bytes, dict[str, int], _Places]:
    if (call := model.only_call) is None:
        on_cpu = ", ".join(model.program.cpu_operators)
        reason = f"runs {on_cpu} on the CPU" if on_cpu else "is more than one call to the NPU"
        raise InputError(f"this model {reason}, so it needs --runtime {TFLITE_MICRO}")
    payload, count = call.payload, len(call.payload.inputs)
    sizes = {
        "COMMANDS_SIZE": len(payload.commands),
        "WEIGHTS_OFFSET": c.aligned(len(payload.commands)),
        "ARENA_SIZE": c.aligned(payload.scratch_size),
        "FAST_SCRATCH_SIZE": model.metadata.fast_scratch_size,
    }
    slots = [f"arena + {slot.offset}" for slot in (*payload.inputs, *payload.outputs)]
    pairs = list(zip(call.arguments, slots, strict=True))
    return (
        driver_header.model_data(payload),
        sizes,
        _Places(dict(pairs[:count]), dict(pairs[count:])),
    )


def _on_tflite_micro(model: FirmwareModel) -> tuple[bytes, dict[str, int], _Places]:
    program = model.program
    read, written = (
        {end.value: f"interpreter->{side}({i})->data.data" for i, end in enumerate(ends)}
        for side, ends in (("input", program.inputs), ("output", program.outputs))
    )
    graphs = Graphs(program.content)
    sizes = {
        "ARENA_SIZE": c.aligned(tflite_micro.arena_size(graphs)),
        "FAST_SCRATCH_SIZE": model.metadata.fast_scratch_size,
        "RESOURCE_VARIABLES": len(tflite_micro.resource_variables(graphs)),
    }
    return program.content, sizes, _Places(read, written)


def _states(model: FirmwareModel, places: _Places) -> dict[int, StateBuffer]:
    """All that the firmware carries from one run to the next, by the tensor that reads it."""
    program, found = model.program, {}
    inputs, outputs = ({x.port.name: x for x in ends} for ends in (program.inputs, program.outputs))
    for tie in model.metadata.state:
        if (given := inputs.get(tie.input)) and (made := outputs.get(tie.output)):
            initial = c_header.first_state(Buffer(given.port, given.tensor.dtype), tie)
            found[given.value] = tie.input, initial, made.value
    # With no interpreter to keep them, variable tensors are state too.
    for index in places.read.keys() - {end.value for end in program.inputs}:
        variable = program.values[index]
        assert isinstance(variable, PlannedTensor)
        found[index] = "variable", bytes(variable.data or b""), index
    return {
        read: StateBuffer(name, initial, {"READ": places.read[read], "WRITTEN": places.written[to]})
        for read, (name, initial, to) in sorted(found.items())
    }


def _output(end: Endpoint, shape: tuple[int, ...] | None) -> Buffer:
    return Buffer(end.port, end.tensor.dtype).with_shape(shape or ())


def _tensors(
    model: FirmwareModel,
    ends: Sequence[Endpoint],
    buffers: Sequence[Buffer],
    places: dict[int, str],
) -> list[dict[str, object]]:
    """The fields of each `ethosc_tensor`, where its data is, and what the self-test gives it."""
    tensors: list[dict[str, object]] = []
    for end, buffer in zip(ends, buffers, strict=True):
        _, scale, zero_point = c_header.meaning_of(buffer, model.metadata)
        dtype = "uint8" if buffer.dtype.kind == "b" else buffer.dtype.name
        tensors.append(
            {
                "elements": math.prod(buffer.port.shape),
                "bytes": buffer.nbytes,
                "type": f"ETHOSC_{dtype.upper()}",
                "scale": c.real(scale or 1.0),
                "zero_point": zero_point,
                "place": places[end.value],
                "test_input": self_test.input_kind(model.program, end),
            }
        )
    return tensors


def _images(header: Header, name: str) -> list[str]:
    """An initializer of `ethosc_image` for each input whose preprocessing the compile was told."""
    metadata, lines = header.metadata, []
    if not (metadata.pixels or metadata.normalisation or metadata.resize):
        return []
    # The frame is RGB, but a BGR model's numbers are in its own order.
    mean, std = (x[::-1] if metadata.bgr else x for x in metadata.normalisation or ((0,), (1,)))
    states = {state.name for state in header.states}
    for index, buffer in enumerate(header.inputs):
        shape = buffer.port.stored_shape
        if len(shape) != 4 or shape[0] != 1 or buffer.port.name in states:
            continue
        is_planar = shape[3] not in (1, 3)
        channels, height, width = shape[1:] if is_planar else (shape[3], *shape[1:3])
        if channels in (1, 3):
            fit = c.identifier(f"ETHOSC_{metadata.resize or 'crop'}").upper()
            numbers = (c.initializer(map(c.real, (x * 3)[:3])) for x in (mean, std))
            fields = width, height, channels, str(is_planar).lower(), fit, *numbers
            lines += c.defines(f"{name.upper()}_INPUT{index}", {"IMAGE": c.initializer(fields)})
    return lines


def _check_labels(labels: Sequence[str], outputs: Sequence[Endpoint]) -> None:
    shapes = [end.tensor.shape for end in outputs]
    is_class_index = any(end.port.scale is None and end.tensor.dtype.kind == "i" for end in outputs)
    if labels and not is_class_index and not any(len(labels) in shape for shape in shapes):
        listed = ", ".join(str(list(shape)) for shape in shapes)
        raise InputError(
            f"there are {len(labels):,} labels, but no output has an axis of that size: {listed}"
        )


def _data_header(header: Header, name: str) -> str:
    lines = [f"/* The model's data, written by ethosc. Only {name}'s own source includes this. */"]
    for index, state in enumerate(header.states):
        if state.fill is None:
            lines += c.byte_array(f"{name}_state{index}_initial", state.initial)
    lines += c.byte_array(f"{name}_data", header.data, f"{name.upper()}_DATA_SECTION")
    return "\n".join(lines)


def _environment(**values: object) -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("ethosc.deploy"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(
        hex=c.hexadecimal, initializer=c.initializer, real=c.real, literal=c.string
    )
    environment.globals.update(values)
    return environment


def _rendered(environment: jinja2.Environment, path: str) -> str:
    """A file that is the same for every model has no .jinja suffix, so that editors know it."""
    return environment.select_template([f"{path}.jinja", path]).render()
