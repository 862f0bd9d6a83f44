"""A model that is split between the CPU and regions of the NPU, and running one in PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from ethosc import ir
from ethosc.graph.expand.quantized import DEQUANTIZE, QUANTIZE, quant_arguments
from ethosc.graph.model import Call, Model, aten
from ethosc.graph.qparams import QParams
from ethosc.graph.signature import Signature


@dataclass(frozen=True)
class BoundaryTensor:
    """A tensor that enters or leaves a region."""

    call: Call
    quant: QParams
    order: ir.Shape
    is_int64: bool = False
    """The NPU writes each element as two words, of which the second is the sign."""

    @property
    def dtype(self) -> torch.dtype:
        """The PyTorch type of its quantized values."""
        if self.call.dtype in (torch.bool, torch.uint8) or self.is_int64:
            assert self.call.dtype
            return self.call.dtype
        return quant_arguments(self.quant)[-1]

    def to_npu(self, levels: Tensor) -> np.ndarray:
        """Converts quantized values to an array in the NPU's memory order."""
        return levels.permute(self.order).numpy().astype(self.quant.dtype.numpy)

    def from_npu(self, levels: np.ndarray) -> Tensor:
        if self.is_int64:
            levels = np.ascontiguousarray(levels).reshape(-1).view(np.int64)
        stored = torch.tensor(levels).reshape([self.call.shape[axis] for axis in self.order])
        return stored.permute(np.argsort(self.order).tolist()).to(self.dtype)


class NpuStep(Protocol):
    @property
    def inputs(self) -> Sequence[BoundaryTensor]: ...

    @property
    def outputs(self) -> Sequence[BoundaryTensor]: ...


R = TypeVar("R", bound=NpuStep)


@dataclass(frozen=True)
class Partition(Generic[R]):
    # The steps come first so that pickling meets each call after its inputs, and does not recurse.
    steps: tuple[Call | R, ...]
    model: Model
    signature: Signature
    reasons: Mapping[Call, str]
    """Why calls are on the CPU. Those that only move data for them have no entry."""

    @property
    def regions(self) -> list[R]:
        return [step for step in self.steps if not isinstance(step, Call)]

    @property
    def fallbacks(self) -> dict[ir.Origin, str]:
        """The first reason for each place that runs on the CPU, ignoring (de)quantize ops."""
        calls = [
            x for x in self.steps if isinstance(x, Call) and x.op not in (QUANTIZE, DEQUANTIZE)
        ]
        found: dict[ir.Origin, str] = {}
        for call in filter(self.reasons.__contains__, calls):
            found.setdefault(call.origin, self.reasons[call])
        moves = (x.origin for x in calls if x.op is not aten.clone.default)
        return found or dict.fromkeys(moves, "it moves integers that the CPU converts")

    def run(
        self, inputs: Sequence[Tensor], npu: Callable[[R, list[np.ndarray]], Sequence[np.ndarray]]
    ) -> list[Any]:
        """Runs on real values. `npu` runs one region on integer arrays in memory order."""

        def run_region(region: R, levels: list[Tensor]) -> list[Tensor]:
            outputs = npu(region, list(map(BoundaryTensor.to_npu, region.inputs, levels)))
            return list(map(BoundaryTensor.from_npu, region.outputs, outputs))

        return self.call(inputs, run_region, integers=False)

    def call(
        self,
        inputs: Sequence[Tensor],
        run_region: Callable[[R, list[Tensor]], Sequence[Tensor]],
        *,
        integers: bool,
    ) -> list[Any]:
        """Runs with torch ops only, so that it can be traced. With `integers`, the inputs and
        outputs that the signature marks as integer are passed as quantized values."""
        model, signature, tensors = self.model, self.signature, _Tensors()
        for call, spec, tensor in zip(model.inputs, signature.inputs, inputs, strict=True):
            if integers and spec.integer and spec.quant:
                tensors.levels[call] = {spec.quant: tensor}
            else:
                tensors.real[call] = tensor
        orders = model.orders(signature)
        for step in self.steps:
            if isinstance(step, Call):
                for x in filter(orders.__contains__, step.inputs):
                    # Few of ExecuTorch's CPU kernels take any other order.
                    tensors.real[x] = tensors.as_real(x).contiguous()
                tensors.compute(step)
                continue
            arguments = [_in_order(tensors.as_levels(x.call, x.quant), x) for x in step.inputs]
            for output, levels in zip(step.outputs, run_region(step, arguments), strict=True):
                tensors.levels[output.call] = {output.quant: levels}
        results = []
        for x, spec in zip(model.outputs, signature.outputs, strict=True):
            if integers and spec.integer and spec.quant:
                results.append(tensors.as_levels(x, spec.quant))
            else:
                results.append(tensors.as_real(x) if isinstance(x, Call) else x)
        return results


class _Tensors:
    """Each call's result, as a real tensor, as integer levels, or both. Converts on demand."""

    def __init__(self) -> None:
        self.real: dict[Call, Any] = {}
        self.levels: dict[Call, dict[QParams, Tensor]] = {}

    def as_real(self, call: Call) -> Any:
        if call not in self.real:
            quant, levels = next(iter(self.levels[call].items()))
            real = DEQUANTIZE(levels, *quant_arguments(quant)) if call.is_float else levels
            self.real[call] = real if real.dtype == call.dtype else real.to(call.dtype)
        return self.real[call]

    def as_levels(self, call: Call, quant: QParams) -> Tensor:
        known = self.levels.setdefault(call, {})
        if quant not in known:
            real = self.as_real(call)
            if call.is_float:
                real = real if real.dtype == torch.float32 else real.float()
                known[quant] = QUANTIZE(real, *quant_arguments(quant))
            else:
                known[quant] = real.to(torch.int32) if real.dtype == torch.int64 else real
        return known[quant]

    def compute(self, call: Call) -> None:
        """Computes a CPU call. A (de)quantize next to the NPU reuses the existing integers."""
        if call.op is DEQUANTIZE and call.quant and call.args[1:] == quant_arguments(call.quant):
            self.levels[call] = {call.quant: self.as_real(call.args[0])}
        elif call.op is QUANTIZE:
            known = self.levels.get(call.args[0], {}).items()
            same = [levels for quant, levels in known if quant_arguments(quant) == call.args[1:]]
            self.real[call] = same[0] if same else call.compute(self.as_real)
        else:
            self.real[call] = call.compute(self.as_real)


def _in_order(levels: Tensor, boundary: BoundaryTensor) -> Tensor:
    """Puts a tensor in the NPU's memory order, because the runtime copies its bytes unchanged."""
    if boundary.order == tuple(range(levels.ndim)):
        return levels.contiguous()
    return levels.contiguous(memory_format=torch.channels_last)
