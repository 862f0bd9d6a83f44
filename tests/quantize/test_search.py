"""Where the search stops for each option, judged by the compiled file on fresh samples."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from witness import Fn, samples_for

import ethosc
from ethosc.ir import INT8
from ethosc.metrics import OutputError, PartError
from ethosc.quantize.candidate import Estimate
from ethosc.quantize.config import QuantConfig
from ethosc.quantize.moves import Kind, Move
from ethosc.quantize.objective import Score, weight_loss
from ethosc.quantize.search import Limits, Search

pytestmark = pytest.mark.filterwarnings("ignore::ethosc.CompileWarning")


def mlp(width, seed=0):
    torch.manual_seed(seed)
    layers = (
        nn.Linear(32, width),
        nn.ReLU(),
        nn.Linear(width, width),
        nn.ReLU(),
        nn.Linear(width, 4),
    )
    samples = samples_for((1, 32), count=64, seed=seed)
    return nn.Sequential(*layers).requires_grad_(False), samples[:24], samples[24:]


def score(*figures):
    parts = tuple(PartError(f"part {i}", x) for i, x in enumerate(figures[1:]))
    return Score((OutputError("y", figures[0], None, 0, None, None, parts),))


def test_the_worst_slice_counts_most_and_a_gain_in_another_still_shows():
    assert score(40, 12).db < score(25, 25).db
    assert score(30, 12).db < score(40, 12).db
    assert score(40, 12, 15).shortfall() == 13
    assert not score(21, 20).shortfall()


def test_weights_that_double_the_noise_cost_3_db():
    assert weight_loss(score(30), score(100), score(30)) == pytest.approx(3.01, abs=0.01)


def test_more_time_buys_more_accuracy_and_every_budget_is_kept():
    model, samples, fresh = mlp(96)
    usual, figures = ethosc.compile(model, samples, precision="int8").report.seconds, []
    for share in 0.8, 1.2, 3:
        result = ethosc.compile(model, samples, time_budget=f"{share * usual * 1e6:.2f}us")
        assert result.report.seconds <= share * usual
        figures.append(ethosc.validate(model, result, fresh).worst_sqnr_db)
    assert figures[0] + 3 < figures[1] < figures[2] - 10
    with pytest.raises(ethosc.Error, match=r"budget of 1\.0 us cannot be met.* \d+\.\d us"):
        ethosc.compile(model, samples, time_budget=1e-6)


def test_a_time_budget_keeps_to_the_precision_that_was_asked_for():
    model, samples, _ = mlp(32)
    plain, in_time = (
        ethosc.compile(model, samples, precision="int8", time_budget=x) for x in (None, "1ms")
    )
    assert {port.dtype for port in (*in_time.report.inputs, *in_time.report.outputs)} == {"int8"}
    assert in_time.report.errors[0].sqnr_db < plain.report.errors[0].sqnr_db + 3


def largest_error(wanted, got):
    return -np.abs(wanted[0] - got[0]).max()


def test_a_metric_steers_the_search():
    model, samples, fresh = mlp(32)
    usual = ethosc.compile(model, samples, metric=largest_error).report.metric.mean
    result = ethosc.compile(model, samples, metric=largest_error, min_metric=usual / 10)
    assert ethosc.validate(model, result.pte, fresh, metric=largest_error).metric.mean > usual / 6
    with pytest.raises(ethosc.Error, match="a metric of 1 cannot be reached"):
        ethosc.compile(model, samples, metric=largest_error, min_metric=1)


def test_a_metric_that_is_met_overrules_a_poor_sqnr():
    model, samples, _ = mlp(32)
    model[4].bias += torch.tensor([1000, 0, 0, 0])

    def same_class(wanted, got):
        return wanted[0].argmax() == got[0].argmax()

    assert ethosc.compile(model, samples, io="int8").report.warnings
    options = {"io": "int8", "metric": same_class, "min_metric": 1}
    assert not ethosc.compile(model, samples, **options).report.warnings


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_metric": 0.9}, "metric must be a function"),
        ({"metric": lambda wanted, got: wanted}, "one number, not a list"),
        ({"time_budget": "8"}, "with its unit"),
        ({"time_budget": -1}, "with its unit"),
    ],
)
def test_a_bad_goal_is_refused(options, message):
    with pytest.raises(ethosc.Error, match=message):
        ethosc.compile(nn.Linear(4, 4), samples_for((1, 4)), **options)


@pytest.mark.parametrize("seed", range(3))
def test_min_sqnr_holds_on_the_held_out_samples(seed):
    model, samples, _ = mlp(64, seed)
    report = ethosc.compile(model, samples, min_sqnr=38).report
    assert "held out" in report.reference
    assert report.errors[0].sqnr_db >= 38


def test_neither_plain_type_beats_the_default_on_a_stream():
    def step(cell, head, x, hidden):
        return head(hidden := cell(x, hidden)), hidden

    steps = [(x, torch.zeros(1, 16)) for (x,) in samples_for((1, 16), count=40)]
    model = Fn(step, nn.GRUCell(16, 16), nn.Linear(16, 8))
    auto, *plain = (
        ethosc.compile(model, steps, state={1: 1}, precision=x).report
        for x in ("auto", "int8", "int16")
    )
    for other in plain:
        is_better = other.errors[0].sqnr_db > auto.errors[0].sqnr_db + 1
        assert not (is_better and other.cycles < auto.cycles)


def test_a_board_whose_firmware_takes_only_bytes_gets_neither_int16_edges_nor_that_advice():
    model, samples, _ = mlp(32)
    model[4].bias += 100
    report = ethosc.compile(model, samples, board="grove-vision-ai-v2").report
    assert {port.dtype for port in (*report.inputs, *report.outputs)} == {"int8"}
    assert "firmware takes only 8 bits" in str(report)
    assert "--io int16" not in str(report)


class Prices:
    """Stands in for the evaluator. The first move costs 900 cycles more than its estimate."""

    def estimated(self, candidate):
        return Estimate(10_000 + 900 * bool(candidate.moves) + 10 * len(candidate.moves), 0, 0)

    def score(self, candidate):
        return score(20 + len(candidate.moves))

    tuned, verdict = estimated, score


def build(*taken):
    return SimpleNamespace(moves=[move for each in taken for move in each], levels={})


def test_a_budget_is_used_even_if_every_estimate_of_a_price_is_too_low():
    moves = [Move(Kind.INT16, (), 1.0, 10.0) for _ in range(100)]
    config, limits = QuantConfig(time_budget=11_000), Limits(clock_hz=1)
    search = Search(moves, 10_000, build, lambda x: x, Prices(), config, limits, [], False, False)
    assert 0 < len(search.result()) <= 10


class Gains:
    """Stands in for the evaluator. Each move gains its noise in dB, and costs its price."""

    def estimated(self, candidate):
        return Estimate(10_000 + sum(move.cycles for move in candidate.moves), 0, 0)

    def score(self, candidate):
        return score(20 + sum(move.noise for move in candidate.moves))

    tuned, verdict = estimated, score


def test_a_costly_move_is_passed_over_where_cheaper_ones_reach_the_goal():
    costly = Move(Kind.SPLIT, (torch.zeros(1),), 30, 5000)
    cheap = [Move(Kind.SPLIT, (torch.zeros(1),), 1, 200) for _ in range(9)]

    def taken(goal):
        config, limits = QuantConfig(INT8, min_sqnr=goal), Limits(clock_hz=1)
        moves = [costly, *cheap]
        search = Search(
            moves, 10_000, build, lambda x: x, Gains(), config, limits, [], False, False
        )
        return search.result()

    assert taken(23) == cheap[:3]
    assert taken(40) == [costly]
