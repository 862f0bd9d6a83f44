"""A model's own state, through every door and in both files. PyTorch's eager run is the witness."""

import copy

import numpy as np
import pytest
import torch
from executorch.exir import to_edge_transform_and_lower
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from witness import Fn, sqnr

import ethosc
from ethosc.runtime import LoadedModel, read_program


class Stateful(nn.Module):
    def __init__(self, step, **buffers):
        super().__init__()
        torch.manual_seed(0)
        self.step, self.layer, self.plain = step, nn.Linear(8, 8), [torch.ones(2, 8)]
        for name, value in buffers.items():
            self.register_buffer(name, value)
        self.eval().requires_grad_(False)

    def forward(self, x):
        return self.step(self, x)


def window(self, x):
    self.past.copy_(torch.cat([self.past[1:], x]))
    return self.layer(self.past).sum(0)


def assigned(self, x):
    self.mean = 0.7 * self.mean + self.layer(x)
    return self.mean


def delay_line(self, x):
    result = self.layer(self.older)
    self.older.copy_(self.old)
    self.old.copy_(x)
    return result


def lifted_constant(self, x):
    self.plain[0][1:].mul_(0.5).add_(x)
    return self.layer(self.plain[0])


MODELS = {
    "window": lambda: Stateful(window, past=torch.full((3, 8), 2.0)),
    "assigned": lambda: Stateful(assigned, mean=torch.ones(1, 8)),
    "delay_line": lambda: Stateful(delay_line, old=torch.ones(1, 8), older=-torch.ones(1, 8)),
    "lifted_constant": lambda: Stateful(lifted_constant),
}
STEPS = list(torch.rand(60, 1, 8, generator=torch.Generator().manual_seed(0)) * 4 - 2)
CALIBRATION, UNSEEN = STEPS[:48], STEPS[48:]


def played(model, steps):
    model = copy.deepcopy(model)
    return torch.stack([model(x).clone() for x in steps])


def simulated(loaded, steps):
    return np.stack([loaded.run([x.numpy()])[0] for x in steps])


@pytest.mark.parametrize("name", MODELS)
def test_state_starts_from_the_module_and_carries_over(name):
    model = MODELS[name]()
    wanted = played(model, UNSEEN)
    result = ethosc.compile(model, CALIBRATION)
    assert torch.equal(played(model, UNSEEN), wanted)
    assert result.report.fully_delegated
    for file in result.pte, result.tflite:
        loaded = LoadedModel(file)
        actual = simulated(loaded, UNSEEN)
        assert min(sqnr(wanted, actual), sqnr(wanted[0], actual[0])) > 28
        loaded.reset()
        np.testing.assert_array_equal(simulated(loaded, UNSEEN), actual)
    for compiled in result, result.pte, result.tflite:
        measured = ethosc.validate(model, compiled, UNSEEN).errors[0].sqnr_db
        assert measured == pytest.approx(sqnr(wanted, actual), abs=0.1)


def test_a_pte_keeps_state_as_integers_and_shows_none_of_it():
    program = read_program(ethosc.compile(MODELS["window"](), CALIBRATION, io="int8").pte)
    assert (len(program.inputs), len(program.outputs)) == (1, 1)
    assert program.cpu_operators == ["aten::copy_"]


@pytest.mark.parametrize("name", MODELS)
def test_the_drop_in_classes_keep_state(name):
    model, spec = MODELS[name](), ethosc.EthosUCompileSpec("ethos-u55-128")
    wanted = played(model, UNSEEN)
    quantizer = ethosc.EthosUQuantizer(spec).set_global(ethosc.get_symmetric_quantization_config())
    prepared = prepare_pt2e(torch.export.export(model, (STEPS[0],)).module(), quantizer)
    for x in CALIBRATION:
        prepared(x)
    program = torch.export.export(convert_pt2e(prepared), (STEPS[0],))
    partitioner = ethosc.EthosUPartitioner(spec)
    edge = to_edge_transform_and_lower(program, partitioner=[partitioner])
    assert partitioner.reports[0].fully_delegated
    actual = simulated(LoadedModel(edge.to_executorch().buffer), UNSEEN)
    assert min(sqnr(wanted, actual), sqnr(wanted[0], actual[0])) > 28
    assert torch.equal(played(model, UNSEEN), wanted)


