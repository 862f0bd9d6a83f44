"""The original in LiteRT's reference kernels: for shapes, to check the import, and to judge by."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from ethosc.errors import is_out_of_memory
from ethosc.formats import tflite_model
from ethosc.formats.tflite_model import Encoding
from ethosc.graph.model import Call
from ethosc.messages import summary
from ethosc.runtime.litert import LiteRtError, LiteRtModel

if TYPE_CHECKING:
    from ethosc.importers.tflite.graph import Importer

STATEFUL_CALLS = 4
# An operator's result may be off by this share of itself, and by this many levels besides.
_SHARE, _LEVELS = 0.05, 1.5


def real(encoding: Encoding, stored: np.ndarray) -> Tensor:
    return torch.from_numpy(np.array(encoding.decode(stored)))


def stored(encoding: Encoding, x: Tensor) -> np.ndarray:
    return encoding.encode(x.detach().numpy())


class Witness:
    def __init__(self, model: Any, given: Sequence[Tensor]) -> None:
        self._graph = graph = model.subgraphs[0]
        self.unknown = _unknown_operators(model)
        names = (tflite_model.operator_name(model, graph.operators[at]) for at in self.unknown)
        self.unknown_names = list(dict.fromkeys(names))
        self._content = tflite_model.pack(_without(model, self.unknown))
        self._encodings = list(map(Encoding.of, graph.tensors))

        has_state = any(x.isVariable for x in graph.tensors)
        has_state |= Encoding("resource") in self._encodings
        random, made = np.random.default_rng(0), (i for x in graph.operators for i in x.outputs)
        wanted = [i for i in (*graph.inputs, *made) if self._encodings[i].is_numeric]
        wanted = [i for i in dict.fromkeys(wanted) if 0 not in graph.tensors[i].shape]
        interpreter = LiteRtModel(self._content, keeps_all=True)
        self.calls: list[dict[int, np.ndarray]] = []
        """For a few calls in a row, what each tensor of the main graph held."""
        for number in range(STATEFUL_CALLS if has_state else 1):
            inputs = {
                i: _noise(self._encodings[i], graph.tensors[i].shape, random) for i in graph.inputs
            }
            if given and not number:
                inputs = dict(zip(inputs, map(self._levels, inputs, given), strict=True))
            self.calls.append(dict(zip(wanted, interpreter.run(inputs, wanted), strict=True)))
        self.example = tuple(self._real(index, self.calls[0]) for index in graph.inputs)

    def start(self) -> Callable[[Sequence[Tensor]], list[Any]]:
        graph, interpreter = self._graph, LiteRtModel(self._content)

        def run(inputs: Sequence[Tensor]) -> list[Any]:
            given = dict(zip(graph.inputs, map(self._levels, graph.inputs, inputs), strict=True))
            results = zip(graph.outputs, interpreter.run(given, graph.outputs), strict=True)
            return [real(self._encodings[index], x) for index, x in results]

        return run

    @torch.no_grad()
    def disagreements(self, importer: Importer) -> dict[int, str]:
        """The operators that do not give LiteRT's result from LiteRT's operands."""
        found: dict[int, str] = {}
        outputs = None
        waiting: deque[Call] = deque()
        for tensors in self.calls:

            def witnessed(call: Call, value: Any, tensors: Any = tensors) -> Any:
                waiting.popleft()
                if call.quant:
                    levels = call.quant.quantize(value.double().numpy())
                    value = torch.as_tensor(call.quant.dequantize(levels)).to(value.dtype)
                if (index := importer.tensors.get(call, -1)) not in tensors:
                    return value
                wanted, position = self._real(index, tensors), importer.positions.get(call.origin)
                is_imported = position is not None and position not in importer.kept
                if is_imported and not _is_close(
                    value, wanted, call.quant.scale if call.quant else 0
                ):
                    found[position] = "as ethosc reads it, it does not give LiteRT's result"  # type: ignore[index]
                return wanted

            inputs = [self._real(index, tensors) for index in self._graph.inputs]
            inputs = list(importer.signature.fed_back(inputs, outputs))
            waiting.extend(importer.model.calls)
            try:
                outputs = importer.model.run(inputs, witnessed)
            except RuntimeError as error:
                # Shape inference lets operands through that the kernel refuses, as of mixed types.
                position = importer.positions.get(waiting[0].origin) if waiting else None
                if position is None or position in importer.kept or is_out_of_memory(error):
                    raise
                return found | {position: f"as ethosc reads it, it cannot run ({summary(error)})"}
        return found

    def _levels(self, index: int, x: Tensor) -> np.ndarray:
        """Integers are taken for levels."""
        encoding = self._encodings[index]
        return stored(encoding if x.is_floating_point() else Encoding(encoding.dtype), x)

    def _real(self, index: int, tensors: dict[int, np.ndarray]) -> Tensor:
        return real(self._encodings[index], tensors[index])


def _is_close(actual: Tensor, wanted: Tensor, step: float) -> bool:
    if not wanted.is_floating_point():
        return int((actual != wanted).sum()) <= wanted.numel() // 10
    finite = wanted.isfinite()
    error, size = (float(x[finite].double().norm()) for x in (actual - wanted, wanted))
    return error <= _SHARE * size + (_LEVELS * step or 1e-4) * wanted.numel() ** 0.5


def _noise(encoding: Encoding, shape: Sequence[int], random: np.random.Generator) -> np.ndarray:
    """Plain integers may be indices, so they are zeros. Bytes are likelier to be pixels."""
    dtype = np.dtype(encoding.dtype)
    if encoding.scale is None and dtype != np.uint8:
        values = random.standard_normal(shape) * (dtype.kind in "fb")
        return np.asarray(values > 0 if dtype.kind == "b" else values, dtype)
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    values = random.normal((low + high + 2 * encoding.zero_point) / 4, (high - low) / 6, shape)
    return np.asarray(np.clip(np.rint(values), low, high), dtype)


def _unknown_operators(model: Any) -> list[int]:
    """The positions of the custom operators that LiteRT cannot run."""
    found = []
    for position, operator in enumerate(model.subgraphs[0].operators):
        if tflite_model.is_custom(model, operator):
            try:
                LiteRtModel(tflite_model.single_operator(model, position)[0]).run({}, [])
            except LiteRtError:
                found.append(position)
    return found


def _without(model: Any, positions: Sequence[int]) -> Any:
    """The model with zeros in place of these operators' results."""
    model, graph = copy.copy(model), copy.copy(model.subgraphs[0])
    model.subgraphs, model.buffers = [graph, *model.subgraphs[1:]], list(model.buffers)
    model.metadata, model.metadataBuffer, model.signatureDefs = [], None, []
    graph.tensors = list(map(copy.copy, graph.tensors))
    for index in (index for at in positions for index in graph.operators[at].outputs):
        tensor = graph.tensors[index]
        if (encoding := Encoding.of(tensor)).is_numeric:
            tflite_model.make_constant(model, tensor, encoding.encode(np.zeros(tensor.shape)))
    graph.operators = [x for at, x in enumerate(graph.operators) if at not in positions]
    return model
