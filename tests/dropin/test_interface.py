"""The public interface of ExecuTorch's Arm classes: each call works, warns, or is refused."""

import inspect
import warnings

import numpy as np
import pytest
import torch
from arm_script import SPEC, int8_quantizer, lowered, quantized, simulated, small_cnn
from executorch.backends.arm import ethosu, quantizer
from executorch.backends.arm.common import pipeline_config
from executorch.backends.arm.quantizer import arm_quantizer
from executorch.backends.cortex_m.quantizer import node_finders
from executorch.exir.passes.quantize_io_pass import QuantizeInputs, QuantizeOutputs
from torch import nn
from torchao.quantization.pt2e.quantizer import QuantizationAnnotation, Quantizer
from witness import Fn, samples_for, sqnr

import ethosc
from ethosc.runtime import read_program

INT16 = ethosc.get_symmetric_a16w8_quantization_config()
SAMPLES = samples_for((1, 3, 12, 12))
aten = torch.ops.aten


def parameters(function):
    """Each by its place. ethosc's defaults for a floor under scales are its own."""
    found = inspect.signature(function).parameters.values()
    return [(x.name, x.kind, None if x.name.startswith("eps") else x.default) for x in found]


def lacking(stock, ours):
    """Ours may have more parameters, after those of an older release."""
    wanted = parameters(stock)
    return wanted if wanted != parameters(ours)[: len(wanted)] else []


@pytest.mark.parametrize(
    ("stock", "ours"),
    [
        (ethosu.EthosUCompileSpec, ethosc.EthosUCompileSpec),
        (ethosu.EthosUPartitioner, ethosc.EthosUPartitioner),
        (quantizer.EthosUQuantizer, ethosc.EthosUQuantizer),
    ],
)
def test_every_public_method_and_parameter_of_the_installed_classes_is_there(stock, ours):
    instance = ours("ethos-u55-128" if ours is ethosc.EthosUCompileSpec else SPEC)
    public = [name for name in dir(stock) if not name.startswith("_")]
    assert len(public) > 4
    assert [name for name in public if not hasattr(instance, name)] == []
    methods = [name for name in public if inspect.isfunction(getattr(stock, name))]
    gaps = {name: lacking(getattr(stock, name), getattr(ours, name)) for name in methods}
    assert {name: gap for name, gap in gaps.items() if gap} == {}
    names = [name for name, *_ in parameters(stock)]
    assert [name for name, *_ in parameters(ours)][: len(names)] == names


def test_no_setting_of_the_installed_spec_is_inherited_unawares():
    """The spec inherits its methods, so a new one would be accepted and then ignored."""
    handled = {
        "dump_debug_info",
        "dump_intermediate_artifacts_to",
        "set_delegate_mutable_buffers",
        "set_pass_pipeline_config",
    }
    members = inspect.getmembers(ethosu.EthosUCompileSpec, inspect.isfunction)
    assert {name for name, _ in members if not name.startswith("_")} <= handled


def test_every_config_helper_for_ethos_u_is_there():
    names = [x for x in dir(arm_quantizer) if x.startswith("get_") and x.endswith("_config")]
    helpers = [name for name in names if "vgf" not in name]
    assert len(helpers) >= 4
    for name in helpers:
        assert lacking(getattr(arm_quantizer, name), getattr(ethosc, name)) == []
        assert isinstance(getattr(ethosc, name)(), quantizer.QuantizationConfig)


@pytest.mark.parametrize(
    ("method", "argument"),
    [
        ("dump_debug_info", ethosu.EthosUCompileSpec.DebugMode.JSON),
        ("set_delegate_mutable_buffers", True),
        (
            "set_pass_pipeline_config",
            pipeline_config.ArmPassPipelineConfig(
                quantize_inf=pipeline_config.QuantizeInfConfig(-9.0, 9.0)
            ),
        ),
    ],
)
def test_a_setting_with_no_meaning_here_says_so(method, argument):
    if not hasattr(ethosu.EthosUCompileSpec, method):
        pytest.skip("this ExecuTorch has no such setting")
    spec = ethosc.EthosUCompileSpec("ethos-u85-256")
    with warnings.catch_warnings(action="error"):
        ethosc.EthosUPartitioner(spec)
    getattr(spec, method)(argument)
    with pytest.warns(UserWarning, match=f"{method} has no effect"):
        ethosc.EthosUPartitioner(spec)


def test_other_calls_with_no_meaning_say_so():
    with pytest.warns(UserWarning, match="register_custom_partition_op has no effect"):
        ethosc.EthosUPartitioner(SPEC).register_custom_partition_op(aten.sort.default)
    with pytest.warns(UserWarning, match="eps=0.5 has no effect"):
        int8_quantizer(eps=0.5)
    with pytest.warns(UserWarning, match="no such node"):
        quantized(nn.ReLU(), SAMPLES, int8_quantizer().set_node_name("absent", INT16))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"external_block_placements": ethosu.VelaExternalBlockPlacements("flash")}, "external"),
        ({"memory_mode": "Sram_Only", "extra_flags": ["--memory-mode=Shared_Sram"]}, "both as"),
        ({"extra_flags": ["--config=absent.ini"]}, "absent.ini"),
        ({"extra_flags": ["--no-such-flag"]}, "--no-such-flag"),
    ],
)
def test_a_spec_that_cannot_be_kept_is_refused(options, message):
    with pytest.raises(ethosc.Error, match=message):
        ethosc.EthosUCompileSpec("ethos-u55-128", **options)


