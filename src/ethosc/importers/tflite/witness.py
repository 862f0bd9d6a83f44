"""Runs the original in LiteRT's reference kernels, to find shapes, check ops and measure error."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from ethosc.errors import is_out_of_memory
from ethosc.formats import tflite_model
from ethosc.formats.tflite_model import Encoding
from ethosc.graph.model import Call, Model
from ethosc.graph.signature import Signature
from ethosc.importers.tflite.tensors import real, stored
from ethosc.ir import Origin
from ethosc.messages import summary
from ethosc.runtime.litert import LiteRtError, LiteRtModel

STATEFUL_CALLS = 4
# An inexact operator may have this relative error, plus this many quantization steps.
_SHARE, _LEVELS = 0.05, 1.5
# LiteRT rounds these differently from TFLite Micro and Vela.
_DISPUTED = ("FULLY_CONNECTED", "UNIDIRECTIONAL_SEQUENCE_LSTM")


class Imported(Protocol):
    """The result of importing the main graph, which `Witness.disagreements` checks."""

    model: Model
    signature: Signature
    exact: bool
    kept: dict[int, str]
    positions: dict[Origin, int]
    tensors: dict[Call, int]


class Witness:
    def __init__(self, model: Any, given: Sequence[Tensor]) -> None:
        self._model, self._graph = model, model.subgraphs[0]
        self._encodings = list(map(Encoding.of, self._graph.tensors))
        self.unknown = _misread_operators(model)
        """The positions of the operators that LiteRT cannot run."""
        try:
            self.calls = self._record(given)
            """The values of the main graph's tensors in each run.

            Stateful models run a few times.
            """
        except LiteRtError:
            more = _refused_operators(model, self.unknown, with_sizes=False)
            if not (more := more or _refused_operators(model, self.unknown, with_sizes=True)):
                raise
            self.unknown = sorted([*self.unknown, *more])
            self.calls = self._record(given)
        self.example = tuple(self._real(index, self.calls[0]) for index in self._graph.inputs)

    @property
    def is_complete(self) -> bool:
        """Whether LiteRT gives the results that TFLite Micro would."""
        operators = ((graph, x) for graph in self._model.subgraphs for x in graph.operators)
        return not self.unknown and not any(self._is_disputed(*each) for each in operators)

    def _is_disputed(self, graph: Any, operator: Any) -> bool:
        name = tflite_model.operator_name(self._model, operator)
        return name in _DISPUTED and bool(Encoding.of(graph.tensors[operator.outputs[0]]).scale)

    def _record(self, given: Sequence[Tensor]) -> list[dict[int, np.ndarray]]:
        """Runs the model and records its tensors. Noise replaces unknown operators' results."""
        model = _without(self._model, self.unknown)
        graph, self._content = model.subgraphs[0], tflite_model.pack(model)
        has_state = any(x.isVariable for x in graph.tensors)
        has_state |= Encoding("resource") in self._encodings
        random, made = np.random.default_rng(0), (i for x in graph.operators for i in x.outputs)
        wanted = [i for i in (*graph.inputs, *made) if self._encodings[i].is_numeric]
        wanted = [i for i in dict.fromkeys(wanted) if 0 not in graph.tensors[i].shape]
        interpreter, calls = LiteRtModel(self._content, keeps_all=True), []
        for number in range(STATEFUL_CALLS if has_state else 1):
            inputs = {i: _noise(graph.tensors[i], random) for i in graph.inputs}
            if given and not number:
                inputs |= self._feed(given)
            calls.append(interpreter.held(inputs, wanted))
        return calls

    def start(self) -> Callable[[Sequence[Tensor]], list[Any]]:
        outputs, interpreter = self._graph.outputs, LiteRtModel(self._content)

        def run(inputs: Sequence[Tensor]) -> list[Any]:
            results = zip(outputs, interpreter.run(self._feed(inputs), outputs), strict=True)
            return [real(self._encodings[index], x) for index, x in results]

        return run

    @torch.no_grad()
    def disagreements(self, imported: Imported) -> dict[int, str]:
        """The operators that do not give LiteRT's result from LiteRT's operands."""
        found: dict[int, str] = {}
        outputs = None
        waiting: deque[Call] = deque()
        for tensors in self.calls:

            def witnessed(call: Call, value: Any, tensors: Any = tensors) -> Any:
                waiting.popleft()
                value = rounded_as_stored(call, value)
                if (index := imported.tensors.get(call, -1)) not in tensors:
                    return value
                wanted, position = self._real(index, tensors), imported.positions.get(call.origin)
                if position is None or position in imported.kept or position in self.unknown:
                    return wanted
                operator = self._graph.operators[position]
                is_strict = imported.exact and not (
                    self._is_disputed(self._graph, operator)
                    or tflite_model.subgraph_fields(operator)
                )
                if not _agrees(value, wanted, call.quant.scale if call.quant else 0, is_strict):
                    found[position] = "ethosc's conversion of it does not give LiteRT's result"
                return wanted

            inputs = [self._real(index, tensors) for index in self._graph.inputs]
            inputs = list(imported.signature.fed_back(inputs, outputs))
            waiting.extend(imported.model.calls)
            try:
                outputs = imported.model.run(inputs, witnessed)
            except RuntimeError as error:
                # Shape inference accepts some operands that the kernel refuses, such as mixed
                # types.
                position = imported.positions.get(waiting[0].origin) if waiting else None
                if position is None or position in imported.kept or is_out_of_memory(error):
                    raise
                return found | {
                    position: f"ethosc's conversion of it cannot run ({summary(error)})"
                }
        return found

    def _feed(self, inputs: Sequence[Tensor]) -> dict[int, np.ndarray]:
        """Encodes float inputs as the file stores them. Integer inputs are already quantized."""
        feed = {}
        for index, x in zip(self._graph.inputs, inputs, strict=True):
            encoding = self._encodings[index]
            feed[index] = stored(encoding if x.is_floating_point() else Encoding(encoding.dtype), x)
        return feed

    def _real(self, index: int, tensors: Mapping[int, np.ndarray]) -> Tensor:
        return real(self._encodings[index], tensors[index])


