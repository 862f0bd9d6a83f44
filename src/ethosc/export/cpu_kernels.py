"""Makes sure that a .pte uses only CPU kernels that the stock ExecuTorch runtime has."""

from __future__ import annotations

import functools
import importlib.resources
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
import yaml
from torch import Tensor
from torch.export import ExportedProgram

from ethosc.graph.model import aten

_LISTS = "portable/functions.yaml", "portable/custom_ops.yaml", "quantized/quantized.yaml"
_NAMESPACES = "aten::", "prims::", "quantized_decomposed::", "dim_order_ops::"
# The runtime registers these itself, and the lists leave them out.
_PRIMITIVES = "aten::sym_", "aten::_local_scalar_dense"


def _sort(x: Tensor, dim: int = -1, descending: bool = False) -> Any:
    return x.topk(x.shape[dim], dim, largest=descending)


def _kthvalue(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Any:
    last = (each.narrow(dim, k - 1, 1) for each in x.topk(k, dim, largest=False))
    return tuple(each.clone() if keepdim else each.squeeze(dim).clone() for each in last)


def _median(x: Tensor, dim: int, keepdim: bool = False) -> Any:
    return _kthvalue(x, math.ceil(x.shape[dim] / 2), dim, keepdim)


def _stable_sort(x: Tensor, *, stable: bool | None, dim: int = -1, descending: bool = False) -> Any:
    """Leaves a stable sort as it is, because topk may put equal values in any order."""
    return NotImplemented if stable else _sort(x, dim, descending)


_AS_TOPK: dict[Any, Callable[..., Any]] = {
    aten.sort.default: _sort,
    aten.sort.stable: _stable_sort,
    aten.kthvalue.default: _kthvalue,
    aten.median.dim: _median,
    aten.median.default: lambda x: _median(x.flatten(), 0)[0],
}
_BUILT_ON_SORT = aten.argsort, aten.quantile, aten.msort


def with_known_kernels(program: ExportedProgram) -> ExportedProgram:
    """Rewrites sorting operators as topk, which is ExecuTorch's only sorting kernel."""
    used = {node.target for node in program.graph.nodes}
    if used.isdisjoint(_AS_TOPK) and not any(
        getattr(op, "overloadpacket", None) in _BUILT_ON_SORT for op in used
    ):
        return program
    return program.run_decompositions(
        {**torch.export.default_decompositions().materialize(), **_AS_TOPK}
    )


def missing_kernels(operators: Iterable[Any]) -> list[str]:
    """The names of the serialized operators for which the runtime has no kernel.

    An operator of the user's own namespace is not among them, since firmware brings its kernel.
    """
    names = (".".join(filter(None, (x.name, x.overload))) for x in operators)
    stock = (x for x in names if x.startswith(_NAMESPACES) and not x.startswith(_PRIMITIVES))
    return [name for name in stock if name not in _kernels()]


@functools.cache
def _kernels() -> set[str]:
    folder, names = importlib.resources.files("executorch") / "kernels", set()
    for path in _LISTS:
        for entry in yaml.safe_load((folder / path).read_text()):
            name = (entry.get("op") or entry["func"]).partition("(")[0]
            names.add(name if "::" in name else f"aten::{name}")
    return names
