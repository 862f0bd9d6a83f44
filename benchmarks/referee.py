"""Judges a .pte from its own bytes and the TOSA it was built from, whoever made it.

The outputs come from the TOSA reference model, so that a fault in ethosc cannot hide itself. A
stream that is not Vela's for that TOSA must give the same outputs in the simulator.
"""

from pathlib import Path

import numpy as np
import torch
import tosa_reference_model
from executorch.exir import schema
from executorch.exir._serialize._program import deserialize_pte_binary
from tosa.TosaGraph import TosaGraph

from benchmarks.cases.case import Samples
from benchmarks.measure import fidelity, run_vela, timed
from benchmarks.store import Row
from benchmarks.targets import TARGETS
from ethosc.runtime import read_program
from ethosc.sim import Simulator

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
    payload = read_program(pte).npu_calls[0].payload
    with np.load(next((folder / "again").glob("*.npz"))) as again:
        velas = again["cmd_data"].tobytes(), again["weight_data"].tobytes()
    row |= timed(payload, target)
    simulators = []
    if not all(part in pte for part in velas):
        assert "cycles" in row, "Vela's estimate does not hold for bytes that are not Vela's"
        simulators.append(simulator := Simulator(payload))
        is_dedicated = TARGETS[target][1].startswith("Dedicated_Sram")
        sram = simulator.fast_scratch_size if is_dedicated else payload.scratch_size
        row |= {
            "sram_kib": round(sram / 1024, 2),
            "flash_kib": round(len(payload.weights) / 1024, 2),
        }
    graph = tosa[0].read_bytes()
    shapes = input_shapes(graph)

    def run(inputs: list[np.ndarray]) -> list[np.ndarray]:
        held = dict(zip(plan.inputs, inputs, strict=True))
        for step in steps:
            if step is calls[0]:
                feed = [held[i].reshape(shape) for i, shape in zip(step.args, shapes, strict=False)]
                results, status = tosa_reference_model.run(graph, feed)
                assert status == tosa_reference_model.GraphStatus.TOSA_VALID, f"TOSA is {status}"
                # The first sample is enough to tell that the bytes belong to this TOSA.
                if simulators:
                    pairs = zip(simulators.pop().run(feed), results, strict=True)
                    is_same = all(np.array_equal(np.ravel(a), np.ravel(b)) for a, b in pairs)
                    assert is_same, "the stream in the .pte is not from this TOSA"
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