def test_one_value_may_be_written_to_two_buffers():
    def twins(self, x):
        result = self.layer(self.first) - self.second
        self.first.copy_(x)
        self.second.copy_(x)
        return result

    model = Stateful(twins, first=torch.ones(1, 8), second=-torch.ones(1, 8))
    actual = simulated(LoadedModel(ethosc.compile(model, CALIBRATION).pte), UNSEEN)
    assert sqnr(played(model, UNSEEN), actual) > 28


def slow_mean(self, x):
    self.mean.mul_(0.99).add_(x / 8 + 0.5, alpha=0.01)
    return self.layer(self.mean)


def test_the_summary_shows_drift_and_the_default_widens_the_state():
    torch.manual_seed(0)
    model, frames = Stateful(slow_mean, mean=torch.ones(1, 8)), list(torch.randn(600, 1, 8))
    with pytest.warns(UserWarning, match="poor|lost"):
        narrow = ethosc.compile(model, frames[:100], precision="int8")
    wide = ethosc.compile(model, frames[:100], io="int8")
    for result in narrow, wide:
        measured = ethosc.validate(model, result, frames[100:]).errors[0].sqnr_db
        assert result.report.errors[0].sqnr_db == pytest.approx(measured, abs=3)
    assert measured > 20
    assert [port.dtype for port in wide.report.inputs] == ["int8", "int16"]


def test_validation_can_feed_the_callers_state_back():
    class Average(nn.Module):
        def forward(self, x, mean):
            return 0.99 * mean + 0.01 * x

    torch.manual_seed(0)
    steps, mean = [], torch.zeros(1, 8)
    for x in torch.randn(300, 1, 8) + 1:
        steps.append((x, mean))
        mean = Average()(x, mean)
    result = ethosc.compile(Average(), steps, state={"mean": 0}, precision="int8")
    loaded, actual, wanted = LoadedModel(result.tflite), [steps[0][1].numpy()], [steps[0][1]]
    for x, _ in steps:
        actual += loaded.run([x.numpy(), actual[-1]])
        wanted.append(Average()(x, wanted[-1]))
    by_hand = sqnr(torch.stack(wanted[1:]), np.stack(actual[1:]))
    streamed = ethosc.validate(Average(), result.tflite, steps, stream=True)
    assert streamed.errors[0].sqnr_db == pytest.approx(by_hand, abs=0.1)
    assert ethosc.validate(Average(), result.tflite, steps).errors[0].sqnr_db > by_hand + 6


def attribute(self, x):
    self.plain[0] = self.plain[0] + x
    return self.plain[0]


def counter(self, x):
    self.count = getattr(self, "count", 0) + 1
    return x * self.count


def overlapping(self, x):
    self.whole.add_(x)
    return self.row * 2


@pytest.mark.parametrize("step", [attribute, counter, overlapping])
def test_a_write_that_export_would_drop_is_refused(step):
    model = Stateful(step, whole=(whole := torch.zeros(2, 8)), row=whole[1])
    with pytest.raises(ethosc.Error, match=r"register_buffer|share their memory"):
        ethosc.compile(model, CALIBRATION)


def test_the_stages_of_a_delay_line_that_the_caller_holds_share_one_scale():
    model = Fn(lambda x, a, b: (a + b, x.tanh(), a))
    steps = [(x, a.tanh(), 3 * b) for x, a, b in torch.randn(16, 3, 1, 8)]
    loaded = LoadedModel(ethosc.compile(model, steps, io="int8", state={1: 1, 2: 2}).pte)
    ports = (x.port for x in (*loaded.inputs[1:], *loaded.outputs[1:]))
    assert len({(port.scale, port.zero_point) for port in ports}) == 1


@pytest.mark.parametrize(("offset", "wanted"), [(0, 0), (-8, -8)])
def test_snapshots_in_no_order_start_at_zero_unless_they_lie_far_from_it(offset, wanted):
    torch.manual_seed(0)
    steps = [(torch.randn(1, 8), offset + torch.randn(1, 8) / 4) for _ in range(16)]
    model = Fn(lambda x, state: 0.9 * state + 0.1 * x)
    metadata = read_program(ethosc.compile(model, steps, io="int8", state={1: 0}).pte).metadata
    (tie,), port = metadata.state, metadata.inputs[1]
    levels = np.frombuffer(tie.start, np.int8) if tie.start else np.array(port.zero_point)
    assert np.allclose((levels.astype(int) - port.zero_point) * port.scale, wanted, atol=1)
    assert offset or not tie.start
