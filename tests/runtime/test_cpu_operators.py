"""Files with ops left on the CPU go through every command. Eager PyTorch is the witness."""

import numpy as np
import pytest
import torch
from executorch.exir import to_edge
from torch import nn
from torch._higher_order_ops import map as map_rows
from torch.nn import functional
from typer.testing import CliRunner
from witness import Fn, samples_for, sqnr

import ethosc
from ethosc.cli.app import app
from ethosc.errors import InputError
from ethosc.runtime import LoadedModel, read_program, torch_kernels

pytestmark = pytest.mark.filterwarnings("ignore::ethosc.errors.CompileWarning")

ROWS = torch.tensor([2, 0])


def lists_strings_and_several_results(x):
    values, order = x.sort(-1)
    joined = torch.cat([values, functional.gelu(x, approximate="tanh")], -1)
    return joined[:, :, ROWS], torch.div(order, 2, rounding_mode="floor"), x.cumsum(1).topk(2)[0]


def other_types(x):
    spectrum = torch.fft.fft(x.cumsum(2, dtype=torch.float64).float())
    return spectrum * spectrum, x.bfloat16().sort().values, x.half().sort().values


@pytest.mark.parametrize("function", [lists_strings_and_several_results, other_types])
def test_ops_on_the_cpu_give_pytorchs_results(function, tmp_path):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.on_cpu, self.on_npu = Fn(function), nn.Linear(4, 3)

        def forward(self, x):
            return *self.on_cpu(x), self.on_npu(x), 3, None

    model, samples = Net().eval(), samples_for((1, 4, 4), count=8)
    result = ethosc.compile(model, samples, precision={"": "int8", "on_cpu": "float"})
    result.save(file := tmp_path / "m.pte")
    (x,) = samples_for((1, 4, 4), seed=1)[0]
    *outputs, _, number, nothing = ethosc.simulate(file, [x.numpy()])
    for got, want in zip(outputs, function(x), strict=True):
        want = want.float() if want.dtype == torch.bfloat16 else want
        np.testing.assert_allclose(got, want.numpy(), atol=1e-5, strict=True)
    assert (number, nothing.size) == (3, 0)
    for compiled in file, result:
        errors = ethosc.validate(model, compiled, samples).errors
        assert min(errors[index].sqnr_db for index in (0, 2, 3)) > 30

    np.save(tmp_path / "x.npy", x.numpy())
    runner, saved = CliRunner(), tmp_path / "y.npz"
    assert "aten::topk" in runner.invoke(app, ["inspect", str(file)]).stdout
    runner.invoke(app, ["run", str(file), "-i", str(tmp_path / "x.npy"), "-o", str(saved)])
    np.testing.assert_equal(list(np.load(saved).values())[:3], outputs)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.complex64])
def test_inputs_of_other_types(dtype):
    torch.manual_seed(0)
    layer = nn.Linear(4, 3).to(dtype if dtype.is_floating_point else torch.float32)
    model = Fn(lambda layer, x: layer(x.abs()), layer).eval()
    samples = list(torch.randn(16, 1, 4, dtype=dtype))
    pte = ethosc.compile(torch.export.export(model, (samples[0],)), precision="int8").pte
    x = samples[0].float() if dtype.is_floating_point else samples[0]
    assert sqnr(model(samples[0]), ethosc.simulate(pte, [x.numpy()])[0]) > 25


def branches(x):
    return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))


def maps(x):
    return map_rows(lambda row: row.cumsum(0), x)


@pytest.mark.parametrize("function", [branches, maps])
def test_control_flow(function):
    x = torch.randn(3, 4, generator=torch.Generator().manual_seed(0))
    loaded = LoadedModel(to_edge(torch.export.export(Fn(function), (x,))).to_executorch().buffer)
    for given in x, -x, x:
        np.testing.assert_allclose(loaded.run([given.numpy()])[0], function(given), atol=1e-6)


def test_an_embeddings_indices_are_not_taken_for_what_reuses_their_memory():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 4)).eval()
    samples = list(torch.randint(50, (16, 1, 1)))
    pte = ethosc.compile(model, samples, precision={"": "int8", "0": "float"}).pte
    (given,) = read_program(pte).inputs
    assert (given.port.dtype, given.port.scale) == ("int64", None)
    assert sqnr(model(samples[0]), ethosc.simulate(pte, [samples[0].numpy()])[0]) > 25
    with pytest.raises(InputError, match="aten::embedding is called with bad arguments"):
        LoadedModel(pte).run([np.array([[50]])])


@pytest.mark.parametrize(
    "name", ["aten::from_file.out", "aten::save.", "aten::_print.", "aten::sin.op", "a::b.", "::."]
)
def test_a_file_can_name_only_ops_that_write_to_its_tensors(name):
    assert torch_kernels.find(*name.split(".")) is None


SORTING = {
    "sort": lambda x: x.sort(-1, descending=True).values,
    "argsort": lambda x: x.gather(1, x.argsort(-1)),
    "median": lambda x: x.median(-1).values + x.median(),
    "kthvalue": lambda x: x.kthvalue(3, keepdim=True).values,
}


@pytest.mark.filterwarnings("ignore::ethosc.CompileWarning")
@pytest.mark.parametrize("name", SORTING)
def test_sorting_needs_only_kernels_that_executorch_has(name):
    model, samples = Fn(lambda x: SORTING[name](x.tanh())), list(torch.randn(8, 2, 10))
    pte = ethosc.compile(model, samples, precision="int16").pte
    assert not {"aten::sort", "aten::median", "aten::kthvalue"} & {*read_program(pte).cpu_operators}
    (actual,) = ethosc.simulate(pte, [samples[0].numpy()])
    np.testing.assert_allclose(actual, model(samples[0]), atol=2e-3)


@pytest.mark.filterwarnings("ignore::ethosc.CompileWarning")
def test_a_kernel_that_executorch_lacks_is_refused_by_name():
    result = ethosc.compile(Fn(lambda x: x.tanh().cummax(1).values), list(torch.randn(8, 2, 10)))
    with pytest.raises(ethosc.Error, match="cummax"):
        result.pte  # noqa: B018


def test_an_operator_of_the_users_own_is_written_for_their_own_kernel():
    library = torch.library.Library("firmware", "FRAGMENT")
    library.define("halve(Tensor x) -> Tensor")
    library.define("halve.out(Tensor x, *, Tensor(a!) out) -> Tensor(a!)")
    for key in "CPU", "Meta":
        library.impl("halve", lambda x: x / 2, key)
    model = Fn(lambda x: torch.ops.firmware.halve(x.tanh()))
    pte = ethosc.compile(model, list(torch.randn(8, 2, 10))).pte
    assert "firmware::halve" in read_program(pte).cpu_operators
