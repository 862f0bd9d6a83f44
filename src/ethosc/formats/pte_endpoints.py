"""Finding the name and quantization of a .pte's inputs and outputs.

A .pte records neither. They are found by tracing each input or output to its delegate.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace

from ethosc.errors import InputError
from ethosc.formats.metadata import Port
from ethosc.formats.program import CpuCall, Endpoint, EValue, Instruction, NpuCall, PlannedTensor

QUANTIZE = ("quantized_decomposed::quantize_per_tensor", "cortex_m::quantize_per_tensor")
DEQUANTIZE = ("quantized_decomposed::dequantize_per_tensor", "cortex_m::dequantize_per_tensor")
CASTS = (
    "aten::_to_copy",
    "aten::alias_copy",
    "aten::clone",
    "dim_order_ops::_clone_dim_order",
    "dim_order_ops::_to_dim_order_copy",
)
VIEWS = (
    "aten::squeeze_copy",
    "aten::unsqueeze_copy",
    "aten::view_copy",
    "executorch_prim::et_view",
)
PERMUTE = "aten::permute_copy"

_CARRIERS = {*QUANTIZE, *DEQUANTIZE, *CASTS, *VIEWS, PERMUTE}
"""Operators that change only the type, shape or layout of their first argument."""
_MAX_TRACED = 10_000_000


@dataclass
class Tracer:
    values: tuple[EValue, ...]
    steps: tuple[Instruction, ...]
    constant_methods: dict[str, EValue]
    _traced: int = 0

    def input(self, position: int, value: int) -> Endpoint:
        return self._endpoint(f"input{position}", value, self.steps, forward=True)

    def output(self, position: int, value: int) -> Endpoint:
        return self._endpoint(f"output{position}", value, reversed(self.steps), forward=False)

    def _endpoint(
        self, name: str, value: int, steps: Iterable[Instruction], *, forward: bool
    ) -> Endpoint:
        tensor = self.values[value]
        if not isinstance(tensor, PlannedTensor):
            raise InputError(f"the program's {name} is not a tensor")
        port = Port(name, tensor.shape, tensor.dtype.name, tensor.dim_order)
        methods = self.constant_methods
        port = _quantized(port, tensor, methods.get(f"{name}_scale"), methods.get(f"{name}_zp"))
        followed = self._identity(value)
        for step in steps:
            self._count(step)
            if isinstance(step, NpuCall):
                if (met := self._meeting(step, followed, forward)) is not None:
                    port = self._described(port, step, met)
                    break
            elif not isinstance(step, CpuCall):
                # Past a branch, the order of the steps no longer says what is live.
                break
            elif step.arguments and step.operator in _CARRIERS:
                near, far = step.arguments[0], step.arguments[-1]
                if not forward:
                    near, far = far, near
                if self._identity(near) == followed:
                    port = self._carried(port, step, far, forward)
                    followed = self._identity(far)
                    continue
            # Planned memory is reused, so beyond this step the same bytes are another tensor.
            if followed in map(self._identity, self._results(step)):
                break
        return Endpoint(value, tensor, port)

    def _results(self, step: Instruction) -> tuple[int, ...]:
        if isinstance(step, NpuCall):
            return step.arguments[len(step.payload.inputs) :]
        several = self.values[step.arguments[-1]] if step.arguments else None
        return several if isinstance(several, tuple) else step.arguments[-1:]

    def _count(self, step: Instruction) -> None:
        self._traced += 1 + len(step.arguments) + len(self._results(step))
        if self._traced > _MAX_TRACED:
            raise InputError("the program has too many inputs, outputs and steps")

    def _identity(self, index: int) -> Hashable:
        """ExecuTorch emits no step for most views: it gives them the memory of their base."""
        value = self.values[index]
        if isinstance(value, PlannedTensor) and value.location is not None:
            return value.location, value.nbytes
        return index

    def _meeting(self, step: NpuCall, followed: Hashable, forward: bool) -> int | None:
        count = len(step.payload.inputs)
        for position, index in enumerate(step.arguments):
            if (position < count) == forward and self._identity(index) == followed:
                return position
        return None

    def _carried(self, port: Port, step: CpuCall, far: int, forward: bool) -> Port:
        converts = step.operator in (QUANTIZE if forward else DEQUANTIZE)
        if not converts or port.scale is not None or len(step.arguments) < 4:
            return port
        scale, zero_point = (self.values[index] for index in step.arguments[1:3])
        return _quantized(port, self.values[far], scale, zero_point)

    def _described(self, port: Port, step: NpuCall, position: int) -> Port:
        ports = (*step.metadata.inputs, *step.metadata.outputs) if step.metadata else ()
        if position >= len(ports):
            return port
        own = ports[position]
        if port.scale is not None or port.dtype == "bool":
            return replace(port, name=own.name)
        return replace(own, shape=port.shape, dim_order=port.dim_order)


def _quantized(port: Port, stored: EValue, scale: EValue, zero_point: EValue) -> Port:
    if (
        isinstance(stored, PlannedTensor)
        and isinstance(scale, float)
        and isinstance(zero_point, int)
    ):
        return replace(port, dtype=stored.dtype.name, scale=scale, zero_point=zero_point)
    return port
