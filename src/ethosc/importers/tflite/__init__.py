"""Imports a .tflite, quantized or float. docs/tflite.md says what the import preserves."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from ethosc.errors import InputError
from ethosc.formats import tflite_model, tflite_schema
from ethosc.formats.checks import check_file
from ethosc.formats.files import MAX_FILE_BYTES, read_bounded
from ethosc.formats.tflite_model import Encoding
from ethosc.formats.tflite_schema import Original
from ethosc.graph.model import Call
from ethosc.importers.source import Source
from ethosc.importers.tflite import cutting, mediapipe, weights
from ethosc.importers.tflite.exact import Tables
from ethosc.importers.tflite.graph import Importer
from ethosc.importers.tflite.sizes import fix_inputs
from ethosc.importers.tflite.tensors import real
from ethosc.importers.tflite.witness import Witness, rounded_as_stored
from ethosc.messages import Notes

MAX_ACTIVATIONS = 1 << 29


def read(
    file: Path | bytes, example_inputs: Any, notes: Notes, end_at: Sequence[str], exact: bool
) -> Source:
    """With `exact`, quantized operators are bit-exact with TFLite's reference kernels."""
    if isinstance(file, bytes):
        return _read(file, example_inputs, notes, end_at, exact)
    check_file(file, MAX_FILE_BYTES)
    content = read_bounded(file)
    try:
        return _read(content, example_inputs, notes, end_at, exact)
    except InputError as error:
        raise InputError(f"{file}: {error}") from None


def _read(
    content: bytes, example_inputs: Any, notes: Notes, end_at: Sequence[str], exact: bool
) -> Source:
    model = tflite_model.unpack(content)
    _require_compilable(model)
    if end_at:
        cutting.end_at(model, end_at)
        content = tflite_model.pack(model)
    given = fix_inputs(model, example_inputs)
    _require_small(model)
    weights.densify(model)
    weights.dequantize_dynamic_range(model)
    mediapipe.replace_custom_operators(model)
    file = _File(content, model, Witness(model, given))
    importer = file.imported({}, exact)
    operators = model.subgraphs[0].operators
    lacking = (operators[at] for at in file.witness.unknown if at in importer.kept)
    notes += [
        f"LiteRT cannot run {name}, so the accuracy of what depends on it is not measured."
        for name in dict.fromkeys(tflite_model.operator_name(model, x) for x in lacking)
    ]
    if len({signature.subgraphIndex for signature in model.signatureDefs}) > 1:
        notes.append("The file has several signatures. Only the first subgraph is compiled.")
    return file.source(importer)


class _File:
    """One file, which is imported again whenever more of it must stay on the CPU."""

    def __init__(self, content: bytes, model: Any, witness: Witness) -> None:
        self._content, self._model, self.witness = content, model, witness
        tensors = (x for graph in model.subgraphs for x in graph.tensors)
        computed = (x for x in tensors if not tflite_model.is_constant(model, x))
        self._tables = Tables(model) if any(Encoding.of(x).scale for x in computed) else None
        self._exact: Importer | None = None

    def imported(self, kept: Mapping[int, str], exact: bool) -> Importer:
        """Imports the file, and leaves on the CPU any operator whose conversion LiteRT contradicts.

        `kept` maps the positions of operators that must stay on the CPU to the reasons.
        """
        while True:
            importer = Importer(self._model, self.witness, kept, self._tables if exact else None)
            if not (misread := self.witness.disagreements(importer)):
                self._exact = self._exact or (importer if exact else None)
                return importer
            kept = {**kept, **misread}

    def source(self, importer: Importer) -> Source:
        exact = importer.exact and not importer.unwitnessed if self._tables else None
        original = Original(self._content, tflite_model.pack(self._model), importer.storage, exact)
        return Source(
            importer.model, importer.signature, self._reference, "LiteRT", self.witness.example,
            is_checked=True, original=original, keeping=functools.partial(self._keeping, importer),
        )  # fmt: skip

    def _reference(self) -> Callable[[Sequence[torch.Tensor]], list[Any]]:
        """Runs LiteRT, or the exact import if LiteRT's results would differ from TFLite Micro's."""
        if self.witness.is_complete:
            return self.witness.start()
        importer, outputs = self._exact or self.imported({}, True), None
        count, indices = len(importer.signature.results), self._model.subgraphs[0].inputs
        encodings = [Encoding.of(self._model.subgraphs[0].tensors[i]) for i in indices]

        def run(inputs: Sequence[torch.Tensor]) -> list[Any]:
            nonlocal outputs
            pairs = zip(encodings, inputs, strict=True)
            given = [x if x.is_floating_point() else real(e, x.numpy()) for e, x in pairs]
            outputs = importer.model.run(
                importer.signature.fed_back(given, outputs), rounded_as_stored
            )
            return outputs[:count]

        return run

    def _keeping(self, importer: Importer, on_cpu: Mapping[Call, str]) -> Source | None:
        """Imports the file again if a call of a converted operator has ended up on the CPU.

        TFLite Micro has no ATen ops, so an operator runs either wholly on the NPU or not at all.
        """
        more: dict[int, str] = {}
        for call, reason in on_cpu.items():
            position = importer.positions.get(call.origin)
            if position is not None and position not in importer.kept and not more.get(position):
                more[position] = reason
        more = {at: why or "it only moves data that is on the CPU" for at, why in more.items()}
        return self.source(self.imported(importer.kept | more, importer.exact)) if more else None


def _require_compilable(model: Any) -> None:
    graph = model.subgraphs[0]
    operators = (each for subgraph in model.subgraphs for each in subgraph.operators)
    if any(tflite_model.operator_name(model, x) == tflite_schema.OPERATOR_NAME for x in operators):
        by_ethosc = (model.description or b"").endswith(b"ethosc")
        raise InputError(
            f"it is already compiled for an Ethos-U, by {'ethosc' if by_ethosc else 'Vela'}. "
            "Give the .tflite that it was compiled from"
        )
    if not graph.inputs or not graph.outputs or len(set(graph.inputs)) < len(graph.inputs):
        raise InputError("the model must have inputs and outputs, and list no input twice")
    for index in (*graph.inputs, *graph.outputs):
        tensor = graph.tensors[index]
        name, encoding = tflite_model.name_of(tensor), Encoding.of(tensor)
        if not encoding.is_numeric or 0 in tensor.shape:
            raise InputError(f"{name!r} is {encoding.dtype}{tensor.shape}, which holds no numbers")
    for tensor in (graph.tensors[index] for index in graph.inputs):
        if tensor.isVariable or tflite_model.is_constant(model, tensor):
            raise InputError(f"input {tflite_model.name_of(tensor)!r} is a constant or a variable")


def _require_small(model: Any) -> None:
    tensors = (tensor for subgraph in model.subgraphs for tensor in subgraph.tensors)
    if (total := sum(torch.Size(tensor.shape).numel() for tensor in tensors)) > MAX_ACTIVATIONS:
        raise InputError(f"its tensors have {total:,} elements; the limit is {MAX_ACTIVATIONS:,}")
