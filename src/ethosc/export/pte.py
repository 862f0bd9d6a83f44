"""Makes an ExecuTorch program, with delegates that the stock runtime knows as its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import executorch.kernels.quantized  # noqa: F401  (registers the kernels that quantize at the edges)
import torch
from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig, to_edge
from torch import Tensor, nn
from torch.export import ExportedProgram

from ethosc import torch_private
from ethosc.errors import CompileError
from ethosc.export.artifact import Delegate
from ethosc.export.lowered_module import empty, lowered_module
from ethosc.graph.signature import Signature
from ethosc.lower.program import Partition
from ethosc.messages import quiet


def write(program: Partition[Delegate]) -> bytes:
    with quiet():
        exported = export(program)
        try:
            config = EdgeCompileConfig(_check_ir_validity=False)
            edge = to_edge(exported, _io_methods(program.signature), config)
            return bytes(edge.to_executorch(ExecutorchBackendConfig()).buffer)
        except Exception as error:
            if not program.fallbacks:
                raise
            names = "; ".join(map(str, program.fallbacks))
            reason = str(error).strip().partition("\n")[0]
            raise CompileError(
                f"ExecuTorch cannot run what is left for the CPU ({names}): {reason}"
            ) from error
        finally:
            torch_private.clear_tracing_cache()


def export(program: Partition[Delegate], like: ExportedProgram | None = None) -> ExportedProgram:
    """With `like`, the result takes and returns the same structure as that program, and can be
    called on the host. Without, it is flat, and only fit to be written."""
    modules = {x: lowered_module(x, runnable=like is not None) for x in program.regions}
    signature = program.signature
    examples = [
        empty(
            x.shape,
            x.order,
            getattr(torch, x.quant.dtype.name) if x.integer and x.quant else x.dtype,
        )
        for x in signature.arguments
    ]

    def forward(state: list[Tensor], *args: Any, **kwargs: Any) -> Any:
        tensors = [x for x in torch_private.leaves((args, kwargs)) if isinstance(x, Tensor)]
        outputs = program.call(
            [*tensors, *state], lambda step, xs: modules[step](*xs), integers=True
        )
        for buffer, tie in zip(state, signature.own_state, strict=True):
            buffer.copy_(outputs[tie.output])
        outputs = outputs[: len(signature.results)]
        return like.call_spec.out_spec.unflatten(outputs) if like else tuple(outputs)

    args, kwargs = tuple(examples), {}
    if like:
        given = iter(examples)
        specs = (x for x in like.graph_signature.input_specs if x.kind.name == "USER_INPUT")
        flat = [x.arg.value if hasattr(x.arg, "value") else next(given) for x in specs]
        args, kwargs = like.call_spec.in_spec.unflatten(flat)
    method = _Method(forward, list(modules.values()), signature.stored_initial_state)
    exported = torch.export.export(method, args, kwargs)
    for node in exported.graph.find_nodes(op="placeholder"):
        if exported.graph_signature.inputs_to_buffers.get(node.name) in method.state_names:
            # Without this, ExecuTorch stores no first value for a buffer that changes.
            node.meta["et_init_buffer"] = True
    return exported


class _Method(nn.Module):
    def __init__(
        self, function: Callable[..., Any], delegates: Sequence[nn.Module], state: Sequence[Tensor]
    ) -> None:
        super().__init__()
        self.function = function
        for index, delegate in enumerate(delegates):
            self.add_module(f"lowered_module_{index}", delegate)
        self.state_names = [f"state{index}" for index in range(len(state))]
        for name, initial in zip(self.state_names, state, strict=True):
            self.register_buffer(name, initial.clone())

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function([getattr(self, name) for name in self.state_names], *args, **kwargs)


def _io_methods(signature: Signature) -> dict[str, Any]:
    """The methods by which ExecuTorch's own integer-IO passes tell firmware the scales."""
    methods: dict[str, Any] = {}
    for role, specs in ("input", signature.arguments), ("output", signature.results):
        for index, spec in enumerate(specs):
            if spec.integer and spec.quant:
                methods[f"{role}{index}_scale"] = spec.quant.scale
                methods[f"{role}{index}_zp"] = spec.quant.zero_point
    return methods
