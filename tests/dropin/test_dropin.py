"""Scripts written for ExecuTorch's Arm backend, with only the two imports changed."""

import io

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from arm_script import SPEC, int8_quantizer, lowered, quantized, simulated, small_cnn
from executorch.exir import (
    EdgeCompileConfig,
    ExecutorchBackendConfig,
    to_edge,
    to_edge_transform_and_lower,
)
from executorch.extension.export_util.utils import save_pte_program
from torch import nn
from torchao.quantization.pt2e import move_exported_model_to_eval
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e, prepare_qat_pt2e
from witness import Fn, samples_for, sqnr

import ethosc
from ethosc import (
    EthosUCompileSpec,
    EthosUPartitioner,
    EthosUQuantizer,
    get_symmetric_a16w8_quantization_config,
    get_symmetric_quantization_config,
)
from ethosc.runtime import read_program


def test_the_script_that_started_the_project(tmp_path):
    model = Fn(lambda x: x.mean(dim=(1, 2), keepdim=True))
    torch.manual_seed(0)
    inputs, unseen = (torch.rand(1, 256, 400),), torch.rand(1, 256, 400) * 0.6
    spec = EthosUCompileSpec(
        target="ethos-u55-128",
        system_config="Ethos_U55_High_End_Embedded",
        memory_mode="Shared_Sram",
        extra_flags=["--output-format=raw", "--debug-force-regor"],
        config_ini="Arm/vela.ini",
    )
    quantizer = EthosUQuantizer(spec)
    quantizer.set_global(get_symmetric_quantization_config())
    quantizer.set_io(get_symmetric_quantization_config())
    prepared = prepare_pt2e(torch.export.export(model, inputs).module(), quantizer)
    prepared(*inputs)
    program = torch.export.export(convert_pt2e(prepared), inputs)
    torch.export.save(program, saved := io.BytesIO())
    edge = to_edge_transform_and_lower(
        torch.export.load(io.BytesIO(saved.getvalue())),
        partitioner=[EthosUPartitioner(spec)],
        compile_config=EdgeCompileConfig(_check_ir_validity=True),
    )
    assert edge.exported_program().module()(unseen) == pytest.approx(model(unseen), abs=0.003)
    manager = edge.to_executorch(config=ExecutorchBackendConfig(extract_delegate_segments=False))
    path = save_pte_program(manager, "mean", str(tmp_path))
    assert len(read_program(path).npu_calls) == 1
    assert ethosc.simulate(path, [unseen.numpy()])[0] == pytest.approx(model(unseen), abs=0.003)


def test_to_backend_says_what_to_call():
    edge = to_edge(quantized(nn.ReLU(), samples_for((1, 8)), int8_quantizer()))
    with pytest.raises(ethosc.Error, match="to_edge_transform_and_lower"):
        edge.to_backend(EthosUPartitioner(SPEC))


@pytest.mark.parametrize(
    ("make", "shapes"),
    [
        (small_cnn, [(1, 3, 12, 12)]),
        (lambda: Fn(lambda m, x: m(x)[0], nn.LSTM(6, 8, batch_first=True)), [(1, 3, 6)]),
        (lambda: nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), [(1, 5, 16)]),
        (lambda: nn.ConvTranspose1d(4, 6, 4, 2, groups=2), [(1, 4, 9)]),
        (
            lambda: Fn(lambda q: F.scaled_dot_product_attention(q, q, q, is_causal=True)),
            [(1, 2, 6, 8)],
        ),
        (lambda: Fn(lambda a, b: F.normalize(a) / (b.abs() + 0.1)), [(2, 16), (2, 16)]),
    ],
)
def test_whole_models_are_one_delegate(make, shapes):
    samples = samples_for(*shapes)
    model = make().eval()
    edge, report = lowered(quantized(model, samples, int8_quantizer()))
    assert report.fully_delegated
    assert sqnr(model(*samples[0]), simulated(edge, samples[0])[0]) > 25


def test_a_module_set_to_none_stays_in_float_and_is_named():
    quantizer = int8_quantizer().set_module_name("1", None).set_module_type(nn.Hardswish, None)
    program = quantized(small_cnn(), samples_for((1, 3, 12, 12)), quantizer)
    with pytest.warns(UserWarning, match="leave it in float"):
        _, report = lowered(program)
    assert [(x.place.op, x.place.module) for x in report.fallbacks] == [
        ("conv2d", "1"),
        ("hardswish", "2"),
    ]
    assert report.delegates == 2


def test_int16_for_the_whole_model_and_by_module():
    model, samples = small_cnn(), samples_for((1, 3, 12, 12))
    wide = get_symmetric_a16w8_quantization_config()
    _, whole = lowered(quantized(model, samples, EthosUQuantizer(SPEC).set_global(wide)))
    _, mixed = lowered(quantized(model, samples, int8_quantizer().set_module_type(nn.Linear, wide)))
    assert whole.fully_delegated
    assert mixed.fully_delegated
    assert [port.dtype for port in (*whole.inputs, *whole.outputs)] == ["int16", "int16"]
    assert [port.dtype for port in (*mixed.inputs, *mixed.outputs)] == ["int8", "int16"]


def test_executorchs_integer_io_passes_leave_nothing_on_the_cpu():
    from executorch.exir.passes.quantize_io_pass import QuantizeInputs, QuantizeOutputs

    edge, _ = lowered(quantized(small_cnn(), samples_for((1, 3, 12, 12)), int8_quantizer()))
    edge = edge.transform([QuantizeInputs(edge, [0]), QuantizeOutputs(edge, [0])])
    assert read_program(edge.to_executorch().buffer).cpu_operators == []


