"""`ethosc.validate`: a compiled file against the model that it came from."""

from __future__ import annotations

import functools
import itertools
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ethosc import torch_private
from ethosc.errors import CompileWarning, InputError
from ethosc.export.delegate import Delegate
from ethosc.formats.metadata import Port
from ethosc.graph.camera import as_camera_gives
from ethosc.graph.fold import fold
from ethosc.graph.qparams import QParams
from ethosc.graph.saturation import Ranges, clamped, saturate
from ethosc.graph.signature import Signature, TensorSpec
from ethosc.importers import Source
from ethosc.ir import INT16, DType
from ethosc.metrics import Metric, mean_metric, metric_of
from ethosc.pipeline.evaluator import as_array
from ethosc.pipeline.feeding import reopened
from ethosc.pipeline.findings import blamed, place
from ethosc.pipeline.options import Options, Progress
from ethosc.pipeline.result import Result
from ethosc.program import Partition
from ethosc.quantize.calibration.samples import MAX_FIT, Samples
from ethosc.quantize.calibration.statistics import Statistics
from ethosc.quantize.calibration.streams import played
from ethosc.quantize.candidate import Candidate
from ethosc.quantize.methods.rounding import nearest_weights
from ethosc.quantize.outputs import slices_of_results
from ethosc.quantize.sensitivity import estimate_noise
from ethosc.report import Validation
from ethosc.report.data import Blame, MetricFigure
from ethosc.runtime import LoadedModel, ModelFile
from ethosc.runtime.kernels import dequantize
from ethosc.sim import Simulator

_SIMULATOR = "the file's command stream, in the simulator"
# An input or output does not suit the data if its step is off by more than this factor.
_MISCALIBRATED = 3


class _Compiled:
    """What `compile` returned. Any CPU ops run in PyTorch."""

    def __init__(self, program: Partition[Delegate]) -> None:
        self._program, self._simulator = program, functools.cache(Simulator)
        self.metadata = next((x.metadata for x in program.regions), None)
        ports = {port.name: port for x in program.regions for port in x.metadata.outputs}
        self.outputs = [ports.get(spec.name) for spec in program.signature.results]
        self.ports = [
            *(port for x in program.regions for port in x.metadata.inputs),
            *ports.values(),
        ]
        self.inputs = program.signature.arguments
        self._last: list[Any] | None = None

    def run(self, inputs: list[Tensor], signature: Signature) -> Sequence[Any]:
        own = replace(self._program.signature, state=self._program.signature.own_state)
        for x, spec in zip(inputs, self.inputs, strict=False):
            if x.shape != spec.shape:
                raise InputError(
                    f"{spec.name} was compiled for {spec.shape}, and is {tuple(x.shape)} in the "
                    "model. Give the example_inputs that the compile had."
                )
        self._last = self._program.run(
            own.fed_back(inputs, self._last),
            lambda x, levels: self._simulator(x.payload).run(levels),
        )
        return self._last


class _File:
    def __init__(self, file: ModelFile | LoadedModel) -> None:
        self._loaded = file if isinstance(file, LoadedModel) else LoadedModel(file)
        self._loaded.reset()
        program = self._loaded.program
        self.metadata = next((x.metadata for x in program.npu_calls if x.metadata), None)
        self.outputs = [endpoint.port for endpoint in self._loaded.outputs]
        self.ports = [endpoint.port for endpoint in (*program.inputs, *program.outputs)]
        self.inputs = [_spec(endpoint.port) for endpoint in self._loaded.inputs]

    def run(self, inputs: list[Tensor], signature: Signature) -> Sequence[Any]:
        arrays = list(map(as_array, inputs))
        if len(arrays) != len(self._loaded.inputs):
            # A .tflite lacks the inputs that the model never reads.
            wanted = {endpoint.port.name for endpoint in self._loaded.inputs}
            arrays = [
                x for x, s in zip(arrays, signature.arguments, strict=True) if s.name in wanted
            ]
        return [
            dequantize(x, port.scale, port.zero_point) if x.dtype.kind != "f" and port.scale else x
            for x, port in zip(self._loaded.run(arrays), self.outputs, strict=True)
        ]


