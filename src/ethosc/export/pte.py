"""Builds an ExecuTorch program whose delegates run on the stock Ethos-U backend."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import executorch.kernels.quantized  # noqa: F401  (registers the quantize and dequantize kernels)
import torch
from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig, to_edge
from torch import Tensor, nn
from torch.export import ExportedProgram

from ethosc import torch_private
from ethosc.errors import CompileError
from ethosc.export.cpu_kernels import missing_kernels, with_known_kernels
from ethosc.export.delegate import Delegate
from ethosc.export.lowered_module import empty, lowered_module
from ethosc.graph.expand.quantized import quant_arguments
from ethosc.graph.model import Call, Scope
from ethosc.graph.signature import Signature
from ethosc.messages import quiet
from ethosc.program import Partition


@torch_private.without_autocast()
def write(program: Partition[Delegate]) -> bytes:
    with quiet():
        exported = export(program)
        try:
            config = EdgeCompileConfig(_check_ir_validity=False)
            edge = to_edge(with_known_kernels(exported), _io_methods(program.signature), config)
            written = edge.to_executorch(ExecutorchBackendConfig())
            if missing := missing_kernels(written.executorch_program.execution_plan[0].operators):
                raise CompileError(f"its runtime has no kernel for {', '.join(missing)}")
            return bytes(written.buffer)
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


def export(
    program: Partition[Delegate],
    like: ExportedProgram | None = None,
    ops: Sequence[Sequence[Scope]] = (),
) -> ExportedProgram:
    """With `like`, the result takes and returns the same structure as that program, and can be
    called on the host. Without `like`, it takes flat arguments and can only be serialized.

    `ops` has the model's own ops in each delegate, for ExecuTorch's tools to list."""
    for step in program.steps:
        if isinstance(step, Call) and step.op is torch.ops.higher_order.while_loop:
            raise CompileError(
                f"ExecuTorch has no while_loop, which is at {step.origin}. Write a Python loop "
                "of a fixed length, which export can unroll."
            )
    modules = {
        delegate: lowered_module(delegate, inside, runnable=like is not None)
        for delegate, inside in zip(program.regions, ops or itertools.repeat(()), strict=False)
    }
    signature = program.signature
    examples = [empty(x.shape, x.order, x.stored_dtype) for x in signature.arguments]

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
    names = (signature.inputs[tie.input].name for tie in signature.own_state)
    state = dict(zip(names, signature.stored_initial_state, strict=True))
    method = _Method(forward, list(modules.values()), state)
    exported = torch.export.export(method, args, kwargs)
    for node in exported.graph.find_nodes(op="placeholder"):
        if exported.graph_signature.inputs_to_buffers.get(node.name) in state:
            # Without this, ExecuTorch does not store the initial value of a mutable buffer.
            node.meta["et_init_buffer"] = True
    return exported


class _Method(nn.Module):
    def __init__(
        self,
        function: Callable[..., Any],
        delegates: Sequence[nn.Module],
        state: Mapping[str, Tensor],
    ) -> None:
        """State buffers keep their names, which ExecuTorch and firmware use to find them."""
        super().__init__()
        self._ethosc_function, self._ethosc_state = function, list(state)
        for index, delegate in enumerate(delegates):
            self.add_module(f"lowered_module_{index}", delegate)
        for name, initial in state.items():
            *path, last = name.split(".")
            owner: nn.Module = self
            for part in path:
                if not hasattr(owner, part):
                    owner.add_module(part, nn.Module())
                owner = owner.get_submodule(part)
            owner.register_buffer(last, initial.clone())

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        state = [self.get_buffer(name) for name in self._ethosc_state]
        return self._ethosc_function(state, *args, **kwargs)


def _io_methods(signature: Signature) -> dict[str, Any]:
    """Constant methods that give firmware the scales, named as in ExecuTorch's own IO passes."""
    methods: dict[str, Any] = {}
    for role, specs in ("input", signature.arguments), ("output", signature.results):
        for index, spec in enumerate(specs):
            if spec.integer and spec.quant:
                methods[f"{role}{index}_scale"] = spec.quant.scale
                methods[f"{role}{index}_zp"] = quant_arguments(spec.quant)[1]
    return methods
