"""Measures ExecuTorch's own Arm backend, with its default int8 settings."""

import time
from pathlib import Path

import torch
from executorch.backends.arm.ethosu import EthosUCompileSpec, EthosUPartitioner
from executorch.backends.arm.quantizer import EthosUQuantizer, get_symmetric_quantization_config
from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from benchmarks.cases.case import Case, Samples
from benchmarks.measure import for_size
from benchmarks.referee import judge
from benchmarks.store import Row
from benchmarks.targets import TARGETS


def spec_for(target: str) -> EthosUCompileSpec:
    return EthosUCompileSpec(target, *TARGETS[target])


def quantized(
    exported: torch.export.ExportedProgram, samples: Samples, spec: EthosUCompileSpec
) -> torch.fx.GraphModule:
    quantizer = EthosUQuantizer(spec)
    quantizer.set_global(get_symmetric_quantization_config())
    observed = prepare_pt2e(exported.module(check_guards=False), quantizer)
    for sample in samples:
        observed(*sample)
    return convert_pt2e(observed)


def build(
    exported: torch.export.ExportedProgram, samples: Samples, target: str, keep: Path | None = None
) -> bytes:
    """The .pte. Its TOSA is left in `keep`."""
    spec = spec_for(target)
    if keep:
        spec.dump_intermediate_artifacts_to(str(keep))
    edge = to_edge_transform_and_lower(
        torch.export.export(quantized(exported, samples, spec), samples[0]),
        partitioner=[EthosUPartitioner(spec)],
        compile_config=EdgeCompileConfig(_check_ir_validity=False),
    )
    return edge.to_executorch().buffer


def flow(case: Case, target: str, folder: Path, *, also_size: bool = False) -> Row:
    model, samples = case.build()
    exported = torch.export.export(model, samples[0])
    start = time.perf_counter()
    pte = build(exported, samples, target, folder / "kept")
    seconds = round(time.perf_counter() - start, 1)
    tosa = list(folder.glob("kept/out.tosa"))
    row = judge(pte, tosa, [], case.build()[0], samples, target, folder)
    if also_size and row["status"] == "npu":
        row["size"] = for_size(tosa[0], target, folder, ["--output-format=raw"])
    return row | {"seconds": seconds}
