"""The estimates of noise, the moves that are made of them, and the blame."""

import numpy as np
import pytest
import torch
from torch import nn
from witness import Fn, samples_for, source_of

import ethosc
from ethosc.graph.weights import MAX_LEVEL
from ethosc.quantize import moves
from ethosc.quantize.blame import blame
from ethosc.quantize.calibration.statistics import Statistics
from ethosc.quantize.candidate import Candidate, Cost
from ethosc.quantize.config import QuantConfig
from ethosc.quantize.methods.bias_correction import correct_for_weights
from ethosc.quantize.methods.rounding import nearest_weights
from ethosc.quantize.sensitivity import estimate_noise

SAMPLES = samples_for((4, 64), count=8)


def estimated(module, samples=SAMPLES):
    source = source_of(module, samples[0])
    model = source.model
    candidate = Candidate(model, nearest_weights(model), Statistics(model, samples))
    noise = estimate_noise(candidate, source.signature, samples, in_detail=False)
    return candidate, source.signature, noise


def two_layers():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64)).requires_grad_(False)


def share_of_noise(model, changed, alter=None, samples=SAMPLES):
    wanted = torch.stack([model.run(x)[0] for x in samples])
    actual = torch.stack([changed.run(x, alter)[0] for x in samples])
    return float((actual - wanted).square().sum() / wanted.square().sum())


def rounding(chosen, quant):
    def alter(call, x):
        return torch.tensor(quant.dequantize(quant.quantize(x))).float() if call is chosen else x

    return alter


def test_each_estimate_is_what_that_rounding_alone_does():
    candidate, _, noise = estimated(two_layers())
    model = candidate.model
    for chosen, quant in candidate.quants.items():
        actual = share_of_noise(model, model, rounding(chosen, quant))
        assert noise.rounding[chosen] == pytest.approx(actual, 0.3)
    weights = share_of_noise(model, candidate.in_float())
    assert sum(noise.weights.values()) == pytest.approx(weights, 0.3)


def test_the_errors_of_a_flat_background_are_estimated_to_add_up():
    """Each channel is flat, so a mean over 256 pixels does not shrink its rounding error."""
    torch.manual_seed(0)
    samples = [(torch.randn(1, 32, 1, 1).expand(1, 32, 16, 16).clone(),) for _ in range(8)]
    candidate, _, noise = estimated(Fn(lambda x: x.mean((2, 3))), samples)
    model, (x,) = candidate.model, candidate.model.inputs
    actual = share_of_noise(model, model, rounding(x, candidate.quants[x]), samples)
    assert noise.rounding[x] == pytest.approx(actual, 0.4)


def test_what_bias_correction_removes_is_not_counted_against_the_weights():
    samples = [(x + 10,) for (x,) in SAMPLES]
    candidate, _, noise = estimated(two_layers()[:1], samples)
    corrected = correct_for_weights(candidate, samples).in_float()
    actual = share_of_noise(candidate.model, corrected, samples=samples)
    assert sum(noise.weights.values()) == pytest.approx(actual, 0.3)


def test_weights_that_int8_holds_exactly_are_not_blamed():
    module = two_layers()
    module[2].weight[:] = torch.eye(64)
    candidate, signature, noise = estimated(module)
    first, second = (noise.weights[call] for call in candidate.weights)
    assert second < 1e-6 * first
    losses = list(blame(noise, candidate, signature, wide_edges=True))
    assert sum(loss.share for loss in losses) == pytest.approx(1)


def test_a_tensor_with_an_outlying_channel_is_the_first_move():
    module = two_layers()
    module[1] = nn.Identity()
    module[0].weight[0] *= 100
    module[2].weight[:, 0] = 0
    candidate, signature, noise = estimated(module)
    first, *others = moves.ranked(moves.int16_moves(candidate, signature, QuantConfig(), noise, {}))
    assert (first.calls[0].origin.module, first.is_edge) == ("0", False)
    assert [move.is_edge for move in others] == [True, True]


def test_every_further_prefix_of_levels_is_more_accurate_and_the_last_is_int8():
    candidate, _, noise = estimated(two_layers())
    costs = dict.fromkeys(candidate.weights, Cost(5000, 5000, 100))
    ranked = moves.ranked(moves.level_moves(moves.level_savings(candidate, costs), noise))
    build = moves.Builder(candidate, ranked, noise, SAMPLES, SAMPLES)
    steps = [build(ranked[:count]) for count in (0, len(ranked) // 2, len(ranked))]
    shares = [share_of_noise(candidate.model, x.in_float()) for x in steps]
    assert shares[0] > 4 * shares[1] > 16 * shares[2]
    assert max(np.abs(x.levels).max() for x in steps[0].weights.values()) < MAX_LEVEL / 4
    assert steps[-1].key == candidate.key


def test_an_op_with_no_derivative_gives_no_estimate_and_no_error():
    rows = torch.tensor([1, 3])
    _, _, noise = estimated(Fn(lambda x: nn.functional.embedding(rows, x + 1, max_norm=1.0)))
    assert np.isfinite(noise.total)


def test_validate_blames_an_input_whose_scale_in_the_file_does_not_suit_the_data():
    module = two_layers()
    file = ethosc.compile(module, [(255 * x,) for (x,) in SAMPLES], precision="int8").pte
    worst = ethosc.validate(module, file, SAMPLES).blame[0]
    assert worst.place.op.startswith("input")
    assert "calibrate on data like this" in worst.advice


def test_the_logits_of_a_sure_classifier_are_weighed_as_at_a_decision():
    """There the probabilities' relative error is half of the logits' error, however large those."""
    samples = [(30 * x,) for (x,) in samples_for((1, 8), count=8)]
    candidate, _, noise = estimated(nn.Sequential(nn.Linear(8, 4), nn.Softmax(1)), samples)
    (logits,) = candidate.weights
    assert noise.rounding[logits] >= 0.8 * candidate.quants[logits].scale ** 2 / 12 / 4
