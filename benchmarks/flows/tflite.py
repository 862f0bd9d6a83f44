"""Measures PyTorch -> LiteRT -> full int8 -> Vela. Needs an environment with litert-torch."""

from pathlib import Path

import litert_torch
import numpy as np
from ai_edge_litert.interpreter import Interpreter
from ai_edge_quantizer import calibrator, quantizer, recipe
from ai_edge_quantizer.utils.qsv_utils import min_max_update

from benchmarks.cases.case import Case
from benchmarks.measure import fidelity, for_size, run_vela, timed
from benchmarks.store import Row
from ethosc.runtime import read_program


def flow(case: Case, target: str, folder: Path, *, also_size: bool = False) -> Row:
    model, samples = case.build()
    floating, quantized = folder / "float.tflite", folder / "int8.tflite"
    litert_torch.convert(model, samples[0]).export(str(floating))
    job = quantizer.Quantizer(str(floating), recipe.static_wi8_ai8())
    feeds = [{f"args_{i}": x.numpy() for i, x in enumerate(sample)} for sample in samples]
    # True ranges, as TensorFlow's converter takes them. The default is a moving average,
    # which clips badly on so few samples and would flatter every other flow.
    ranges = calibrator.Calibrator(str(floating), num_threads=1, qsv_update_func=min_max_update)
    ranges.calibrate({"serving_default": feeds}, job._recipe_manager)
    job.quantize(ranges.get_model_qsvs()).export_model(str(quantized))

    row = run_vela(quantized, target, folder / "vela", [])
    if cpu_ops := row.pop("vela_cpu_ops"):
        return {"status": "split", "cpu_op_count": cpu_ops}
    (call,) = read_program(next((folder / "vela").glob("*.tflite"))).npu_calls
    row |= timed(call.payload, target)
    if also_size:
        row["size"] = for_size(quantized, target, folder)
    runner = Interpreter(str(quantized)).get_signature_runner()

    def run(inputs: list[np.ndarray]) -> list[np.ndarray]:
        feed = {}
        for index, x in enumerate(inputs):
            detail = runner.get_input_details()[f"args_{index}"]
            scale, zero = detail["quantization"]
            feed[f"args_{index}"] = np.clip(np.rint(x / scale) + zero, -128, 127).astype(np.int8)
        outputs = []
        for name, y in sorted(runner(**feed).items()):
            scale, zero = runner.get_output_details()[name]["quantization"]
            outputs.append((y.astype(np.float64) - zero) * scale if scale else y)
        return outputs

    return {"status": "npu", **row, **fidelity(model, samples, run)}
