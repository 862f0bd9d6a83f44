"""`ethosc validate` and `ethosc ops`."""

import json

import numpy as np
import pytest

from ethosc import metrics
from ethosc.cli.validate import require_thresholds
from ethosc.errors import CompileError, InputError
from ethosc.report import Validation


def test_validate_measures_and_gates(ethosc):
    ethosc("compile net.py --calibration data.npy -o m.pte")
    np.save("labels.npy", np.arange(6) % 4)
    command = "validate net.py m.pte --data data.npy"
    text = ethosc(f"{command} --labels labels.npy --min-sqnr 20 --min-agreement 0.5").stdout
    assert "6 samples" in text
    assert "float accuracy" in text
    failed = ethosc(f"{command} --min-sqnr 90 --json", status=1)
    assert 20 < json.loads(failed.stdout)["errors"][0]["sqnr_db"] < 90
    assert "below --min-sqnr 90" in failed.stderr


@pytest.mark.parametrize(
    ("thresholds", "kind", "message"),
    [
        ((20, None), CompileError, "lowest SQNR, 9.5, is below --min-sqnr 20"),
        ((5, 0.9), InputError, "--min-agreement does not apply"),
    ],
)
def test_thresholds_cover_parts_and_must_apply(thresholds, kind, message):
    error = metrics.OutputError("y", 45.0, 1.0, 0.1, 0.0, None, (metrics.PartError("scores", 9.5),))
    with pytest.raises(kind, match=message):
        require_thresholds(Validation("the simulator", 1, (error,), (), ()), *thresholds)


def test_low_agreement_fails():
    error = metrics.OutputError("y", None, None, 1.0, None, 0.8)
    with pytest.raises(CompileError, match="below --min-agreement"):
        require_thresholds(Validation("the simulator", 5, (error,), (), ()), None, 0.9)


def test_every_form_of_ops_lists_the_catalogue(ethosc):
    names = [entry["name"] for entry in json.loads(ethosc("ops --json").stdout)]
    text, table = ethosc("ops").stdout, ethosc("ops --markdown").stdout
    assert any("conv2d" in name for name in names)
    assert all(name in text and f"`{name}`" in table for name in names)


def test_ops_for_a_target(ethosc):
    entries = json.loads(ethosc("ops --json --target ethos-u85-256").stdout)
    assert entries
    assert all("u85" in entry["families"] for entry in entries)
    assert "ethos-u99" in ethosc("ops --target ethos-u99", status=2).stderr