def rounded_as_stored(call: Call, value: Any) -> Any:
    if not call.quant:
        return value
    levels = call.quant.quantize(value.double().numpy())
    return torch.as_tensor(call.quant.dequantize(levels)).to(value.dtype)


def _agrees(actual: Tensor, wanted: Tensor, step: float, is_strict: bool) -> bool:
    if not wanted.is_floating_point():
        return int((actual != wanted).sum()) <= (0 if is_strict else wanted.numel() // 10)
    if is_strict and step:
        return bool(((actual - wanted).abs() < step / 2).all())
    finite = wanted.isfinite()
    error, size = (float(x[finite].double().norm()) for x in (actual - wanted, wanted))
    return error <= _SHARE * size + (_LEVELS * step or 1e-4) * wanted.numel() ** 0.5


def _noise(tensor: Any, random: np.random.Generator) -> np.ndarray:
    """Random data for an input.

    Unquantized integers may be indices, so they are all zero. The exception is uint8, which is more
    likely to hold pixels.
    """
    encoding, shape = Encoding.of(tensor), tensor.shape
    dtype = np.dtype(encoding.dtype)
    if encoding.scale is None and dtype != np.uint8:
        values = random.standard_normal(shape) * (dtype.kind in "fb")
        return np.asarray(values > 0 if dtype.kind == "b" else values, dtype)
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    values = random.normal((low + high + 2 * encoding.zero_point) / 4, (high - low) / 6, shape)
    return np.asarray(np.clip(np.rint(values), low, high), dtype)


def _misread_operators(model: Any) -> list[int]:
    """The positions of SVDFs with int8 state, which LiteRT misreads as int16.

    TFLite Micro supports both types.
    """
    graph = model.subgraphs[0]
    return [
        position
        for position, x in enumerate(graph.operators)
        if tflite_model.operator_name(model, x) == "SVDF"
        and any(Encoding.of(graph.tensors[i]).dtype == "int8" for i in x.inputs[4:])
    ]


def _refused_operators(model: Any, known: Sequence[int], *, with_sizes: bool) -> list[int]:
    """The positions of the other operators that LiteRT fails on when it is given each alone.

    An operator with computed sizes then gets zeros for them, and may fail though it is valid. So
    those are tried only `with_sizes`.
    """
    found, random, graph = [], np.random.default_rng(0), model.subgraphs[0]
    for position, operator in enumerate(graph.operators):
        tensors = [graph.tensors[i] for i in (*operator.inputs, *operator.outputs) if i >= 0]
        if position in known or not tensors or not all(Encoding.of(x).is_numeric for x in tensors):
            continue
        content, places = tflite_model.single_operator(model, position)
        read = {i: graph.tensors[i] for i in operator.inputs if i >= 0}
        computed = {i: x for i, x in read.items() if not tflite_model.is_constant(model, x)}
        has_sizes = any(Encoding.of(x) == Encoding("int32") for x in computed.values())
        if has_sizes and not with_sizes and not tflite_model.is_custom(model, operator):
            continue
        try:
            LiteRtModel(content).run(
                {places[i]: _noise(x, random) for i, x in computed.items()}, []
            )
        except LiteRtError as error:
            # A crash or a timeout suggests a damaged file, where every operator might be as slow.
            if error.has_crashed:
                raise
            found.append(position)
    return found


def _without(model: Any, positions: Sequence[int]) -> Any:
    """A copy of the model without these operators. Their results become extra inputs."""
    model, graph = copy.copy(model), copy.copy(model.subgraphs[0])
    model.subgraphs = [graph, *model.subgraphs[1:]]
    model.metadata, model.metadataBuffer, model.signatureDefs = [], None, []
    made = (index for at in positions for index in graph.operators[at].outputs)
    graph.inputs = [*graph.inputs, *(i for i in made if Encoding.of(graph.tensors[i]).is_numeric)]
    graph.operators = [x for at, x in enumerate(graph.operators) if at not in positions]
    return model
