"""Models in every accepted form, and the messages for those that cannot be loaded."""

import copy
import json
import zipfile
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.quantization.pt2e.quantizer.x86_inductor_quantizer import (
    X86InductorQuantizer,
    get_default_x86_inductor_quantization_config,
)

from ethosc.data.samples import SampleReader
from ethosc.errors import InputError
from ethosc.graph.signature import TensorSpec
from ethosc.importers.torch.loader import load_program
from ethosc.importers.torch.specs import input_specs

X = torch.rand(6, 3, 5, 7, generator=torch.Generator().manual_seed(0))
Y = torch.arange(6)


def net(*layers):
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 2, 1), *layers)


class Add(nn.Module):
    def forward(self, a, b):
        return a + b


class Masked(nn.Module):
    def forward(self, x, mask=None):
        return x + 1 if mask is None else x * mask


def load(model, calibration=None, *, example_inputs=None, **options):
    notes = []
    reader = SampleReader(calibration, notes, **options)
    loaded = load_program(model, example_inputs, reader, notes)
    program, example = loaded.program, loaded.example
    samples = reader.read(input_specs(program))
    return SimpleNamespace(program=program, example=example, samples=samples, notes=notes)


def shapes(loaded):
    return [spec.shape for spec in input_specs(loaded.program)]


def stacked(loaded, index=0):
    return torch.cat([sample.inputs[index] for sample in loaded.samples])


@pytest.fixture(scope="module")
def program():
    return torch.export.export(net(), (X[:1].clone(),))


@pytest.mark.parametrize(
    "data",
    [
        lambda: ((x[None],) for x in X),
        lambda: DataLoader(TensorDataset(X, Y), batch_size=4),
        lambda: TensorDataset(X, Y),
        lambda: X.double().numpy(),
        lambda: X[:, None],
        lambda: [{"input": x[None], "label": 1} for x in X],
    ],
)
def test_the_data_gives_the_shapes_and_loses_no_item(data):
    model = net()
    loaded = load(model, data())
    assert input_specs(loaded.program)[0].shape == (1, 3, 5, 7)
    assert loaded.example is None
    assert torch.equal(stacked(loaded), X)
    assert torch.equal(loaded.program.module()(X[:1]), model(X[:1]))


def test_the_signature_tells_a_label_from_a_second_input():
    assert shapes(load(Add(), [(X[:1], Y[:1])])) == [(1, 3, 5, 7), (1,)]
    assert shapes(load(Add(), [((X[:1], X[:1]), 3)])) == [(1, 3, 5, 7)] * 2
    assert shapes(load(Masked(), [(X[:1], Y[:1])])) == [(1, 3, 5, 7)]
    assert shapes(load(Masked(), [(X[:1], X[:1])])) == [(1, 3, 5, 7)] * 2


class Stateful(nn.Module):
    def forward(self, x, state):
        return x + state[0] * state[1]


def test_nested_inputs_are_flattened_in_order():
    x, state = X[:1], (X[1:2], X[2:3])
    for data in ([(x, state)], (x, state), [{"state": state, "x": x}]):
        (sample,) = load(Stateful(), data).samples
        assert torch.equal(torch.cat(sample.inputs), X[:3])


def test_one_tensor_given_twice_is_two_inputs():
    x = torch.ones(2)
    program = load(Add(), example_inputs=(x, x)).program
    assert program.module()(x, x * 2).tolist() == [3, 3]


def test_only_tensors_are_inputs():
    loaded = load(Add(), [X[:1]], example_inputs=(X[:1], 2))
    assert input_specs(loaded.program) == [TensorSpec("a", (1, 3, 5, 7), torch.float32, False)]
    assert torch.equal(stacked(loaded), X[:1])


def test_channels_last_is_kept():
    x = X[:1].to(memory_format=torch.channels_last)
    for loaded in (load(net(), [x]), load(net(), X, example_inputs=x)):
        assert input_specs(loaded.program)[0].channels_last
        assert next(loaded.samples).inputs[0].stride() == x.stride()


def test_a_program_passes_through(program):
    loaded = load(program)
    assert loaded.program is program
    assert torch.equal(loaded.example[0], X[:1])
    assert (list(loaded.samples), loaded.notes) == ([], [])
    with pytest.raises(InputError, match="exported with"):
        load(program, example_inputs=X)


def test_a_converted_graph_needs_no_example(tmp_path):
    x = X[:2].to(memory_format=torch.channels_last)
    quantizer = X86InductorQuantizer().set_global(get_default_x86_inductor_quantization_config())
    prepared = prepare_pt2e(torch.export.export(net(), (x,)).module(), quantizer)
    prepared(x)
    converted = convert_pt2e(prepared)
    torch.export.save(load(converted).program, tmp_path / "q.pt2")
    program = load(tmp_path / "q.pt2").program
    assert [(s.shape, s.channels_last) for s in input_specs(program)] == [(x.shape, True)]
    assert torch.equal(program.module()(x), converted(x))


