"""Runs the CPU operators that kernels.py lacks, with PyTorch's or ExecuTorch's own kernels.

Only this module of the runtime imports torch, and it is loaded only for a file that needs it.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from ethosc import torch_private
from ethosc.formats.pte_reader import DTYPES
from ethosc.messages import quiet

_LIBRARIES = {
    "quantized_decomposed": "executorch.kernels.quantized",
    "dim_order_ops": "executorch.exir.passes.dim_order_ops_registry",
}
"""The modules that register ExecuTorch's own operators."""
_REFUSED = {"aten::from_file"}
"""A model must not be able to read the host's files."""
_ENUMS: dict[str, dict[int, Any]] = {
    "ScalarType": {code: getattr(torch, dtype.name) for code, dtype in DTYPES.items()},
    "MemoryFormat": {0: torch.contiguous_format, 1: torch.preserve_format},
    "Layout": {0: torch.strided},
}


def find(operator: str, overload: str) -> Callable[[Sequence[Any]], None] | None:
    """A function of the call's arguments, with tensors as arrays, that writes its results.

    Every operator in a valid .pte writes to an argument, so any other operator gives None.
    """
    namespace, _, name = operator.partition("::")
    if operator in _REFUSED or not f"{namespace}{name}{overload}".isidentifier():
        return None
    if namespace in _LIBRARIES:
        with quiet():
            importlib.import_module(_LIBRARIES[namespace])
    packet = getattr(getattr(torch.ops, namespace, None), name, None)
    op = getattr(packet, overload or "default", None) if torch_private.is_packet(packet) else None
    return (lambda arguments: _call(op, arguments)) if torch_private.is_mutable(op) else None


@torch.no_grad()
def _call(op: Any, arguments: Sequence[Any]) -> None:
    """The file lists every parameter in the schema's order, and then the result once more."""
    parameters = torch_private.schema(op).arguments
    args, kwargs, results = [], {}, list[tuple[torch.Tensor, torch.Tensor]]()
    for parameter, given in zip(parameters, arguments[: len(parameters)], strict=True):
        value = _converted(given, str(parameter.real_type))
        if parameter.is_out:
            # ExecuTorch may let an output overlap an input, which PyTorch rejects.
            planned, value = value, torch_private.map_tensors(_fresh, value)
            results += zip(*map(torch_private.leaves, (planned, value)), strict=True)
        if parameter.kwarg_only:
            kwargs[parameter.name] = value
        else:
            args.append(value)
    op(*args, **kwargs)
    for planned, result in results:
        if planned.numel() != result.numel():
            raise ValueError(f"it gives shape {list(result.shape)}, not {list(planned.shape)}")
        planned.copy_(result.reshape(planned.shape))


def _fresh(planned: torch.Tensor) -> torch.Tensor:
    return torch.zeros(planned.shape, dtype=planned.dtype)


def _converted(value: Any, kind: str) -> Any:
    if isinstance(value, list):
        return [_converted(item, kind) for item in value]
    if isinstance(value, np.ndarray):
        # torch cannot convert NumPy's bfloat16, so reinterpret it as integers first.
        bits = value.view(f"i{value.itemsize}") if value.dtype.kind == "V" else value
        return torch.from_numpy(bits).view(getattr(torch, value.dtype.name))
    names = _ENUMS.get(kind.removeprefix("Optional[").removesuffix("]"))
    return names[value] if names and value is not None else value
