"""Small TOSA graphs written by hand, compiled by Vela and judged by the TOSA reference model.

Nothing here uses the compiler, so the simulator is tested apart from it.
"""

from __future__ import annotations

from dataclasses import dataclass
from importlib.resources import files

import numpy as np
import tosa_reference_model
import tosa_serializer as ts
from ethosu import regor

from ethosc.formats.payload import Payload, Slot
from ethosc.sim import Simulator

INT48 = "int48"
DTYPES = {
    "bool": ts.DType.BOOL,
    "int8": ts.DType.INT8,
    "int16": ts.DType.INT16,
    "int32": ts.DType.INT32,
    INT48: ts.DType.INT48,
}
PROPAGATE = ts.NanPropagationMode.PROPAGATE


@dataclass(frozen=True)
class System:
    product: str
    macs: int
    memory_mode: str
    optimise: str = "Performance"
    arena: int = 1 << 30

    def __str__(self) -> str:
        return f"{self.product}-{self.macs}-{self.memory_mode}-{self.optimise}"


U55_128 = System("U55", 128, "Shared_Sram")
U55_32 = System("U55", 32, "Shared_Sram")
U55_SMALLEST_ARENA = System("U55", 256, "Shared_Sram", "Size")
U65_512 = System("U65", 512, "Dedicated_Sram", arena=384 << 10)
U85_128 = System("U85", 128, "Shared_Sram")
U85_256 = System("U85", 256, "Dedicated_Sram", arena=16 << 10)
U85_SMALLEST_ARENA = System("U85", 512, "Shared_Sram", "Size")
U85_2048 = System("U85", 2048, "Dedicated_Sram", arena=384 << 10)
U85_SYSTEMS = [U85_128, U85_256, U85_SMALLEST_ARENA, System("U85", 1024, "Sram_Only"), U85_2048]
SYSTEMS = [
    U55_32,
    System("U55", 64, "Sram_Only"),
    U55_128,
    U55_SMALLEST_ARENA,
    System("U65", 256, "Dedicated_Sram", arena=16 << 10),
    U65_512,
    *U85_SYSTEMS,
]
_SYSTEM_CONFIGS = {
    "U55": "Ethos_U55_High_End_Embedded",
    "U65": "Ethos_U65_High_End",
    "U85": "Ethos_U85_SYS_DRAM_Mid",
}


def vela(model: bytes, system: System = U55_128, output: str = "Raw", cop_format: str = "COP1"):
    """Vela's result for a TOSA or TFLite model."""
    cores = 2 if (system.product, system.macs) == ("U65", 512) else 1
    config = (
        f"[architecture]\nmacs={system.macs // cores}\ncores={cores}\n"
        f"[vela]\nsystem_config_name={_SYSTEM_CONFIGS[system.product]}\n"
        f"memory_mode_name={system.memory_mode}\n"
    ) + (files("ethosu") / "config_files/Arm/vela.ini").read_text()
    options = (
        f"[compiler]\noutput_format={output}\nenable_db=true\ncop_format={cop_format}\n"
        f"[scheduler]\noptimize={system.optimise}\narena_size_limit={system.arena}\n"
    )
    kind = "TFLITE" if model[4:8] == b"TFL3" else "TOSA"
    return regor.compile(f"Ethos{system.product}", model, kind, config, options=options)


def payload_of(result) -> Payload:
    def slots(tensors):
        return tuple(Slot(tuple(t.shape), t.element_size, t.address, t.region) for t in tensors)

    return Payload(
        bytes(result.command_stream),
        bytes(result.read_only.data),
        result.scratch.size,
        slots(result.inputs),
        slots(result.outputs),
        result.scratch_fast.size,
    )


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]
    dtype: str


