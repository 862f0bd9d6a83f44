"""A thin layer over the TOSA 1.0 serializer."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import tosa_serializer as ts

from ethosc.ir import INT8, INT32, DType, Requant, Shape

INT48 = "int48"
"""What a convolution of int16 sums into. It exists only between that and its RESCALE."""


@dataclass(frozen=True)
class TosaTensor:
    name: str
    shape: Shape
    dtype: DType | str


def tosa_type(dtype: DType | str) -> object:
    return getattr(ts.DType, (dtype if isinstance(dtype, str) else dtype.name).upper())


class Writer:
    """Names each tensor `<prefix>_<count>`, so that Vela's reports can be traced to a node."""

    def __init__(self) -> None:
        self._file = ts.TosaSerializer("", targetMinor=0, targetDraft=False)
        self._block = self._file.currRegion.currBasicBlock
        self._constants: dict[object, TosaTensor] = {}
        self._count = 0
        self.prefix = "t"

    def _name(self) -> str:
        self._count += 1
        return f"{self.prefix}_{self._count}"

    def tensor(self, shape: Shape, dtype: DType | str) -> TosaTensor:
        tensor = TosaTensor(self._name(), shape, dtype)
        self._block.addTensor(tensor.name, list(shape), tosa_type(dtype))
        return tensor

    def const(
        self, value: np.ndarray, dtype: DType | str | None = None, role: str = "data"
    ) -> TosaTensor:
        """Equal constants of one role are one tensor, so that Vela stores them once.

        Vela reshapes a depthwise kernel in place, under any other op that reads it.
        """
        dtype = dtype or DType[value.dtype.name]
        key = role, dtype, value.shape, value.tobytes()
        if key not in self._constants:
            tensor = self._constants[key] = TosaTensor(self._name(), value.shape, dtype)
            data = np.ascontiguousarray(value)
            self._file.addConst(list(value.shape), tosa_type(dtype), data, tensor.name)
        return self._constants[key]

    def number(self, value: int, dtype: DType | str) -> TosaTensor:
        storage = dtype.numpy if isinstance(dtype, DType) else np.int64
        return self.const(np.array([value], storage), dtype)

    def shape(self, values: Sequence[int]) -> TosaTensor:
        return self.const(np.array(values, np.int64), "shape")

    def op(
        self,
        name: str,
        inputs: Sequence[TosaTensor],
        shape: Shape,
        dtype: DType | str,
        *attributes: object,
    ) -> TosaTensor:
        kind, attribute = getattr(ts.Op, name), ts.TosaSerializerAttribute()
        attribute.setAttribute(kind, *attributes)
        result = self.tensor(shape, dtype)
        self._block.addOperator(kind, [x.name for x in inputs], [result.name], attribute)
        return result

    def reshape(self, x: TosaTensor, shape: Shape) -> TosaTensor:
        return x if x.shape == shape else self.op("RESHAPE", [x, self.shape(shape)], shape, x.dtype)

    def rescale(self, x: TosaTensor, zero_point: int, out: Requant) -> TosaTensor:
        if x.dtype is out.dtype and out.is_unit and zero_point == out.zero_point:
            return x
        narrow = x.dtype == INT48
        inputs = [
            x,
            self.const(np.array(out.multiplier, np.int16 if narrow else np.int32)),
            self.const(np.array(out.shift, INT8.numpy)),
            self.number(zero_point, x.dtype),
            self.number(out.zero_point, out.dtype),
        ]
        mode = ts.RoundingMode.DOUBLE_ROUND if out.double_round else ts.RoundingMode.SINGLE_ROUND
        attributes = not narrow, mode, out.per_channel, False, False
        return self.op("RESCALE", inputs, x.shape, out.dtype, *attributes)

    def widen(self, x: TosaTensor, zero_point: int = 0, gain: float = 1) -> TosaTensor:
        """(x - zero_point) * gain as int32, in the form that Vela fuses into what reads it."""
        return self.rescale(x, zero_point, Requant.of(gain, 0, INT32))

    def finish(self, inputs: Sequence[TosaTensor], outputs: Sequence[TosaTensor]) -> bytes:
        for tensor in inputs:
            self._block.addInput(tensor.name)
        for tensor in outputs:
            self._block.addOutput(tensor.name)
        return bytes(self._file.serialize())
