"""The files in examples/, run as their readers run them."""

import json
import re
import runpy

import pytest
from typer.testing import CliRunner

import ethosc
from ethosc.cli.app import app
from ethosc.runtime import read_program


@pytest.mark.parametrize("name", ["mean", "small_cnn"])
def test_the_demo_is_accurate_and_wholly_on_the_npu_with_no_warning(name):
    command = f"compile examples/{name}.py --calibration build/{name}.npy -o build/out.pte --json"
    result = CliRunner().invoke(app, command, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    report = json.loads(result.stdout)
    assert report["fully_delegated"]
    assert report["delegates"] == 1
    assert report["warnings"] == []
    assert report["errors"][0]["sqnr_db"] > 35


def test_the_drop_in_script_gives_one_delegate_and_the_right_mean_and_logs_it():
    script = runpy.run_path("examples/dropin.py", run_name="__main__")
    script["log"].handlers.pop().close()
    (x,), log = script["inputs"], (script["folder"] / "partitioner.log").read_text()
    assert "Delegated aten.mean.dim to delegate 0" in log
    assert "No op was rejected" in log
    assert len(read_program("out_dropin/mean.pte").npu_calls) == 1
    (mean,) = ethosc.simulate("out_dropin/mean.pte", [x.numpy()])
    assert mean.item() == pytest.approx(x.mean().item(), abs=0.005)


def test_the_spotter_hears_unseen_words_in_a_stream_of_raw_audio(tmp_path):
    assert runpy.run_path("examples/keyword_spotter.py")["main"](tmp_path) >= 0.9


@pytest.mark.filterwarnings("ignore:.*runs on the CPU")
def test_the_decoder_finishes_each_line_from_its_cache(capsys):
    script = runpy.run_path("examples/decoder.py")
    assert script["main"]() == script["LINES"]
    assert "in 1 delegate" in capsys.readouterr().out


def test_digits_are_within_one_point_of_float_after_ptq_and_after_qat(capsys):
    runpy.run_path("examples/digits.py", run_name="__main__")
    rows = re.findall(r"^(\w+) +([\d.]+)%$", capsys.readouterr().out, re.MULTILINE)
    accuracy = {name: float(figure) for name, figure in rows}
    assert accuracy["float"] > 97
    assert accuracy["PTQ"] >= accuracy["float"] - 1
    assert accuracy["QAT"] >= accuracy["float"] - 1
