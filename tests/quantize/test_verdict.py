"""The summary can be believed: it agrees with fresh data, or it warns."""

import numpy as np
import pytest
import torch
from torch import nn
from witness import Fn, samples_for, sqnr

import ethosc
from ethosc.runtime import LoadedModel


def mlp(outputs, seed=0):
    torch.manual_seed(seed)
    layers = nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, outputs)
    return nn.Sequential(*layers).requires_grad_(False)


def on_fresh(model, result, samples):
    loaded = LoadedModel(result.tflite)
    (given,), (made,) = ([x.port for x in ends] for ends in (loaded.inputs, loaded.outputs))
    limits = np.iinfo(given.dtype)
    levels = np.rint(samples.numpy() / given.scale + given.zero_point).clip(limits.min, limits.max)
    outputs = np.stack([loaded.run([x.astype(given.dtype)])[0] for x in levels])
    return model(samples), torch.tensor((outputs.astype(float) - made.zero_point) * made.scale)


def draw(kind, count):
    x = torch.randn(count, 1, 16)
    if kind == "levels":
        return x * 10 ** (-2 * torch.rand(count, 1, 1))
    return x + 3 * torch.randint(3, (count, 1, 1)) if kind == "classes" else x


def arranged(how, x):
    if how == "wild":
        x[int(torch.randint(len(x), ()))] *= 300
    elif how == "marker":
        x[int(torch.randint(len(x), ())), 0, 3] = -999
    elif how != "shuffled":
        x = x[x.flatten(1).norm(dim=1).argsort(descending=how == "loud first")]
    return list(x)


@pytest.mark.parametrize("seed", range(15))
def test_the_reported_error_holds_on_fresh_data_or_there_is_a_warning(seed):
    kind = ("plain", "levels", "classes")[seed % 3]
    how = ("shuffled", "quiet first", "loud first", "wild", "marker")[seed % 5]
    model = mlp(24, seed)
    result = ethosc.compile(model, arranged(how, draw(kind, (48, 100, 200)[seed // 5])))
    fresh = sqnr(*on_fresh(model, result, draw(kind, 100)))
    assert fresh > 20
    warnings = [text for text in result.report.warnings if "became int16" not in text]
    assert bool(warnings) == (how in ("wild", "marker"))
    assert warnings or abs(result.report.errors[0].sqnr_db - fresh) < 3


def test_the_order_of_the_samples_changes_nothing():
    model, samples = mlp(24), list(draw("levels", 100))
    first, second = (ethosc.compile(model, x) for x in (samples, samples[::-1]))
    assert "held out" in first.report.reference
    assert first.report.errors[0].sqnr_db == pytest.approx(second.report.errors[0].sqnr_db, abs=0.3)


def test_an_output_is_judged_beside_its_variation():
    model = mlp(1)
    model[2].bias += 1013
    with pytest.warns(UserWarning, match="error is large next to its variation"):
        report = ethosc.compile(model, samples_for((1, 16), count=32), io="int8").report
    assert report.errors[0].sqnr_db > 50


def test_a_small_column_is_named_in_int8_and_kept_by_default():
    model, samples = mlp(3), samples_for((1, 16), count=64)
    model[2].weight[0] *= 200
    with pytest.warns(UserWarning, match="column [12]"):
        ethosc.compile(model, samples, precision="int8")
    wanted, actual = on_fresh(model, ethosc.compile(model, samples), draw("plain", 50))
    assert sqnr(wanted[..., 1:], actual[..., 1:]) > 25


def test_a_weight_that_is_not_finite_is_refused_by_name():
    model = mlp(8)
    model[2].weight[0, 0] = torch.inf
    with pytest.raises(ethosc.Error, match=r"2\.weight"):
        ethosc.compile(model, samples_for((1, 16)))


def test_labels_that_cannot_be_classes_warn():
    model, samples = mlp(4), samples_for((1, 16), count=8)
    result = ethosc.compile(model, samples)
    with pytest.warns(UserWarning, match="label 4 cannot be a class"):
        ethosc.validate(model, result, samples, labels=np.arange(8) % 4 + 1)


def test_advice_is_never_what_has_been_done():
    samples = [(x * 1e4, y) for x, y in samples_for((1, 64), (1, 64), count=8)]
    with pytest.warns(UserWarning, match="int16 already") as caught:
        ethosc.compile(Fn(lambda x, y: (x + y) - x), samples, precision="int16")
    assert not any("--precision int16" in str(x.message) for x in caught)


def test_blame_survives_an_op_with_no_derivative():
    def run(first, second, x):
        return second((y := first(x)) * torch.heaviside(y, torch.tensor(0.0)))

    model = Fn(run, nn.Linear(64, 64), nn.Linear(64, 32))
    blame = ethosc.compile(model, samples_for((1, 64), count=8)).report.blame
    assert "layers.0" in {loss.place.module for loss in blame}


def test_a_probability_that_is_mostly_near_zero_is_not_blamed_for_that():
    model = Fn(lambda layer, x: (4 * layer(x) - 4).sigmoid(), nn.Linear(16, 1))
    nn.init.constant_(model.layers[0].weight, 0.25)
    report = ethosc.compile(model, samples_for((1, 16), count=48), precision="int8").report
    assert report.blame[0].place.op != "sigmoid"


def test_a_warning_points_at_the_callers_line():
    with pytest.warns(UserWarning, match="one sample") as caught:
        ethosc.compile(mlp(4), samples_for((1, 16), count=1))
    assert {x.filename for x in caught if "one sample" in str(x.message)} == {__file__}


def test_validate_refuses_its_arguments_the_wrong_way_round():
    model, samples = mlp(4), samples_for((1, 16), count=8)
    with pytest.raises(ethosc.Error, match="path or bytes, not a Sequential"):
        ethosc.validate(ethosc.compile(model, samples), model, samples)
