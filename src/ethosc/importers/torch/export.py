"""Exporting a module, and making sure that what is compiled is inference."""

import copy
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from ethosc import torch_private
from ethosc.errors import InputError
from ethosc.importers.torch.op_count import refuse_too_many_ops
from ethosc.importers.torch.specs import tensors_in
from ethosc.messages import quiet, summary
from ethosc.torch_private import Arguments

_DROPOUTS = (
    nn.Dropout,
    nn.Dropout1d,
    nn.Dropout2d,
    nn.Dropout3d,
    nn.AlphaDropout,
    nn.FeatureAlphaDropout,
)


def export(module: nn.Module, calls: Sequence[Arguments]) -> tuple[ExportedProgram, Arguments]:
    """Export a copy of `module` with the first of `calls` that it accepts."""
    _check_layers(module)
    failures = []
    with quiet():
        for call in calls:
            try:
                if (duplicate := _copy(module, evaluate=True)) is not module:
                    refuse_too_many_ops(duplicate, call)
                args, kwargs = _fresh(call)
                program = torch.export.export(_copy(module, evaluate=True), args, kwargs)
            except InputError:
                raise
            except Exception as error:
                failures.append(error)
                continue
            if _in_training(module) and not _same_in_both_modes(module, call):
                raise _training_error("its result")
            return program, call
    shapes = ", ".join(str(tuple(tensor.shape)) for tensor in tensors_in(calls[0]))
    raise InputError(
        f"torch.export cannot export {type(module).__name__} with inputs of shape {shapes}"
        f"{_user_line(failures[0])}: {summary(failures[0])}"
    ) from failures[0]


def check_inference(program: ExportedProgram) -> None:
    """Refuse a program that was captured with dropout or batch statistics switched on."""
    for node in program.graph.nodes:
        arguments = torch_private.named_arguments(node.target, node.args, node.kwargs)
        if not (arguments.get("train") or arguments.get("training")):
            continue
        if any(arguments.get(name) for name in ("p", "dropout", "running_mean")):
            raise InputError(
                f"the model was exported in training mode, which changes what {node.name} "
                "computes. Call .eval() on the model before exporting it."
            )


@torch.no_grad()
def refuse_hidden_state(
    module: nn.Module, call: Arguments, exported: Callable[[Sequence[torch.Tensor]], list[Any]]
) -> None:
    """Refuses a module that keeps state in a way that torch.export does not capture.

    Export drops assignments to plain attributes, and changes to Python numbers and lists. So if the
    module's output changes over calls with the same input, the exported program's must change too.
    """
    if (duplicate := _copy(module, evaluate=True)) is module:
        return
    # An all-zero example might leave the state unchanged, and so hide it.
    call = torch_private.map_tensors(lambda x: x + 0.5 if x.is_floating_point() else x, call)

    def answer() -> tuple[torch.Tensor, ...]:
        args, kwargs = _fresh(call)
        return tuple(x.clone() for x in tensors_in(duplicate(*args, **kwargs)))

    try:
        answers = [answer(), answer()]
        if _agree(*answers):
            return
        answers.append(answer())
    except Exception:
        return  # The module cannot run on these values, so the check is skipped.
    first, *later = (_agree(x, tensors_in(exported(tensors_in(call)))) for x in answers)
    if first and not all(later):
        raise InputError(
            "the model remembers something between calls that torch.export does not keep, such as "
            "a plain attribute that is assigned, or a Python counter. Hold it in a tensor that is "
            "registered with register_buffer"
        )


def _agree(ours: object, theirs: object) -> bool:
    try:
        torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4, equal_nan=True)
    except (AssertionError, TypeError):
        return False
    return True


def _in_training(module: nn.Module) -> bool:
    # A graph's mode was fixed when it was captured, whatever its flag says.
    return not isinstance(module, torch.fx.GraphModule) and any(
        layer.training for layer in module.modules()
    )


def _check_layers(module: nn.Module) -> None:
    for name, layer in module.named_modules():
        drops = isinstance(layer, _DROPOUTS) and layer.p > 0
        if layer.training and (drops or getattr(layer, "track_running_stats", False)):
            raise _training_error(f"what {name or 'it'} ({type(layer).__name__}) computes")


def _same_in_both_modes(module: nn.Module, call: Arguments) -> bool:
    """Detects `if self.training` and functional dropout, which layer types do not reveal."""
    results: list[tuple[torch.Tensor, ...] | None] = []
    for evaluate in (False, True):
        args, kwargs = _fresh(call)
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            try:
                outputs = tensors_in(_copy(module, evaluate=evaluate)(*args, **kwargs))
            except Exception:
                if evaluate:
                    return True  # The example's values are at fault, not the mode.
                results.append(None)
                continue
            # Dropout leaves zeros as they are, but it still draws random numbers.
            results.append((*outputs, torch.get_rng_state()))
    return _agree(*results)


def _training_error(what: str) -> InputError:
    return InputError(
        f"the model is in training mode, which changes {what}. Call .eval() on it first."
    )


def _copy(module: nn.Module, *, evaluate: bool) -> nn.Module:
    """Copies the module, since an exported program shares its tensors and may write to them."""
    # Non-leaf tensors, such as weight_norm's, cannot be deep-copied.
    derived = {
        id(value): value.detach().clone()
        for layer in module.modules()
        for value in vars(layer).values()
        if isinstance(value, torch.Tensor) and not value.is_leaf
    }
    try:
        duplicate = copy.deepcopy(module, derived)
    except Exception as error:
        if _in_training(module):
            raise InputError("the model is in training mode. Call .eval() on it first.") from error
        return module  # It holds something like a lock or a file; torch.export only reads it.
    if evaluate:
        # .eval() raises on an exported graph, even on one inside a larger module.
        for layer in duplicate.modules():
            layer.training = False
    return duplicate


def _fresh(call: Arguments) -> Arguments:
    """Clones the inputs, since export merges repeated tensors and a model may write to them."""
    return torch_private.map_tensors(lambda tensor: tensor.detach().clone(), call)


def _user_line(error: Exception) -> str:
    ours = (Path(torch.__file__).parent, Path(__file__).parent)
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        path = Path(frame.filename)
        if frame.name == "forward" and not any(path.is_relative_to(folder) for folder in ours):
            return f" ({path.name}, line {frame.lineno})"
    return ""