class Graph:
    """A TOSA graph under construction, with seeded random inputs and weights."""

    def __init__(self, seed: int = 0) -> None:
        self.random = np.random.default_rng(seed)
        self._writer = ts.TosaSerializer("", targetMajor=1, targetMinor=0, targetDraft=False)
        self._block = self._writer.currRegion.currBasicBlock
        self._inputs: list[tuple[Tensor, int, int]] = []
        self._count = 0

    def integers(self, shape, dtype, low=None, high=None) -> np.ndarray:
        limits = np.iinfo(dtype)
        low, high = limits.min if low is None else low, limits.max if high is None else high
        return self.random.integers(low, high, shape, dtype, endpoint=True)

    def input(self, shape, dtype="int8", low=None, high=None) -> Tensor:
        tensor = self._tensor(shape, dtype)
        self._block.addInput(tensor.name)
        self._inputs.append((tensor, low, high))
        return tensor

    def const(self, values, dtype) -> Tensor:
        array = np.atleast_1d(np.asarray(values, np.int64 if dtype == INT48 else dtype))
        name = self._name()
        self._writer.addConst(list(array.shape), DTYPES[dtype], array.ravel(), name)
        return Tensor(name, array.shape, dtype)

    def shape(self, values) -> Tensor:
        name = self._name()
        self._writer.addConst([len(values)], ts.DType.SHAPE, list(values), name)
        return Tensor(name, (len(values),), "shape")

    def op(self, name, inputs, *attributes, shape=None, dtype=None) -> Tensor:
        """By default the result has the inputs' broadcast shape and the first one's type."""
        if shape is None:
            shape = np.broadcast_shapes(*(tensor.shape for tensor in inputs))
        result = self._tensor(shape, dtype or inputs[0].dtype)
        code, attribute = getattr(ts.Op, name), ts.TosaSerializerAttribute()
        attribute.setAttribute(code, *attributes)
        self._writer.addOperator(code, [t.name for t in inputs], [result.name], attribute)
        return result

    def rescale(self, x, dtype, scale=1.0, zero_in=0, zero_out=0, rounding="SINGLE_ROUND"):
        """`scale` is a number, or one for each channel."""
        bits = 15 if x.dtype == INT48 else 31
        fraction, exponent = np.frexp(np.atleast_1d(scale))
        operands = [
            x,
            self.const(np.floor(fraction * 2**bits), "int16" if bits == 15 else "int32"),
            self.const(bits - exponent, "int8"),
            self.const(zero_in, x.dtype),
            self.const(zero_out, dtype),
        ]
        mode = getattr(ts.RoundingMode, rounding)
        attributes = (bits == 31, mode, np.ndim(scale) == 1, False, False)
        return self.op("RESCALE", operands, *attributes, shape=x.shape, dtype=dtype)

    def conv(self, x, channels, kernel, stride=(1, 1), pad=(0, 0, 0, 0), dilation=(1, 1), zero=0):
        """The accumulators of a convolution; a depthwise one if `channels` is None."""
        batch, height, width, depth = x.shape
        wide = INT48 if x.dtype == "int16" else "int32"
        size = (*kernel, depth, 1) if channels is None else (channels, *kernel, depth)
        operands = [
            x,
            self.const(self.random.normal(0, 35, size).round().clip(-127, 127), "int8"),
            self.const(self.integers(channels or depth, "int32", -5000, 5000), wide),
            self.const(zero, x.dtype),
            self.const(0, "int8"),
        ]
        reach = [(k - 1) * d + 1 for k, d in zip(kernel, dilation, strict=True)]
        shape = (batch, *_positions((height, width), reach, stride, pad), channels or depth)
        name = "DEPTHWISE_CONV2D" if channels is None else "CONV2D"
        attributes = (list(pad), list(stride), list(dilation), False, DTYPES[wide])
        return self.op(name, operands, *attributes, shape=shape, dtype=wide)

    def layer(self, x, channels, kernel, dtype=None, rounding="SINGLE_ROUND", **geometry):
        """A convolution, with per-channel scales that spread its results over `dtype`."""
        dtype = dtype or x.dtype
        sums = self.conv(x, channels, kernel, **geometry)
        taps = kernel[0] * kernel[1] * (x.shape[3] if channels else 1)
        widening = min(np.iinfo(dtype).max, 1 << 20) / np.iinfo(x.dtype).max
        scales = self.random.uniform(0.5, 1, sums.shape[3]) * widening / (26 * taps**0.5)
        return self.rescale(sums, dtype, scales, 0, 3 if dtype == "int8" else 0, rounding)

    def pool(self, name, x, kernel, stride=(1, 1), pad=(0, 0, 0, 0), zero=0):
        shape = (x.shape[0], *_positions(x.shape[1:3], kernel, stride, pad), x.shape[3])
        geometry = (list(kernel), list(stride), list(pad))
        if name == "MAX_POOL2D":
            return self.op(name, [x], *geometry, PROPAGATE, shape=shape)
        zeros = [self.const(zero, x.dtype), self.const(zero, x.dtype)]
        return self.op(name, [x, *zeros], *geometry, ts.DType.INT32, shape=shape)

    def mul(self, a, b, shift=0) -> Tensor:
        return self.op("MUL", [a, b, self.const(shift, "int8")], dtype="int32")

    def table(self, x, entries) -> Tensor:
        dtype = "int8" if x.dtype == "int8" else "int32"
        return self.op("TABLE", [x, self.const(entries, x.dtype)], shape=x.shape, dtype=dtype)

    def transpose(self, x, order) -> Tensor:
        return self.op("TRANSPOSE", [x], list(order), shape=[x.shape[axis] for axis in order])

    def finish(self, *outputs: Tensor) -> bytes:
        for tensor in outputs:
            self._block.addOutput(tensor.name)
        return bytes(self._writer.serialize())

    def sample(self) -> list[np.ndarray]:
        return [self.integers(t.shape, t.dtype, low, high) for t, low, high in self._inputs]

    def _name(self) -> str:
        self._count += 1
        return f"t{self._count}"

    def _tensor(self, shape, dtype) -> Tensor:
        tensor = Tensor(self._name(), tuple(map(int, shape)), dtype)
        self._block.addTensor(tensor.name, list(tensor.shape), DTYPES[dtype])
        return tensor


def _positions(size, reach, stride, pad) -> list[int]:
    return [(size[i] + pad[2 * i] + pad[2 * i + 1] - reach[i]) // stride[i] + 1 for i in (0, 1)]


def reference(tosa: bytes, inputs: list[np.ndarray]) -> list[np.ndarray]:
    outputs, status = tosa_reference_model.run(tosa, inputs)
    assert status == tosa_reference_model.GraphStatus.TOSA_VALID
    return outputs


def assert_exact(graph: Graph, *outputs: Tensor, systems=SYSTEMS) -> list[Simulator]:
    """On each system, Vela's command stream must give what the reference model gives."""
    tosa = graph.finish(*outputs)
    inputs = graph.sample()
    expected = reference(tosa, inputs)
    simulators = [Simulator(payload_of(vela(tosa, system))) for system in systems]
    for system, simulator in zip(systems, simulators, strict=True):
        for got, want in zip(simulator.run(inputs), expected, strict=True):
            np.testing.assert_array_equal(got.reshape(want.shape), want, err_msg=str(system))
    return simulators
