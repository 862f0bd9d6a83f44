"""Reading and running .pte files, against stock ExecuTorch's compiler, packer and runtime."""

from dataclasses import replace

import executorch.kernels.quantized  # noqa: F401 (registers the out variants)
import numpy as np
import pytest
import torch
from executorch.backends.arm.arm_vela import vela_compile
from executorch.backends.arm.ethosu import EthosUCompileSpec, EthosUPartitioner
from executorch.backends.arm.quantizer import EthosUQuantizer, get_symmetric_quantization_config
from executorch.exir import EdgeCompileConfig, to_edge, to_edge_transform_and_lower
from executorch.exir.backend.operator_support import DontPartition
from executorch.exir.dialects._ops import ops
from executorch.exir.passes.quantize_io_pass import QuantizeInputs, QuantizeOutputs
from executorch.runtime import Runtime
from sample_files import HOSTILE_NAME, logical, sample, sample_pte
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from tosa_graphs import payload_of, vela

from ethosc.errors import InputError
from ethosc.formats import blob
from ethosc.runtime import LoadedModel, read_program, simulate

UNCHECKED = EdgeCompileConfig(_check_ir_validity=False)


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def on_cpu(module, x):
    exported = torch.export.export(module, (x,))
    return to_edge(exported, compile_config=UNCHECKED).to_executorch().buffer


def stock_flow(module, x, checks=()):
    """The quantized module, and its lowered edge program."""
    spec = EthosUCompileSpec("ethos-u55-128")
    quantizer = EthosUQuantizer(spec).set_global(get_symmetric_quantization_config())
    graph = torch.export.export(module.eval(), (x,)).module(check_guards=False)
    prepared = prepare_pt2e(graph, quantizer)
    prepared(x)
    quantized = convert_pt2e(prepared)
    exported = torch.export.export(quantized, (x,))
    partitioners = [EthosUPartitioner(spec, list(checks))]
    edge = to_edge_transform_and_lower(exported, partitioner=partitioners, compile_config=UNCHECKED)
    return quantized, edge


def assert_within_a_level(model, x, expected):
    """The quantized module computes in floats, so it may round the other way."""
    (got,) = model.run([x.numpy()])
    port = model.program.outputs[0].port
    if got.dtype == np.int8:
        got = (got.astype(np.float32) - port.zero_point) * port.scale
    np.testing.assert_allclose(got, expected.detach().numpy(), atol=1.01 * port.scale)


def test_pack_equals_the_stock_packer():
    tosa = sample().tosa
    flags = [
        "--accelerator-config=ethos-u55-128",
        "--config=Arm/vela.ini",
        "--system-config=Ethos_U55_High_End_Embedded",
        "--memory-mode=Shared_Sram",
        "--output-format=raw",
    ]
    stock = vela_compile(tosa, flags)
    stock = getattr(stock, "processed_bytes", stock)
    payload = payload_of(vela(tosa))
    assert blob.pack(payload) == stock
    assert blob.unpack(stock) == replace(payload, fast_scratch_size=None)


@pytest.mark.parametrize("integer_io", [False, True])
def test_a_stock_channels_last_model(integer_io):
    torch.manual_seed(0)
    x = torch.randn(1, 3, 6, 8).to(memory_format=torch.channels_last)
    quantized, edge = stock_flow(torch.nn.Conv2d(3, 5, 3), x)
    if integer_io:
        edge = edge.transform([QuantizeInputs(edge, [0]), QuantizeOutputs(edge, [0])])
    model = LoadedModel(edge.to_executorch().buffer)
    (endpoint,) = model.program.inputs
    assert endpoint.tensor.dtype == (np.int8 if integer_io else np.float32)
    assert (endpoint.port.dtype, endpoint.port.layout) == ("int8", "channels_last")
    assert_within_a_level(model, x, quantized(x))


