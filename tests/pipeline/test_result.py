"""A result is plain data, and makes its files only when asked."""

import gc
import pickle
import subprocess
import sys
import tracemalloc

import pytest
from torch import nn
from witness import Fn, samples_for

import ethosc


@pytest.mark.filterwarnings("ignore:sort")
@pytest.mark.parametrize("middle", [lambda x: x, lambda x: x.sort().values], ids=["whole", "split"])
def test_a_pickled_result_writes_the_same_file(middle):
    model = Fn(lambda layer, x: layer(middle(layer(x))), nn.Linear(8, 8))
    result = ethosc.compile(model, samples_for((2, 8), count=8), io="int8")
    again = pickle.loads(pickle.dumps(result))
    assert (again.pte, again.report) == (result.pte, result.report)


def test_a_result_holds_no_float_weights():
    result = ethosc.compile(nn.Linear(256, 256), samples_for((1, 256), count=8), weight_loss=0)
    # The TOSA, the encoded weights and the .tflite take a byte each for a weight.
    assert len(pickle.dumps(result)) < 3.5 * 256 * 256


def test_nothing_of_a_compile_outlives_its_result():
    def compile_once():
        ethosc.compile(nn.Linear(1024, 1024), samples_for((1, 1024), count=8), weight_loss=0).pte  # noqa: B018
        gc.collect()

    compile_once()
    tracemalloc.start()
    compile_once()
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 1024 * 1024 / 2


def test_a_tflite_needs_no_executorch():
    code = (
        "import sys, torch, ethosc;"
        "assert ethosc.compile(torch.nn.Tanh(), [torch.randn(1, 8) for _ in range(8)]).tflite;"
        "ethosc.runtime.LoadedModel, ethosc.report.html.render;"
        "sys.exit('executorch.exir' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_a_process_that_is_forked_after_a_compile_can_compile():
    script = """
import os, torch, ethosc
def run():
    return ethosc.compile(torch.nn.Linear(4, 4).eval(), list(torch.randn(8, 1, 4))).report
torch.set_num_threads(1)
run()
if not os.fork():
    os._exit(0 if run().blame else 1)
raise SystemExit(os.wait()[1] != 0)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
