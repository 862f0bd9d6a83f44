"""What an exported program takes and returns."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, TensorArgument

from ethosc import torch_private
from ethosc.errors import InputError
from ethosc.graph.model import Model
from ethosc.graph.signature import CHANNELS_LAST, Signature, State, TensorSpec, output_name


def signature_of(
    program: ExportedProgram, model: Model, initial: Sequence[torch.Tensor]
) -> Signature:
    """Outputs are channels-last only where a channels-last input makes them so in PyTorch."""
    inputs = tuple(input_specs(program))
    follows = any(spec.order == CHANNELS_LAST for spec in inputs)
    values = {node.name: node.meta.get("val") for node in program.graph.nodes}
    outputs = []
    for index, name in enumerate(program.graph_signature.user_outputs):
        spec, value = TensorSpec.of(output_name(index), model.outputs[index]), values.get(str(name))
        last = follows and isinstance(value, torch.Tensor) and is_channels_last(value)
        outputs.append(replace(spec, channels_last=last))
    held = model.inputs[len(inputs) :]
    return Signature(
        (*inputs, *(TensorSpec.of(old.name, old) for old in held)),
        (*outputs, *(TensorSpec.of(f"{old.name}.next", old) for old in held)),
        tuple(State(len(inputs) + i, len(outputs) + i, x) for i, x in enumerate(initial)),
    )


def input_specs(program: ExportedProgram) -> list[TensorSpec]:
    """The program's tensor inputs. A dynamic size takes the example's value."""
    inputs = _tensor_inputs(program)
    example = stored_example(program)
    specs = []
    for index, (name, value) in enumerate(inputs.items()):
        if example is not None and _is_dynamic(value):
            value = example[index]
        specs.append(TensorSpec(name, shape_of(name, value), value.dtype, is_channels_last(value)))
    return specs


def dynamic_inputs(program: ExportedProgram) -> set[str]:
    return {name for name, value in _tensor_inputs(program).items() if _is_dynamic(value)}


def stored_example(program: ExportedProgram) -> tuple[torch.Tensor, ...] | None:
    """The tensors that the program was exported with, if it still has them."""
    tensors = tensors_in(program.example_inputs)
    return tensors if tensors and len(tensors) == len(_tensor_inputs(program)) else None


def tensors_in(tree: object) -> tuple[torch.Tensor, ...]:
    return tuple(leaf for leaf in torch_private.leaves(tree) if isinstance(leaf, torch.Tensor))


def zeros_like(name: str, value: torch.Tensor) -> torch.Tensor:
    """A real tensor with the shape, type and layout of a placeholder's fake one."""
    zeros = torch.zeros(shape_of(name, value), dtype=value.dtype)
    return zeros.to(memory_format=torch.channels_last) if is_channels_last(value) else zeros


def is_channels_last(value: torch.Tensor) -> bool:
    if value.ndim != 4:
        return False
    sizes, strides = (
        [torch_private.size_hint(n) or 1 for n in each] for each in (value.shape, value.stride())
    )
    _, c, h, w = sizes
    # With one channel the two layouts hold the same bytes, but torch still goes by the strides.
    dense = strides[1:] == [1, w * c, c] and c * h * w > 1
    long = [axis for axis in CHANNELS_LAST if sizes[axis] > 1]
    return dense or (long != sorted(long) and long == sorted(long, key=lambda a: -strides[a]))


def _tensor_inputs(program: ExportedProgram) -> dict[str, torch.Tensor]:
    placeholders = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
    return {
        spec.arg.name: placeholders[spec.arg.name].meta["val"]
        for spec in program.graph_signature.input_specs
        if spec.kind == InputKind.USER_INPUT and isinstance(spec.arg, TensorArgument)
    }


def _is_dynamic(value: torch.Tensor) -> bool:
    return any(isinstance(size, torch.SymInt) for size in value.shape)


def shape_of(name: str, value: torch.Tensor) -> tuple[int, ...]:
    sizes = [torch_private.size_hint(size) for size in value.shape]
    if None in sizes:
        raise InputError(
            f"input {name} has a dynamic shape and no example. Export it with fixed shapes."
        )
    return tuple(size for size in sizes if size is not None)
