"""Compare the simulator with TFLite's reference kernels on the MLPerf Tiny models.

    python benchmarks/simulator_mlperf_tiny.py FOLDER

FOLDER holds the int8 .tflite files of github.com/mlcommons/tiny. Vela compiles them, so ethosc
has no part in the command streams. A softmax hides small errors, so each model is also cut
before it, and before its fully connected layer.
"""

import argparse
import sys
from pathlib import Path

import numpy as np

from ethosc.export import tflite
from ethosc.formats.metadata import Metadata
from ethosc.runtime import LoadedModel

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))
from tflite_models import pack, run_reference, structure, unpack
from tosa_graphs import SYSTEMS, vela

SAMPLES = 20
CUTS = {"features": 2, "logits": 1, "softmax": 0}
"""How many operators to drop from the end."""


def cut(original: bytes, dropped: int) -> bytes:
    model = unpack(original)
    graph = model.subgraphs[0]
    graph.operators = graph.operators[: len(graph.operators) - dropped]
    graph.outputs = graph.operators[-1].outputs
    model.signatureDefs = None
    for tensor in graph.tensors:
        tensor.shapeSignature = None
    return pack(model)


def fully_connected(original: bytes, features: np.ndarray, *, rounds_twice: bool) -> np.ndarray:
    """The logits by TFLite's formula, with one rounding of the scaled sum or with two."""
    model = unpack(original)
    graph = model.subgraphs[0]
    operator = graph.operators[-2]
    x, w, b, y = (graph.tensors[index] for index in (*operator.inputs, *operator.outputs))
    weights = model.buffers[w.buffer].data.view(np.int8).reshape(w.shape).astype(np.int64)
    centred = features.reshape(len(features), -1).astype(np.int64) - x.quantization.zeroPoint
    sums = centred @ weights.T + model.buffers[b.buffer].data.view(np.int32)
    x_scale, w_scale, y_scale = (t.quantization.scale.astype(np.float64) for t in (x, w, y))
    fraction, exponent = np.frexp(x_scale * w_scale / y_scale)
    product = sums * np.rint(fraction * 2**31).astype(np.int64)
    if rounds_twice:
        high = (product + (1 << 30)) >> 31
        scaled = np.sign(high) * ((np.abs(high) + (1 << (-exponent - 1))) >> -exponent)
    else:
        scaled = (product + (np.int64(1) << (30 - exponent))) >> (31 - exponent)
    return np.clip(scaled + y.quantization.zeroPoint, -128, 127)


def rewritten(loaded: LoadedModel) -> bytes:
    """The same payload in the container that ethosc writes."""
    program = loaded.program
    payload = program.npu_calls[0].payload
    ports = (tuple(each.port for each in side) for side in (program.inputs, program.outputs))
    return tflite.write(payload, Metadata("", "", "", payload.fast_scratch_size, *ports))


def compare(path: Path) -> None:
    original = path.read_bytes()
    graph = unpack(original).subgraphs[0]
    shape = graph.tensors[graph.inputs[0]].shape
    inputs = np.random.default_rng(0).integers(-128, 128, (SAMPLES, *shape), np.int8)
    print(path.name)
    simulated, expected = {}, {}
    for name, dropped in CUTS.items():
        model = cut(original, dropped)
        expected[name] = np.concatenate([run_reference(model, [x])[0] for x in inputs])
        results, same_structure = [], True
        for system in SYSTEMS:
            compiled = bytes(vela(model, system, "TFLite").model)
            loaded = LoadedModel(compiled)
            results.append(np.concatenate([loaded.run([x])[0] for x in inputs]))
            same_structure &= structure(rewritten(loaded)) == structure(compiled)
        simulated[name] = results[0]
        errors = np.abs(np.array(results, np.int64) - expected[name]).max(axis=0)
        print(
            f"  {name:9} {np.count_nonzero(errors)} of {errors.size:,} differ on any of "
            f"{len(SYSTEMS)} systems, by at most {errors.max()}; "
            f"ethosc's container matches Vela's: {same_structure}"
        )
    for who, outputs, twice in (("simulator", simulated, True), ("TFLite", expected, False)):
        logits = fully_connected(original, outputs["features"], rounds_twice=twice)
        equal = np.array_equal(logits, outputs["logits"])
        print(f"  {who} logits equal the formula with {1 + twice} roundings: {equal}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    if not (paths := sorted(folder.glob("*.tflite"))):
        parser.error(f"{folder} holds no .tflite file")
    for path in paths:
        compare(path)


if __name__ == "__main__":
    main()