def test_two_stock_delegates_around_a_cpu_operator():
    torch.manual_seed(0)
    x = torch.randn(1, 4, 6, 8)
    pool = torch.nn.MaxPool2d(2)
    module = torch.nn.Sequential(torch.nn.ReLU(), Function(lambda x: x.permute(0, 1, 3, 2)), pool)
    quantized, edge = stock_flow(module, x, [DontPartition(ops.edge.aten.permute_copy.default)])
    model = LoadedModel(edge.to_executorch().buffer)
    assert len(model.program.npu_calls) == 2
    assert_within_a_level(model, x, quantized(x))


def test_cpu_kernels_equal_the_executorch_runtime():
    def function(x):
        arguments = (0.1, 3, -100, 127, torch.int8)
        levels = torch.ops.quantized_decomposed.quantize_per_tensor(x, *arguments)
        real = torch.ops.quantized_decomposed.dequantize_per_tensor(levels, *arguments)
        wide = levels.view(2, 1, -1).to(torch.int64).permute(2, 0, 1)
        return real.view(-1), wide, levels.to(torch.bool).unsqueeze(0)

    # Every value lies as close to a tie as a float32 can.
    x = ((torch.arange(-150, 150) + 0.5) * 0.1).reshape(2, 10, 15)
    pte = on_cpu(Function(function), x)
    expected = Runtime.get().load_program(pte).load_method("forward").execute([x])
    for got, want in zip(simulate(pte, [x.numpy()]), expected, strict=True):
        np.testing.assert_array_equal(got, want.numpy(), strict=True)


def test_constants_and_state():
    class Delay(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("state", torch.zeros(3))
            self.register_buffer("constant", torch.tensor([7.0, 8.0]))

        def forward(self, x):
            previous = self.state.to(torch.float64)
            self.state.copy_(x)
            return previous, self.constant.to(torch.int32)

    model = LoadedModel(on_cpu(Delay(), torch.ones(3)))
    model.run([np.array([1.0, 2.0, 3.0])])
    assert [each.tolist() for each in model.run([np.zeros(3)])] == [[1, 2, 3], [7, 8]]


def test_unknown_cpu_operators_are_named():
    pte = on_cpu(Function(lambda x: x.sin().cos()), torch.ones(3))
    assert read_program(pte).cpu_operators == ["aten::cos", "aten::sin"]
    with pytest.raises(InputError, match=r"operators: 'mine::cos'$"):
        LoadedModel(pte.replace(b"aten::cos", b"mine::cos"))


@pytest.mark.parametrize("in_segments", [False, True])
def test_the_pte_and_the_tflite_agree(in_segments):
    model = sample()
    random = np.random.default_rng(0)
    inputs = [random.normal(size=(1, 3, 6, 4)), random.normal(size=5)]
    results = simulate(sample_pte(in_segments), inputs)
    for got, want in zip(results, simulate(model.tflite, inputs), strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


def test_stored_integers_pass_through_a_float_input():
    model = sample()
    _, sums = simulate(sample_pte(), logical(model.inputs, model.metadata.inputs))
    np.testing.assert_array_equal(sums.ravel(), model.outputs[1].ravel())


def test_ports_are_traced_through_the_cpu_steps():
    program, metadata = read_program(sample_pte()), sample().metadata
    assert [each.port for each in program.inputs] == list(metadata.inputs)
    assert [each.port for each in program.outputs] == list(metadata.outputs)
    assert program.inputs[1].port.name == HOSTILE_NAME


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"element_size": 2}, "72 integers of 16 bits"),
        ({"region": 4}, "not in the scratch region"),
    ],
)
def test_a_delegate_that_the_device_would_bind_wrongly(change, message):
    payload = sample().payload
    wrong = replace(payload, inputs=(replace(payload.inputs[0], **change), payload.inputs[1]))
    with pytest.raises(InputError, match=message):
        LoadedModel(sample_pte().replace(blob.pack(payload), blob.pack(wrong)))