def test_dynamic_shapes_take_the_examples(tmp_path):
    dynamic = ({0: torch.export.Dim("batch")},)
    program = torch.export.export(net(), (X[:3].clone(),), dynamic_shapes=dynamic)
    torch.export.save(program, tmp_path / "é d.pt2")
    for model in (program, tmp_path / "é d.pt2"):
        loaded = load(model, X)
        assert shapes(loaded) == [(3, 3, 5, 7)]
        assert "dynamic" in loaded.notes[0]
        assert len(list(loaded.samples)) == 2


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls.add_(1)
        return x.add_(self.calls)


def test_the_callers_model_and_inputs_are_not_changed():
    model, x = nn.Sequential(Counter(), net(nn.Dropout(0))), X[:1].clone()
    state, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    load(model, example_inputs=x).program.module()(x.clone())
    torch.testing.assert_close(model.state_dict(), state)
    assert model.training and torch.equal(x, X[:1])
    assert torch.equal(torch.get_rng_state(), random_state)


class Functional(nn.Module):
    def forward(self, x):
        return nn.functional.dropout(x * 0, 0.1, self.training)


class Auxiliary(nn.Module):
    def forward(self, x):
        return (x + 1, x) if self.training else x + 1


@pytest.mark.parametrize("layer", [nn.Dropout(), nn.BatchNorm2d(2), Functional(), Auxiliary()])
def test_training_mode_is_refused_where_it_matters(layer):
    with pytest.raises(InputError, match=r"training mode.*\.eval\(\)"):
        load(net(layer), [X])
    assert shapes(load(net(layer).eval(), [X])) == [X.shape]


@pytest.mark.parametrize("layer", [nn.Dropout(), nn.BatchNorm2d(2)])
def test_a_program_exported_in_training_mode_is_refused(layer):
    with pytest.raises(InputError, match="before exporting"):
        load(torch.export.export(net(layer), (X,)))


class Branches(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (Branches(), {"example_inputs": X}, r"cannot export Branches.*test_torch\.py, line"),
        (net(), {"example_inputs": X[:, :2]}, r"shape \(6, 2, 5, 7\)"),
        (nn.ReLU(), {"example_inputs": X[:0]}, "empty tensor"),
        (net(), {}, "example_inputs"),
        (net(), {"calibration": iter(())}, "no samples"),
        (net().state_dict(), {}, "state dict"),
        (None, {}, "NoneType"),
    ],
)
def test_bad_models_fail_quietly(model, options, message, capfd):
    with pytest.raises(InputError, match=message):
        load(model, **options)
    assert capfd.readouterr() == ("", "")


def test_bad_model_files(tmp_path, program, capfd):
    torch.export.save(program, tmp_path / "good.pt2")
    (tmp_path / "cut.pt2").write_bytes((tmp_path / "good.pt2").read_bytes()[:-200])
    (tmp_path / "model.onnx").write_bytes(b"\x08\x07")
    torch.save(net().state_dict(), tmp_path / "weights.pt")
    with (
        zipfile.ZipFile(tmp_path / "good.pt2") as good,
        zipfile.ZipFile(tmp_path / "other.pt2", "w") as other,
    ):
        for name in good.namelist():
            data = good.read(name)
            if name.endswith("models/model.json"):
                versions = {"torch_version": "9.1.0", "schema_version": {"major": 99, "minor": 0}}
                data = json.dumps(json.loads(data) | versions)
            other.writestr(name, data)
    for name, message in {
        "missing.pt2": "No such file",
        "cut.pt2": "truncated",
        "model.onnx": "not a model",
        "weights.pt": "state dict",
        "other.pt2": r"saved by torch 9\.1",
    }.items():
        with pytest.raises(InputError, match=f"{name}.*{message}"):
            load(tmp_path / name)
    assert capfd.readouterr() == ("", "")


SCRIPT = """
import torch
from beside_the_model import SHAPE

class Net(torch.nn.Sequential):
    def __init__(self):
        super().__init__(torch.nn.Dropout(), torch.nn.ReLU())

def build():
    return Net().eval(), (torch.ones(2, 5),)

def broken():
    return 1 / 0

print("loading")
ModelUnderTest = Net().eval()
ModelInputs = (torch.ones(SHAPE),)
program = torch.export.export(ModelUnderTest, (torch.ones(3),))

if __name__ == "__main__":
    raise SystemExit
"""


@pytest.fixture
def script(tmp_path):
    (tmp_path / "beside_the_model.py").write_text("SHAPE = (1, 4)")
    (tmp_path / "my model.py").write_text(SCRIPT)
    return tmp_path / "my model.py"


@pytest.mark.parametrize(
    ("name", "shape"), [("", (1, 4)), (":Net", (1, 4)), (":build", (2, 5)), (":program", (3,))]
)
def test_python_files(script, name, shape, capsys):
    loaded = load(f"{script}{name}")
    assert shapes(loaded) == [shape]
    assert torch.equal(loaded.example[0], torch.ones(shape))
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("net", "does not define 'net'.*defines Net, build"),
        ("broken", "line 13, raised ZeroDivisionError"),
        ("SHAPE", "not an nn.Module"),
    ],
)
def test_bad_python_files(script, name, message):
    with pytest.raises(InputError, match=message):
        load(f"{script}:{name}")
