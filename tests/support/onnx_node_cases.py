"""Runs ONNX's own backend node tests through the importer.

As a script, it prints the counts, and writes the list of refused cases that the tests hold it to.
"""

import collections
from pathlib import Path

import numpy as np
import onnx
import torch
from onnx import numpy_helper

from ethosc.data.samples import SampleReader
from ethosc.errors import Error
from ethosc.importers.onnx import files, to_model
from ethosc.importers.onnx.capture import DependsOnInputsError, NodeError
from ethosc.importers.onnx.inputs import resolve

FOLDER = Path(onnx.__file__).parent / "backend/test/data/node"
# An `expanded` case is another case again, with the op's definition in place of the op.
CASES = sorted(x.name for x in FOLDER.iterdir() if "_expanded" not in x.name)
REFUSED = Path(__file__).parents[1] / "importers/onnx/refused_node_cases.txt"
DIFFERENT = {
    **{
        f"test_qlinearmatmul_{rank}_int8_{scale}": "ONNX Runtime saturates; the case wraps around"
        for rank in ("2D", "3D")
        for scale in ("float16", "float32")
    },
    **{
        f"test_resize_downsample_scales_{mode}_align_corners": "ONNX Runtime aligns whole pixels"
        for mode in ("linear", "cubic")
    },
    "test_maxunpool_export_with_output_shape": "ONNX Runtime counts indices in the output's shape",
    **{
        f"test_top_k_same_values{form}": "equal values may come in any order"
        for form in ("", "_2d", "_largest")
    },
}


def _tensors(folder, pattern):
    paths = sorted(folder.glob(pattern), key=lambda x: int(x.stem.split("_")[1]))
    return [numpy_helper.to_array(onnx.load_tensor(x)) for x in paths]


def load(name):
    """The model, and its inputs and expected outputs if they are all tensors."""
    model, folder = onnx.load(FOLDER / name / "model.onnx"), FOLDER / name / "test_data_set_0"
    if not all(x.type.HasField("tensor_type") for x in (*model.graph.input, *model.graph.output)):
        return model, None, None
    return model, _tensors(folder, "input_*.pb"), _tensors(folder, "output_*.pb")


def run_imported(model, arrays, weights):
    """An input that must be constant is made so. With `weights`, all but the first are."""
    given = dict(zip((x.name for x in model.graph.input), arrays, strict=True))
    held = list(given)[1:] if weights else []
    while True:
        copy = onnx.ModelProto()
        copy.CopyFrom(model)
        copy.graph.initializer.extend(numpy_helper.from_array(given[x], x) for x in held)
        computed = {name: x for name, x in given.items() if name not in held}
        inputs = resolve(copy.graph, computed, SampleReader(None, []), []) if computed else []
        try:
            graph = to_model(files.normalized(copy), inputs, {})
        except DependsOnInputsError as error:
            held += [x.name for x in error.inputs]
        else:
            values = [torch.tensor(np.asarray(x.value)).to(x.spec.dtype) for x in inputs]
            return graph.run(values)


def outcome(name):
    """The ops, and the reason if the case is refused. Raises if any value is wrong."""
    model, arrays, expected = load(name)
    ops = {node.op_type for node in files.nodes_in(model.graph)}
    if expected is None:
        return ops, "an input or output is not a tensor"
    reasons = []
    for weights in (False, True) if len(arrays) > 1 else (False,):
        try:
            results = run_imported(model, arrays, weights)
        except NodeError:
            raise  # Every case is valid, so this is a fault in a converter.
        except Error as error:
            reasons.append(str(error))
            continue
        for result, wanted in zip(results, expected, strict=True):
            _compare(name, result.numpy(), wanted)
    return ops, reasons[-1] if len(reasons) == min(max(len(arrays), 1), 2) else None


def _compare(name, result, wanted):
    assert result.shape == wanted.shape, name
    if result.dtype.kind == "f":
        # Every float is computed as float32, so a narrower one differs by its own rounding.
        loose = {"float16": 4e-3, "bfloat16": 2e-2}.get(wanted.dtype.name)
        assert "float" in wanted.dtype.name, name
        limits = loose or 1e-3, loose or 2e-5
        np.testing.assert_allclose(result, wanted.astype(float), *limits, err_msg=name)
    else:
        assert result.dtype == wanted.dtype or "int4" in wanted.dtype.name, name
        np.testing.assert_array_equal(result, wanted.astype(result.dtype), name)


if __name__ == "__main__":
    counts, ops, refused = collections.Counter(), set(), []
    for name in CASES:
        found, reason = (set(), DIFFERENT[name]) if name in DIFFERENT else outcome(name)
        counts[kind := "different" if name in DIFFERENT else "refused" if reason else "right"] += 1
        refused += [name] * (kind == "refused")
        if reason:
            print(f"{kind} {name}: {reason}")
        else:
            ops |= found
    REFUSED.write_text("\n".join([f"# onnx {onnx.__version__}", *refused, ""]))
    print(f"onnx {onnx.__version__}: {len(CASES)} cases, {dict(counts)}, {len(ops)} ops")
