"""An output behind an operator that cannot be run has no figure, and nothing is traded for it."""

import numpy as np
import pytest
from tflite_nets import Net

import ethosc
from ethosc.report.verdict import verdicts

SAMPLES = list(np.random.default_rng(0).normal(size=(8, 1, 128)).astype(np.float32))


def ending_in(name):
    net, like = Net(), {"shape": (1, 128), "dtype": "float32"}
    weights = net.constant(np.random.default_rng(1).normal(0, 0.1, (128, 128)), "float32")
    x = net.input(1, 128, dtype="float32")
    x = net.op("FULLY_CONNECTED", x, weights, net.constant(np.zeros(128), "float32"), **like)
    return net.finish(net.op("LOGISTIC", net.op(name, x, **like), **like), infer=False)


def test_the_report_says_not_measured_and_the_weights_keep_their_bits():
    options = {"precision": "int8", "weight_loss": 3}
    assert ethosc.compile(ending_in("ABS"), SAMPLES, **options).report.weight_trade
    with pytest.warns(ethosc.CompileWarning, match="was not measured"):
        report = ethosc.compile(ending_in("Mystery"), SAMPLES, **options).report
    assert report.weight_trade is None
    assert report.errors[0].sqnr_db is None
    assert verdicts(report)[2].answer == "Unknown"


@pytest.mark.parametrize("options", [{"io": "int8"}, {"min_sqnr": 20}])
def test_no_range_and_no_accuracy_is_promised_for_it(options):
    with pytest.raises(ethosc.Error, match="cannot be run here"):
        ethosc.compile(ending_in("Mystery"), SAMPLES, **options)
