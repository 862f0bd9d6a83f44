"""One small network in every container, made without torch and without the compiler."""

import functools
from dataclasses import dataclass

import numpy as np
from tosa_graphs import U55_128, Graph, payload_of, reference, vela

from ethosc.export import tflite as tflite_writer
from ethosc.formats.metadata import Metadata, Port
from ethosc.formats.payload import Payload

HOSTILE_NAME = '</script><b>"*/[red]\x1b[2J??/\n'


@dataclass(frozen=True)
class Sample:
    tosa: bytes
    payload: Payload
    metadata: Metadata
    inputs: list[np.ndarray]
    """As stored, like the outputs."""
    outputs: list[np.ndarray]

    @property
    def tflite(self) -> bytes:
        return tflite_writer.write(self.payload, self.metadata)


@functools.cache
def sample(system=U55_128) -> Sample:
    """A channels-last image and a bias go in; a feature map and its channel sums come out."""
    g = Graph()
    image, bias = g.input((1, 6, 4, 3)), g.input((1, 1, 1, 5), "int16")
    features = g.layer(image, 5, (3, 3), pad=(1, 1, 1, 1), zero=-3)
    features = g.table(g.pool("MAX_POOL2D", features, (2, 2), (2, 2)), g.integers(256, "int8"))
    shifted = g.op("ADD", [g.rescale(features, "int32"), g.rescale(bias, "int32")])
    tosa = g.finish(features, g.op("REDUCE_SUM", [shifted], 3, shape=(1, 3, 2, 1)))
    payload = payload_of(vela(tosa, system))
    metadata = Metadata(
        f"ethos-{system.product.lower()}-{system.macs}",
        "a system",
        system.memory_mode,
        payload.fast_scratch_size,
        (
            Port("image", (1, 3, 6, 4), "int8", (0, 2, 3, 1), 0.02, -3),
            Port(HOSTILE_NAME, (5,), "int16", (0,), 0.001),
        ),
        (
            Port("features", (1, 5, 3, 2), "int8", (0, 2, 3, 1), 0.125, 3),
            Port("sums", (3, 2), "int32", (0, 1)),
        ),
    )
    inputs = g.sample()
    return Sample(tosa, payload, metadata, inputs, reference(tosa, inputs))


def logical(arrays, ports):
    """Stored arrays in PyTorch's shape."""
    return [
        array.reshape(port.stored_shape).transpose(np.argsort(port.dim_order))
        for array, port in zip(arrays, ports, strict=True)
    ]


@functools.cache
def sample_pte(in_segments: bool = True) -> bytes:
    """The sample with a float image and float features, written by ExecuTorch's serializer."""
    from executorch.exir import schema as s
    from executorch.exir._serialize._program import PTEFile, serialize_pte_binary

    from ethosc.formats import blob

    model = sample()
    types = {"int8": s.ScalarType.CHAR, "int16": s.ScalarType.SHORT, "int32": s.ScalarType.INT}
    values = []

    def add(value):
        values.append(s.EValue(value))
        return len(values) - 1

    def tensor(port, kind=None):
        place = s.AllocationDetails(1, 512 * len(values), 0)
        layout = (list(port.shape), list(port.dim_order))
        static = s.TensorShapeDynamism.STATIC
        return add(s.Tensor(kind or types[port.dtype], 0, *layout, False, 0, 0, place, static))

    def conversion(operator, source, port, result):
        numbers = [s.Double(port.scale), *map(s.Int, (port.zero_point, -128, 127, 1))]
        return s.Instruction(s.KernelCall(operator, [source, *map(add, numbers), result, result]))

    ports = [*model.metadata.inputs, *model.metadata.outputs]
    stored = [tensor(port) for port in ports]
    image, features = (tensor(port, s.ScalarType.FLOAT) for port in ports[::2])
    steps = [
        conversion(0, image, ports[0], stored[0]),
        s.Instruction(s.DelegateCall(0, stored)),
        conversion(1, stored[2], ports[2], features),
    ]
    inputs, outputs = [image, stored[1]], [features, stored[3]]
    operators = [
        s.Operator(f"quantized_decomposed::{name}_per_tensor", "out")
        for name in ("quantize", "dequantize")
    ]
    delegate = s.BackendDelegate(
        blob.BACKEND_ID,
        s.BackendDelegateDataReference(s.DataLocation.INLINE, 0),
        [s.CompileSpec("ethosc", model.metadata.to_bytes())],
    )
    chain, containers = s.Chain(inputs, outputs, steps, None), s.ContainerMetadata("", "")
    plan = s.ExecutionPlan(
        "forward", containers, values, inputs, outputs, [chain], operators, [delegate], [0, 4096]
    )
    data = [s.BackendDelegateInlineData(blob.pack(model.payload))]
    program = s.Program(0, [plan], [], data, [], s.SubsegmentOffsets(0, []))
    return bytes(serialize_pte_binary(PTEFile(program), extract_delegate_segments=in_segments))
