"""A delegate as ExecuTorch holds it: its bytes, and a program that stands in for it on the host."""

from __future__ import annotations

import json
from collections.abc import Sequence

import numpy as np
import torch
from executorch.exir.backend.compile_spec_schema import CompileSpec
from executorch.exir.lowered_backend_module import LoweredBackendModule
from torch import Tensor, nn
from torch.export import ExportedProgram

from ethosc.export.delegate import Delegate
from ethosc.formats import blob, metadata
from ethosc.graph.model import Scope
from ethosc.sim import Simulator


def lowered_module(delegate: Delegate, ops: Sequence[Scope], *, runnable: bool) -> nn.Module:
    data = blob.pack(delegate.payload)
    examples = tuple(empty(x.call.shape, x.order, x.dtype) for x in delegate.inputs)
    stand_in = torch.export.export(_StandIn(delegate, data if runnable else b""), examples)
    _name_nodes(stand_in, ops)
    specs = [CompileSpec(metadata.KEY, delegate.metadata.to_bytes())]
    return LoweredBackendModule(stand_in, blob.BACKEND_ID, data, specs)


def _name_nodes(stand_in: ExportedProgram, ops: Sequence[Scope]) -> None:
    """ExecuTorch's tools list a delegate's nodes by name, so each of the model's ops gets one.

    The last node runs the whole delegate, and the others do nothing.
    """
    graph = stand_in.graph
    (npu,) = graph.find_nodes(op="call_function", target=torch.ops.ethosc.npu.default)
    nothing = npu.meta["val"][0].new_empty(0)
    for scope in ops:
        name = scope.target.replace(".", "_")
        with graph.inserting_before(npu):
            if scope is ops[-1]:
                node = graph.create_node(npu.op, npu.target, npu.args, name=name)
                npu.replace_all_uses_with(node, propagate_meta=True)
            else:
                node = graph.create_node(
                    npu.op, torch.ops.ethosc.op.default, (scope.target,), name=name
                )
                node.meta["val"] = nothing
        node.meta["nn_module_stack"] = {path: (path, kind) for path, kind in scope.modules}
        node.meta["stack_trace"] = f'File "{scope.origin.file}", line {scope.origin.line}'
    if ops:
        graph.erase_node(npu)
        stand_in.graph_module.recompile()


def empty(shape: Sequence[int], order: Sequence[int], dtype: torch.dtype | None) -> Tensor:
    # ExecuTorch takes a tensor's order in memory from these strides.
    return torch.empty_permuted(shape, tuple(order), dtype=dtype)


class _StandIn(nn.Module):
    def __init__(self, delegate: Delegate, data: bytes) -> None:
        super().__init__()
        self.register_buffer("data", torch.from_numpy(np.frombuffer(data, np.uint8).copy()))
        outputs = [
            (x.call.shape, x.order, str(x.dtype).partition(".")[2]) for x in delegate.outputs
        ]
        self.layout = json.dumps([[x.order for x in delegate.inputs], outputs])

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(_npu(list(inputs), self.data, self.layout))


@torch.library.custom_op("ethosc::npu", mutates_args=())
def _npu(inputs: list[Tensor], data: Tensor, layout: str) -> list[Tensor]:
    """Runs a delegate's bytes in the simulator."""
    orders, outputs = json.loads(layout)
    stored = [x.permute(order).numpy() for x, order in zip(inputs, orders, strict=True)]
    levels = Simulator(blob.unpack(data.numpy().tobytes())).run(stored)
    results = _results(inputs, data, layout)
    for result, values, (_, order, _) in zip(results, levels, outputs, strict=True):
        view = result.permute(order)
        view.copy_(torch.from_numpy(values).reshape(view.shape))
    return results


def _results(inputs: list[Tensor], data: Tensor, layout: str) -> list[Tensor]:
    outputs = json.loads(layout)[1]
    return [empty(shape, order, getattr(torch, dtype)) for shape, order, dtype in outputs]


@torch.library.custom_op("ethosc::op", mutates_args=())
def _op(target: str) -> Tensor:
    """Stands for an op of the model that is inside a delegate."""
    return torch.empty(0)


_npu.register_fake(_results)
_op.register_fake(lambda target: torch.empty(0))
