"""`ethosc.validate`: a compiled file against the model that it came from."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ethosc.data.samples import SampleReader
from ethosc.errors import InputError
from ethosc.export.artifact import Delegate
from ethosc.formats.metadata import Port
from ethosc.graph.camera import as_camera_gives
from ethosc.graph.fold import fold
from ethosc.graph.model import Model
from ethosc.graph.qparams import QParams
from ethosc.graph.signature import Signature
from ethosc.graph.structure import Structure
from ethosc.importers import import_model
from ethosc.ir import INT16, DType
from ethosc.lower.program import Partition
from ethosc.pipeline import reporting
from ethosc.pipeline.evaluator import as_array
from ethosc.pipeline.options import Options, Progress
from ethosc.pipeline.result import Result
from ethosc.pipeline.stages import KEPT_SAMPLES
from ethosc.quantize.candidate import Candidate
from ethosc.quantize.outputs import output_parts
from ethosc.quantize.statistics import Statistics
from ethosc.report import Validation
from ethosc.report.accuracy import Meter
from ethosc.report.data import Blame
from ethosc.runtime import LoadedModel, ModelFile
from ethosc.runtime.kernels import dequantize
from ethosc.sim import Simulator

_SIMULATOR = "the file's command stream, in the simulator"


class _Compiled:
    """What `compile` returned. Any CPU ops run in PyTorch."""

    def __init__(self, program: Partition[Delegate]) -> None:
        self._program, self._simulator = program, functools.cache(Simulator)
        self.metadata = next((x.metadata for x in program.regions), None)
        ports = {port.name: port for x in program.regions for port in x.metadata.outputs}
        self.outputs = [ports.get(spec.name) for spec in program.signature.outputs]

    def run(self, inputs: list[Tensor], signature: Signature) -> Sequence[Any]:
        return self._program.run(inputs, lambda x, levels: self._simulator(x.payload).run(levels))


class _File:
    def __init__(self, file: ModelFile) -> None:
        self._loaded = LoadedModel(file)
        self._program = program = self._loaded.program
        self.metadata = next((x.metadata for x in program.npu_calls if x.metadata), None)
        self.outputs = [endpoint.port for endpoint in program.outputs]
        self.ports = [endpoint.port for endpoint in (*program.inputs, *program.outputs)]

    def run(self, inputs: list[Tensor], signature: Signature) -> Sequence[Any]:
        arrays = list(map(as_array, inputs))
        if len(arrays) != len(self._program.inputs):
            # A .tflite lacks the inputs that the model never reads.
            wanted = {endpoint.port.name for endpoint in self._program.inputs}
            arrays = [x for x, s in zip(arrays, signature.inputs, strict=True) if s.name in wanted]
        return [
            dequantize(x, port.scale, port.zero_point) if x.dtype.kind != "f" and port.scale else x
            for x, port in zip(self._loaded.run(arrays), self.outputs, strict=True)
        ]


@torch.no_grad()
def validate(
    model: Any,
    compiled: Result | ModelFile,
    data: Any,
    *,
    labels: Any = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    example_inputs: Any = None,
    progress: Progress | None = None,
) -> Validation:
    """Runs `data` through the float model and through what `ethosc.compile` returned or saved."""
    runner = (
        _Compiled(compiled._artifact.program) if isinstance(compiled, Result) else _File(compiled)
    )
    metadata, notes = runner.metadata, list[str]()
    if metadata and metadata.pixels and mean is None and std is None:
        mean, std = metadata.pixels
    reader = SampleReader(data, notes, mean=mean, std=std, labels=labels)
    source = import_model(model, example_inputs, reader, notes)
    signature, samples = source.signature, reader.read(source.signature.inputs)
    if metadata:
        signature = replace(
            signature, images=metadata.images, nhwc=metadata.nhwc, pixels=metadata.pixels
        )
    if not (first := list(itertools.islice(samples, KEPT_SAMPLES))):
        raise InputError("there is no data to validate on")
    if len(runner.outputs) != len(signature.outputs):
        raise InputError(
            f"the file has {len(runner.outputs)} outputs and the model {len(signature.outputs)}: "
            "is it this model's?"
        )
    meters = {
        index: Meter(
            spec.name, output_parts(source.model.outputs[index]), _limits(runner.outputs[index])
        )
        for index, spec in enumerate(signature.outputs)
        if spec.dtype
    }
    count, reference_run = 0, source.reference()
    for count, sample in enumerate(itertools.chain(first, samples), 1):
        references = reference_run(sample.inputs)
        outputs = runner.run(as_camera_gives(sample.inputs, signature), signature)
        for index, meter in meters.items():
            reference, actual = as_array(references[index]), np.asarray(outputs[index])
            if reference.squeeze().shape != actual.squeeze().shape:
                raise InputError(
                    f"{meter.name} is {actual.shape} in the file, {reference.shape} in the model"
                )
            meter.add(reference, actual, None if sample.label is None else sample.label.numpy())
        (progress or Options.progress)("Validating", count, None)
    errors = tuple(meter.result() for meter in meters.values())
    if first[0].label is not None and all(error.accuracy is None for error in errors):
        notes.append(
            "The labels were not used: no output holds one class, or one row of scores, for each."
        )
    if isinstance(runner, _File):
        blame = _estimated_blame(fold(source.model), [x.inputs for x in first], runner.ports)
        notes.append(
            "The file holds no inner ranges, so blame is estimated with ranges from this data."
        )
    elif isinstance(compiled, Result):
        blame = compiled.report.blame
    return Validation(_SIMULATOR, count, errors, blame, tuple(notes))


def _limits(port: Port | None) -> tuple[float, float] | None:
    if port is None or port.scale is None or port.dtype not in DType.__members__:
        return None
    return QParams(port.scale, port.zero_point, DType[port.dtype]).limits


def _estimated_blame(
    model: Model, kept: list[tuple[Tensor, ...]], ports: Sequence[Port]
) -> tuple[Blame, ...]:
    statistics = Statistics(Structure(model))
    statistics.observe(kept)
    wide = all(port.dtype == "int16" for port in ports if port.scale)
    dtypes = dict.fromkeys(statistics.needs, INT16) if wide else {}
    return reporting.blamed(Candidate(model, statistics.quants(dtypes, clip=False)), kept)
