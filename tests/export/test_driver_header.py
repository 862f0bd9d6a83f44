"""The `driver` header, compiled and run. The same model's .pte is the witness."""

import dataclasses
import functools
import re

import numpy as np
import pytest
import torch
from firmware import COMPILERS, Board
from torch import nn
from witness import Fn, samples_for

import ethosc
from ethosc.runtime import LoadedModel
from ethosc.runtime.kernels import dequantize

U55, U65, U85 = "ethos-u55-128", "ethos-u65-256", "ethos-u85-256"


def compiled(model, samples, target=U55, **options):
    return ethosc.compile(model, samples, target, io="int8", precision="int8", **options)


def header_of(result):
    return result.header("model", wrap="driver", test_vector=True)


@functools.cache
def several(target):
    def forward(first, second, image, unused, offset):
        features = second(first(image).relu())
        return features, features.mean((2, 3)) + offset

    torch.manual_seed(0)
    model = Fn(forward, nn.Conv2d(3, 16, 3), nn.Conv2d(16, 4, 3)).eval()
    return compiled(model, samples_for((1, 3, 12, 10), (1, 5), (1, 4), count=8), target)


class Streaming(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8)
        self.register_buffer("past", torch.randn(3, 8))
        self.register_buffer("total", torch.zeros(1, 8))

    def forward(self, x):
        result = self.past.sum(0) + self.total
        self.past.copy_(torch.cat([self.past[1:], x]))
        self.total.mul_(0.5).add_(self.layer(x))
        return result


@functools.cache
def streaming(target):
    torch.manual_seed(0)
    return compiled(Streaming().eval(), samples_for((1, 8), count=16), target)


def levels(loaded, seed):
    random = np.random.default_rng(seed)
    return [random.integers(-128, 128, end.tensor.shape, np.int8) for end in loaded.inputs]


@pytest.mark.parametrize("language", COMPILERS)
@pytest.mark.parametrize("target", [U55, U65, U85])
def test_several_inputs_and_outputs(target, language, tmp_path):
    board = Board(tmp_path, header_of(several(target)), language)
    loaded = LoadedModel(several(target).pte)
    assert (board.number("FAST_SCRATCH_SIZE") > 0) == (target == U65)
    for seed in range(2):
        inputs = levels(loaded, seed)
        np.testing.assert_equal(board.run(inputs), loaded.run(inputs))
    assert board.self_test() == 0


@pytest.mark.parametrize("language", COMPILERS)
@pytest.mark.parametrize("target", [U55, U65, U85])
def test_state_is_kept_and_reset(target, language, tmp_path):
    board = Board(tmp_path, header_of(streaming(target)), language)
    loaded = LoadedModel(streaming(target).pte)
    assert [board.number(f"{kind}_COUNT") for kind in ("INPUT", "OUTPUT", "STATE")] == [1, 1, 2]
    for start in board.reset, board.self_test, board.reset:
        assert not start()
        loaded.reset()
        for seed in range(5):
            inputs = levels(loaded, seed)
            np.testing.assert_equal(board.run(inputs), loaded.run(inputs))


def test_tied_state_is_fed_back_unless_firmware_writes_it(tmp_path):
    torch.manual_seed(0)
    start = torch.randn(1, 16).tanh()
    samples = [(x, start) for (x,) in samples_for((1, 8), count=8)]
    result = compiled(nn.RNNCell(8, 16).eval(), samples, state={1: 0})
    board, loaded = Board(tmp_path, header_of(result)), LoadedModel(result.pte)
    assert board.self_test() == 0
    board.reset()
    state = board.buffer("INPUT1").copy()
    port = loaded.inputs[1].port
    np.testing.assert_allclose(
        dequantize(state, port.scale, port.zero_point), start, atol=port.scale
    )
    for seed in range(4):
        x, other = levels(loaded, seed)
        given = other if seed == 2 else None
        (state,) = loaded.run([x, state if given is None else given])
        np.testing.assert_equal(board.run([x, given]), [state])


@pytest.mark.parametrize("result", [several, streaming])
@pytest.mark.parametrize("target", [U55, U85])
def test_the_self_test_fails_when_a_weight_changes(result, target, tmp_path):
    """In the streaming model, the weights reach only the state."""
    board = Board(tmp_path, header_of(result(target)))
    assert board.self_test() == 0
    statuses = set()
    for at in range(1, board.number("WEIGHTS_SIZE"), 13):
        board.tamper = lambda data, at=at: data[:at] + bytes([data[at] ^ 0x44]) + data[at + 1 :]
        if 1 in (statuses := statuses | {board.self_test()}):
            break
    assert 1 in statuses
    board.tamper = None
    assert board.self_test() == 0


def test_the_self_test_finds_any_changed_byte_of_the_data(tmp_path):
    header = header_of(several(U55))
    opening, data = header.split("model_data[", 1)
    places = [match.end() - 1 for match in re.finditer(r"0x\w\w(?=,)", data.split("};")[0])]
    for at in places[0], places[len(places) // 2], places[-1]:
        changed = f"{opening}model_data[{data[:at]}{int(data[at], 16) ^ 1:x}{data[at + 1 :]}"
        assert Board(tmp_path, changed).self_test() == 2


def test_a_header_carries_the_warnings_as_text(tmp_path):
    result = several(U55)
    warning = "layer '*/ #error /*' ??/\nends in a backslash\x1b \\"
    report = dataclasses.replace(result.report, warnings=(warning,))
    header = header_of(type(result)(dataclasses.replace(result._artifact, report=report)))
    assert re.search(r"Warning: layer .* ends in a backslash", header)
    assert Board(tmp_path, header).self_test() == 0


def test_the_drivers_fast_memory_matters_only_in_dedicated_sram(tmp_path):
    assert Board(tmp_path, header_of(several(U85)), fast_memory=16).self_test() == 0
    assert Board(tmp_path, header_of(several(U65)), fast_memory=16).self_test() == -1
    assert Board(tmp_path, header_of(several(U65)), fast_memory=384 << 10).self_test() == 0


def test_a_model_with_no_weights_and_no_test_vector(tmp_path):
    result = compiled(Fn(lambda x: x.amax(1)), samples_for((1, 6, 4), count=8))
    board = Board(tmp_path, result.header("model", wrap="driver"), "c++17")
    inputs = levels(LoadedModel(result.pte), 0)
    np.testing.assert_equal(board.run(inputs), [inputs[0].max(1)])


def test_an_op_on_the_cpu_is_refused_by_name():
    with pytest.warns(UserWarning):
        result = compiled(Fn(lambda x: x.relu().sort().values), samples_for((1, 6), count=8))
    with pytest.raises(ethosc.Error, match=r"whole model on the NPU.*sort"):
        header_of(result)