@torch.no_grad()
@torch_private.without_autocast()
def validate(
    model: Any,
    compiled: Result | ModelFile | LoadedModel,
    data: Any,
    *,
    labels: Any = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    example_inputs: Any = None,
    stream: bool = False,
    metric: Metric | None = None,
    progress: Progress | None = None,
) -> Validation:
    """Runs `data` through the float model and through what `ethosc.compile` returned or saved.

    A model's own state always carries over. With `stream`, so does that which `state=` tied.
    `metric(wanted, got)` scores one sample's outputs, and the result has its mean.
    """
    if metric is not None and not callable(metric):
        raise InputError(f"metric must be a function of (wanted, got), not {metric!r}")
    runner = (
        _Compiled(compiled._artifact.program) if isinstance(compiled, Result) else _File(compiled)
    )
    metadata, notes = runner.metadata, list[str]()
    source, signature, samples = reopened(
        model,
        data,
        metadata,
        runner.inputs,
        notes,
        example_inputs=example_inputs,
        labels=labels,
        mean=mean,
        std=std,
    )
    pairs = metadata.callers_state if metadata else {}
    if stream:
        if not pairs and not signature.own_state:
            raise InputError("there is no state to feed back: compile the model with --state")
        signature = signature.with_state(pairs)
    if not (first := list(itertools.islice(samples, MAX_FIT))):
        raise InputError("there is no data to validate on")
    if len(runner.outputs) != len(signature.results):
        raise InputError(
            f"the file has {len(runner.outputs)} outputs and the model {len(signature.results)}: "
            "is it this model's?"
        )
    slices = slices_of_results(source.model, source.signature.with_state(pairs))
    meters = {
        index: slices[index].meter(spec.name, _limits(runner.outputs[index]))
        for index, spec in enumerate(signature.results)
        if spec.dtype
    }
    count, reference_run, given = 0, source.reference(), len(signature.arguments)
    ranges = {name: (low, high) for name, low, high in metadata.ranges} if metadata else {}
    scores = []
    references: Any = None
    outputs: Any = None
    for count, sample in enumerate(itertools.chain(first, samples), 1):
        references = reference_run(
            clamped(signature.fed_back(sample.inputs, references), signature.arguments, ranges)
        )
        references = clamped(references, signature.results, ranges)
        last = outputs and [torch.as_tensor(x) for x in outputs] if signature.state else None
        inputs = as_camera_gives(signature.fed_back(sample.inputs, last)[:given], signature)
        outputs = signature.as_model_gives(
            [
                torch.as_tensor(x) if isinstance(x, np.ndarray) else x
                for x in runner.run(inputs, signature)
            ]
        )
        wanted = [as_array(references[index]) for index in meters]
        got = [as_array(torch.as_tensor(outputs[index])) for index in meters]
        for meter, reference, actual in zip(meters.values(), wanted, got, strict=True):
            if reference.squeeze().shape != actual.squeeze().shape:
                raise InputError(
                    f"{meter.name} is {actual.shape} in the file, {reference.shape} in the model"
                )
            meter.add(reference, actual, None if sample.label is None else sample.label.numpy())
        if metric:
            got = [x.reshape(like.shape) for x, like in zip(got, wanted, strict=True)]
            scores.append(metric_of(metric, wanted, got))
        (progress or Options.progress)("Validating", count, None)
    errors = tuple(
        meter.result(range(count if signature.state else 0)) for meter in meters.values()
    )
    if first[0].label is not None and all(error.accuracy is None for error in errors):
        notes.append(
            "The labels were not used: no output holds one class, or one row of scores, for each."
        )
    for problem in filter(None, (meter.label_problem for meter in meters.values())):
        warnings.warn(problem, CompileWarning, stacklevel=4)
        notes.append(problem)
    blame: tuple[Blame, ...] = ()
    # No layer of a .tflite that came quantized is to blame, since ethosc has not rounded any.
    if not (source.original and source.model.is_quantized):
        blame, is_off = _estimated_blame(source, [x.inputs for x in first], runner.ports, ranges)
        if isinstance(compiled, Result) and not is_off:
            blame = compiled.report.blame
        else:
            notes.append(
                "Blame takes the scales of the inputs and outputs from the file. The file holds "
                "no inner scales, so those are estimated from this data."
            )
    figure = MetricFigure(mean_metric(scores)) if metric else None
    return Validation(_SIMULATOR, count, errors, blame, tuple(notes), figure)


def _spec(port: Port) -> TensorSpec:
    dtype = getattr(torch, port.dtype, None) if port.scale is None else torch.float32
    return TensorSpec(port.name, port.shape, dtype)


def _quant(port: Port | None) -> QParams | None:
    if port is None or port.scale is None or port.dtype not in DType.__members__:
        return None
    return QParams(port.scale, port.zero_point, DType[port.dtype])


def _limits(port: Port | None) -> tuple[float, float] | None:
    return quant.limits if (quant := _quant(port)) else None


def _estimated_blame(
    source: Source, samples: Samples, ports: Sequence[Port], ranges: Ranges
) -> tuple[tuple[Blame, ...], bool]:
    """The blame, and whether the file's range for any input or output is unsuited to the data."""
    signature = source.signature
    names = {spec.name for spec in (*signature.inputs, *signature.outputs) if spec.is_float}
    model = saturate(fold(source.model), signature, {x: ranges[x] for x in ranges if x in names})
    kept = list(played(model.run, signature, samples))
    statistics = Statistics(model, kept, signature.state)
    stored = {port.name: quant for port in ports if (quant := _quant(port))}
    is_wide = all(quant.dtype is INT16 for quant in stored.values())
    edges = {
        statistics.owners[call]: stored[spec.name]
        for call, spec in model.edges(signature)
        if spec.name in stored and statistics.owners.get(call) in statistics.specs
    }
    dtypes = dict.fromkeys(statistics.specs if is_wide else (), INT16)
    dtypes |= {call: quant.dtype for call, quant in edges.items()}
    candidate = Candidate(model, nearest_weights(model), statistics, dtypes)

    advice = {}
    for call, quant in edges.items():
        suited = candidate.quants[call]
        if max(quant.scale / suited.scale, suited.scale / quant.scale) > _MISCALIBRATED:
            low, high = statistics.seen(call)
            advice[place(call.origin)] = (
                f"the file stores it from {quant.low:.3g} to {quant.high:.3g}, but this data goes "
                f"from {low:.3g} to {high:.3g}: calibrate on data like this"
            )
    if not advice.keys().isdisjoint(place(call.origin) for call in model.inputs):
        # Every later range was calibrated on the same unsuitable inputs, so they are the cause.
        edges = {call: quant for call, quant in edges.items() if call in model.inputs}
    noise = estimate_noise(candidate, signature, kept, in_detail=False, quants=edges)
    losses = blamed(noise, candidate, signature)
    return tuple(replace(x, advice=advice.get(x.place, x.advice)) for x in losses), bool(advice)