def test_a_config_file_among_the_flags_adds_to_arms(tmp_path):
    ini = tmp_path / "my board.ini"
    ini.write_text(
        "[System_Config.Board]\ncore_clock=123e6\naxi0_port=Sram\naxi1_port=OffChipFlash\n"
    )
    flags = ["--config", str(ini), "--system-config=Board"]
    spec = ethosc.EthosUCompileSpec("ethos-u55-128", extra_flags=flags)
    system = lowered(quantized(nn.ReLU(), SAMPLES, int8_quantizer()), spec)[1].system
    assert (system.clock_hz, system.memory_mode) == (123e6, "Shared_Sram")


def test_the_linux_drivers_flags_reach_the_file():
    flags = ["--separate-io-regions", "--cop-format=COP2"]
    spec, model = ethosc.EthosUCompileSpec("ethos-u65-256", extra_flags=flags), small_cnn()
    edge, _ = lowered(quantized(model, SAMPLES, int8_quantizer()), spec)
    payload = read_program(edge.to_executorch().buffer).npu_calls[0].payload
    assert payload.commands[:4] == b"COP2"
    assert (payload.inputs[0].region, payload.outputs[0].region) == (3, 4)
    assert sqnr(model(*SAMPLES[0]), simulated(edge, SAMPLES[0])[0]) > 25


def test_specs_and_configs_serve_both_sides():
    model, stock_spec = small_cnn(), ethosu.EthosUCompileSpec("ethos-u85-128")
    stock = quantizer.EthosUQuantizer(SPEC).set_global(ethosc.get_symmetric_quantization_config())
    edge, report = lowered(quantized(model, SAMPLES, stock), stock_spec)
    assert (report.system.chip, report.system.memory_mode) == ("ethos-u85-128", "Sram_Only")
    assert sqnr(model(*SAMPLES[0]), simulated(edge, SAMPLES[0])[0]) > 25


def test_scratch_outside_sram_is_held_to_max_scratch_size():
    program = quantized(nn.Tanh(), samples_for((1, 40_000)), int8_quantizer())
    with pytest.raises(ethosc.Error, match="max_scratch_size"):
        lowered(program, ethosc.EthosUCompileSpec("ethos-u65-256", max_scratch_size=30_000))


def rounded_to(program):
    """The types that a two-layer model's input, hidden values and output are rounded to."""
    quantize = torch.ops.quantized_decomposed.quantize_per_tensor.default
    nodes = program.graph.find_nodes(op="call_function", target=quantize)
    return [str(node.args[-1]).removeprefix("torch.int") for node in nodes]


class WidensInputs(Quantizer):
    def annotate(self, model):
        for node in model.graph.find_nodes(op="placeholder"):
            annotation = QuantizationAnnotation(output_qspec=INT16.input_activation)
            node.meta["quantization_annotation"] = annotation

    def validate(self, model):
        pass


def by_attribute(quantizer):
    quantizer.module_name_config["1"] = INT16


@pytest.mark.parametrize(
    ("choose", "types"),
    [
        (lambda q: q.set_node_name("linear_1", INT16), "8 16 16"),
        (lambda q: q.set_node_name(["linear"], INT16), "16 16 8"),
        (lambda q: q.set_node_name("linear_1", None), "8 8"),
        (lambda q: q.set_node_target(aten.linear.default, INT16), "16 16 16"),
        (
            lambda q: q.set_node_target(aten.linear.default, INT16).set_module_name("1", None),
            "16 16",
        ),
        (lambda q: q.set_module_name("1", None).set_node_name("linear_1", INT16), "8 16 16"),
        (lambda q: q.set_node_finder(INT16, node_finders.InputNodeFinder()), "16 8 8"),
        (lambda q: q.set_node_finder(INT16, node_finders.OutputNodeFinder()), "8 8 16"),
        (lambda q: q.add_quantizer(WidensInputs()), "16 8 8"),
        (by_attribute, "8 16 16"),
    ],
)
def test_each_selector_changes_just_its_part(choose, types):
    choose(chosen := int8_quantizer())
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 4))
    assert rounded_to(quantized(model, samples_for((1, 8)), chosen)) == types.split()


def test_four_bit_weights_have_fifteen_levels():
    config = ethosc.get_symmetric_a8w4_quantization_config(is_qat=False)
    program = quantized(nn.Linear(64, 8), samples_for((1, 64)), int8_quantizer().set_global(config))
    (weights,) = (x for x in program.state_dict.values() if x.dtype == torch.int8)
    assert weights.unique().tolist() == list(range(-7, 8))


@pytest.mark.parametrize("kind", [ethosc.EthosUQuantizer, quantizer.EthosUQuantizer])
def test_uint8_ports_take_and_give_bytes_with_nothing_on_the_cpu(kind):
    chosen = kind(SPEC).set_global(ethosc.get_symmetric_quantization_config())
    chosen.set_io(ethosc.get_uint8_io_quantization_config())
    model = Fn(lambda m, x: m(x).flatten(1), nn.Conv2d(3, 4, 3))
    samples = [(x.contiguous(memory_format=torch.channels_last),) for (x,) in SAMPLES]
    edge, report = lowered(quantized(model, samples, chosen))
    (given,), (made,) = report.inputs, report.outputs
    assert (given.dtype, given.layout, made.dtype) == ("uint8", "channels_last", "uint8")
    (x,), wanted = samples[0], model(*samples[0])
    assert sqnr(wanted, edge.exported_program().module()(x)) > 30

    pte = edge.transform([QuantizeInputs(edge, [0]), QuantizeOutputs(edge, [0])]).to_executorch()
    assert read_program(pte.buffer).cpu_operators == []
    pixels = (x / given.scale + given.zero_point).round().clamp(0, 255).to(torch.uint8)
    (levels,) = ethosc.simulate(pte.buffer, [pixels.numpy()])
    assert levels.dtype == np.uint8
    assert sqnr(wanted, (levels.astype(int) - made.zero_point) * made.scale) > 30
