"""ONNX's own backend node tests: each gives its expected values, or is refused with a reason."""

import numpy as np
import onnx
import pytest
from onnx_models import run_original
from onnx_node_cases import CASES, DIFFERENT, REFUSED, load, outcome, run_imported

from ethosc.importers.onnx.registry import CONVERTERS


def test_every_case_is_right_or_refused_and_every_op_has_one_that_is_right():
    seen, right, refused = set(), set(), {}
    for name in CASES:
        if name not in DIFFERENT:
            ops, reason = outcome(name)
            seen |= ops
            refused |= {name: reason} if reason else {}
            right |= set() if reason else ops
    untried = {op for domain, op in CONVERTERS if not domain and op in seen - right}
    # Their only cases take or return sequences.
    assert all("Sequence" in op for op in untried), untried
    heading, *pinned = REFUSED.read_text().splitlines()
    # Each release of onnx brings cases of its own.
    if heading == f"# onnx {onnx.__version__}":
        assert {name: refused[name] for name in refused.keys() - set(pinned)} == {}
        assert set(pinned) - refused.keys() == set()


@pytest.mark.parametrize("name", [name for name in CASES if name in DIFFERENT])
def test_where_the_expected_values_are_not_met(name):
    model, arrays, expected = load(name)
    results = [x.numpy() for x in run_imported(model, arrays, weights=True)]
    if "top_k" in name:
        np.testing.assert_array_equal(results[0], expected[0])
        np.testing.assert_array_equal(np.take_along_axis(arrays[0], results[1], -1), expected[0])
    else:
        # ONNX Runtime has no such product with float16 scales.
        model, arrays, _ = load(name.replace("float16", "float32"))
        wanted = run_original(model, *arrays)[0]
        np.testing.assert_allclose(results[0], wanted, atol=1 if "float16" in name else 1e-5)
