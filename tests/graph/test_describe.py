"""The shapes and types that the importers work out, against running each op."""

import subprocess
import sys

import pytest
import torch
from tflite_nets import Net

from ethosc.graph.model import aten, describe


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype)


@pytest.mark.parametrize(
    ("op", "args"),
    [
        (aten.add.Tensor, (ones(2, 1, 3), ones(4, 1, dtype=torch.int64))),
        (aten.mul.Tensor, (ones(3, dtype=torch.float16), ones(dtype=torch.float64))),
        (aten.div.Tensor, (ones(0, 2, dtype=torch.int32), 2)),
        (aten.where.self, (ones(2, 1, dtype=torch.bool), ones(3), ones())),
        (aten.gt.Scalar, (ones(5), 0.5)),
        (aten.frexp.Tensor, (ones(2, 3),)),
        (aten.cat.default, ([ones(2, 3), ones(2, 4, dtype=torch.float64)], -1)),
        (aten.cat.default, ([ones(2, 3), ones(1, 3)],)),
        (aten.cat.default, ([ones(2, 3), ones(0)], 1)),
    ],
    ids=lambda x: "" if isinstance(x, tuple) else str(x),
)
def test_a_result_is_described_as_the_op_gives_it(op, args):
    def kinds(results):
        return [(x.shape, x.dtype) for x in (results if isinstance(results, tuple) else [results])]

    assert kinds(describe(op, args, {})) == kinds(op(*args))


@pytest.mark.parametrize("op", [aten.add.Tensor, aten.cat.default], ids=str)
def test_shapes_that_do_not_fit_are_an_error(op):
    operands = ones(2, 3), ones(3, 4)
    with pytest.raises(RuntimeError):
        describe(op, ([*operands],) if op is aten.cat.default else operands, {})


def test_a_small_tflite_compiles_without_loading_torchs_tracing_compiler(tmp_path):
    net = Net()
    x = net.conv(net.input(1, 6, 6, 3), 3, 4)
    joined = net.op("CONCATENATION", net.op("ADD", x, x), x, options={"axis": 3})
    (tmp_path / "model.tflite").write_bytes(net.finish(joined))
    script = "import sys, ethosc; ethosc.compile(sys.argv[1]).tflite; print(*sys.modules)"
    command = [sys.executable, "-c", script, tmp_path / "model.tflite"]
    loaded = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert "torch._dynamo" not in loaded
