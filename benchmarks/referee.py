"""Judges a .pte from its own bytes and the TOSA it was built from, whoever made it.

Only the corrected cost comes from ethosc, so that a fault there cannot hide itself.
"""

from pathlib import Path

import numpy as np
import torch
import tosa_reference_model
from executorch.exir import schema
from executorch.exir._serialize._program import deserialize_pte_binary
from tosa.TosaGraph import TosaGraph

from benchmarks.cases.case import Samples
from benchmarks.measure import fidelity, run_vela
from benchmarks.store import Row

QUANTIZE = "quantized_decomposed::quantize_per_tensor"
DEQUANTIZE = "quantized_decomposed::dequantize_per_tensor"
DTYPES = {schema.ScalarType.CHAR: np.int8, schema.ScalarType.SHORT: np.int16}
FIXED_FLAGS = ("--config", "--system-config", "--memory-mode", "--accelerator-config")


def input_shapes(tosa: bytes) -> list[list[int]]:
    block = TosaGraph.GetRootAs(tosa).Regions(0).Blocks(0)
    tensors = (block.Tensors(i) for i in range(block.TensorsLength()))
    shapes = {t.Name(): [t.Shape(i) for i in range(t.ShapeLength())] for t in tensors}
    return [shapes[block.Inputs(i)] for i in range(block.InputsLength())]


def judge(
    pte: bytes,
    tosa: list[Path],
    flags: list[str],
    model: torch.nn.Module,
    samples: Samples,
    target: str,
    folder: Path,
) -> Row:
    """`npu` means one delegate, and no CPU work but (de)quantizing the program's own IO."""
    program = deserialize_pte_binary(pte).program
    plan = program.execution_plan[0]
    steps = [i.instr_args for i in plan.chains[0].instructions]
    kernels = [s for s in steps if isinstance(s, schema.KernelCall)]
    on_cpu = {plan.operators[k.op_index].name for k in kernels} - {QUANTIZE, DEQUANTIZE}
    calls = [s for s in steps if isinstance(s, schema.DelegateCall)]
    if on_cpu or len(calls) != 1:
        return {"status": "split", "delegates": len(calls), "cpu_ops": sorted(on_cpu)}

    delegate = plan.delegates[0]
    assert delegate.id == "EthosUBackend", f"no stock runtime has the backend {delegate.id}"
    assert not any(flag.startswith(FIXED_FLAGS) for flag in flags), "the system is fixed"
    row = run_vela(tosa[0], target, folder / "again", [*flags, "--output-format=raw"])
    assert row.pop("vela_cpu_ops") == 0, "Vela left operators on the CPU"
    blob = program.backend_delegate_data[delegate.processed.index].data
    with np.load(next((folder / "again").glob("*.npz"))) as again:
        for part in ("cmd_data", "weight_data"):
            assert again[part].tobytes() in blob, f"the {part} in the .pte is not from this TOSA"
    graph = tosa[0].read_bytes()
    shapes = input_shapes(graph)

    def run(inputs: list[np.ndarray]) -> list[np.ndarray]:
        held = dict(zip(plan.inputs, inputs, strict=True))
        for step in steps:
            if step is calls[0]:
                feed = [held[i].reshape(shape) for i, shape in zip(step.args, shapes, strict=False)]
                results, status = tosa_reference_model.run(graph, feed)
                assert status == tosa_reference_model.GraphStatus.TOSA_VALID, f"TOSA is {status}"
                held.update(zip(step.args[len(shapes) :], results, strict=True))
            elif isinstance(step, schema.KernelCall):
                scale, zero, low, high = (vars(plan.values[i].val) for i in step.args[1:5])
                scale, zero = scale["double_val"], zero["int_val"]
                x, out = held[step.args[0]], step.args[-1]
                if plan.operators[step.op_index].name == QUANTIZE:
                    levels = np.clip(np.rint(x / scale) + zero, low["int_val"], high["int_val"])
                    held[out] = levels.astype(DTYPES[plan.values[out].val.scalar_type])
                else:
                    held[out] = (x.astype(np.float64) - zero) * scale
        return [held[i] for i in plan.outputs]

    return {"status": "npu", **row, **fidelity(model, samples, run)}