def test_keyword_arguments_and_nested_outputs_keep_their_structure():
    class Nested(nn.Module):
        def forward(self, x, *, y):
            return {"sum": x + y, "parts": (x.tanh(), y.sigmoid())}

    (x, y), *_ = samples_for((1, 8), (1, 8))
    prepared = prepare_pt2e(
        torch.export.export(Nested(), (x,), {"y": y}).module(), int8_quantizer()
    )
    prepared(x, y=y)
    edge, _ = lowered(torch.export.export(convert_pt2e(prepared), (x,), {"y": y}))
    result = edge.exported_program().module()(x, y=y)
    assert sqnr(x + y, result["sum"]) > 30
    assert sqnr(y.sigmoid(), result["parts"][1]) > 30


def test_flags_for_vela_are_kept_or_refused(tmp_path):
    spec = EthosUCompileSpec("ethos-u55-64", extra_flags=["--optimise Size", "--verbose-all"])
    spec.dump_intermediate_artifacts_to(tmp_path)
    lowered(quantized(small_cnn(), samples_for((1, 3, 12, 12)), int8_quantizer()), spec)
    assert "--optimise=Size" in (tmp_path / "delegate0.vela-flags.txt").read_text().split()
    with pytest.raises(ethosc.Error, match="--separate-io-regions"):
        EthosUCompileSpec("ethos-u55-64", extra_flags=["--separate-io-regions"])


class Gained(nn.Module):
    def __init__(self):
        super().__init__()
        self.cnn, self.gain = small_cnn(), nn.Parameter(torch.ones(5))
        self.norm = nn.LayerNorm(5)

    def forward(self, x):
        return self.norm(self.cnn(x)) * self.gain


def test_qat_trains_every_parameter_at_any_batch_size_and_compiles_what_it_learned():
    model, (sample,) = Gained().train(), samples_for((1, 3, 12, 12), count=1)
    names = {name for name, _ in model.named_parameters()}
    exported = torch.export.export(model, (sample[0].repeat(2, 1, 1, 1),))
    prepared = prepare_qat_pt2e(exported.module(check_guards=False), int8_quantizer(is_qat=True))
    before = {name: p.detach().clone() for name, p in prepared.named_parameters()}
    optimizer = torch.optim.Adam(prepared.parameters(), 0.01)
    for _ in range(5):
        optimizer.zero_grad()
        (prepared(torch.randn(8, 3, 12, 12)) - torch.arange(5.0)).square().mean().backward()
        optimizer.step()
    assert {
        name for name, p in prepared.named_parameters() if not torch.equal(p, before[name])
    } == names
    trained = move_exported_model_to_eval(convert_pt2e(prepared))
    program = torch.export.export(trained, sample)
    result = ethosc.compile(program)
    assert result.report.fully_delegated
    assert result.report.weight_trade is None
    (actual,) = ethosc.simulate(result.pte, [sample[0].numpy()])
    assert (
        np.abs(actual - trained(*sample).detach().numpy()).max()
        <= 2.01 * result.report.outputs[0].scale
    )


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (small_cnn, (1, 3, 12, 12)),
        (
            lambda: nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16), nn.GELU(), nn.Softmax(-1)),
            (1, 4, 16),
        ),
        (lambda: Fn(lambda x: (x.mean(1), x.permute(0, 2, 1).sigmoid())), (1, 6, 10)),
    ],
)
def test_programs_from_the_stock_quantizer_go_through_both_doors(make, shape):
    from executorch.backends.arm import ethosu, quantizer

    stock = quantizer.EthosUQuantizer(ethosu.EthosUCompileSpec("ethos-u55-128"))
    stock.set_global(quantizer.get_symmetric_quantization_config())
    samples = samples_for(shape)
    program = quantized(make().eval(), samples, stock)
    wanted = torch.utils._pytree.tree_leaves(program.module()(*samples[0]))
    edge, report = lowered(program)
    result = ethosc.compile(program)
    assert report.fully_delegated
    assert result.report.fully_delegated
    for outputs in (
        simulated(edge, samples[0]),
        ethosc.simulate(result.pte, [samples[0][0].numpy()]),
    ):
        assert min(map(sqnr, wanted, outputs)) > 30


def test_stock_config_objects_are_accepted():
    from executorch.backends.arm import quantizer

    ours = EthosUQuantizer(SPEC).set_global(quantizer.get_symmetric_quantization_config())
    samples = [(x * 1e-4,) for (x,) in samples_for((1, 64, 100))]
    edge, _ = lowered(quantized(Fn(lambda x: x.mean(1)), samples, ours))
    assert sqnr(samples[0][0].mean(1), simulated(edge, samples[0])[0]) > 30


def test_optimise_size_keeps_the_smallest_trial():
    layers = (
        nn.Conv2d(3, 16, 3, 1, 1),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, 1, 1),
        nn.Conv2d(32, 8, 3, 2),
    )
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1))
    program = quantized(model, samples_for((1, 3, 48, 48)), int8_quantizer())
    small = EthosUCompileSpec("ethos-u55-128", extra_flags=["--optimise Size"])
    assert lowered(program, small)[1].sram_bytes < lowered(program)[1].sram_bytes / 2
