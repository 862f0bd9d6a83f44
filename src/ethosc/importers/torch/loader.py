"""Turns a PyTorch model in any accepted form into an exported program."""

import os
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram

from ethosc.data.items import ItemKind
from ethosc.data.samples import SampleReader
from ethosc.errors import InputError
from ethosc.graph.signature import TensorSpec
from ethosc.importers.torch import examples
from ethosc.importers.torch.export import check_inference, export
from ethosc.importers.torch.model_files import TorchModel, read_model, require_model
from ethosc.importers.torch.specs import dynamic_inputs, input_specs, stored_example, tensors_in
from ethosc.messages import Notes
from ethosc.torch_private import Arguments


@dataclass(frozen=True)
class Loaded:
    program: ExportedProgram
    example: tuple[torch.Tensor, ...] | None
    """The inputs that came with the model."""
    module: torch.nn.Module | None
    """The module that the program was exported from with `arguments`, if that happened here."""
    arguments: Arguments


def load_program(
    model: TorchModel | str | os.PathLike[str],
    example_inputs: Any,
    data: SampleReader,
    notes: Notes,
) -> Loaded:
    if isinstance(model, str | os.PathLike):
        model, stored = read_model(os.fspath(model))
        example_inputs = stored if example_inputs is None else example_inputs
    model = require_model(model, "the model")
    call = None if example_inputs is None else examples.from_argument(example_inputs)
    example = tensors_in(call) if call else None

    if isinstance(model, ExportedProgram):
        program = model
        example = example or stored_example(program)
    elif call := call or examples.from_placeholders(model):
        program, call = export(model, [call])
    elif first := data.peek(examples.required_count(model)):
        program, call = export(model, examples.from_item(model, first, pixels=data.has_pixels))
        if first.kind is ItemKind.STACK:
            shapes = ", ".join(str(spec.shape) for spec in input_specs(program))
            notes.append(
                f"{first.where} was read as stacked samples of shape {shapes}. "
                f"Is that not the model's input? {examples.HOW_TO_GIVE}"
            )
    else:
        raise InputError(f"the model's input shapes are not known. {examples.HOW_TO_GIVE}")

    check_inference(program)
    specs = input_specs(program)
    _check_inputs(specs, example)
    dynamic = dynamic_inputs(program)
    notes += [
        f"Input {spec.name} has a dynamic shape. It is compiled for the example's, {spec.shape}."
        for spec in specs
        if spec.name in dynamic
    ]
    module = None if isinstance(model, ExportedProgram | torch.fx.GraphModule) else model
    return Loaded(program, example, module, call or ((), {}))


def _check_inputs(specs: list[TensorSpec], example: tuple[torch.Tensor, ...] | None) -> None:
    if not specs:
        raise InputError("the model takes no tensor as input")
    for spec in specs:
        if 0 in spec.shape:
            raise InputError(f"input {spec.name} is an empty tensor: its shape is {spec.shape}")
    shapes = [spec.shape for spec in specs]
    if example and (given := [tuple(tensor.shape) for tensor in example]) != shapes:
        raise InputError(
            f"the example inputs have shapes {given}, but the program was exported with {shapes}. "
            "Export it again with the shapes to compile for."
        )
