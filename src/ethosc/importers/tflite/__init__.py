"""Imports a .tflite, quantized or float. docs/tflite.md says what is kept of it."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from ethosc.data.samples import SampleReader
from ethosc.errors import InputError
from ethosc.formats import tflite_model, tflite_schema
from ethosc.formats.checks import check_file
from ethosc.formats.files import MAX_FILE_BYTES, read_bounded
from ethosc.formats.tflite_model import Encoding
from ethosc.formats.tflite_schema import Original
from ethosc.graph.model import Call
from ethosc.importers.source import Source
from ethosc.importers.tflite import cutting
from ethosc.importers.tflite.graph import Importer
from ethosc.importers.tflite.witness import Witness
from ethosc.importers.torch import examples
from ethosc.importers.torch.specs import tensors_in

MAX_ACTIVATIONS = 1 << 29


def read(
    file: Path | bytes,
    example_inputs: Any,
    data: SampleReader,
    notes: list[str],
    end_at: Sequence[str],
) -> Source:
    if isinstance(file, bytes):
        return _read(file, example_inputs, notes, end_at)
    check_file(file, MAX_FILE_BYTES)
    content = read_bounded(file)
    try:
        return _read(content, example_inputs, notes, end_at)
    except InputError as error:
        raise InputError(f"{file}: {error}") from None


def _read(content: bytes, example_inputs: Any, notes: list[str], end_at: Sequence[str]) -> Source:
    model = tflite_model.unpack(content)
    if end_at:
        cutting.end_at(model, end_at)
    _require_compilable(model)
    given = () if example_inputs is None else _fitted(model, example_inputs)
    witness = Witness(model, given)
    notes += [
        f"LiteRT has no {name}, so zeros stand for its results in every figure of accuracy."
        for name in witness.unknown_names
    ]
    if len({signature.subgraphIndex for signature in model.signatureDefs}) > 1:
        notes.append("The file has several signatures. Only the first subgraph is compiled.")
    return _source(model, witness, {})


def _source(model: Any, witness: Witness, kept: Mapping[int, str]) -> Source:
    """`kept` says why operators, by position, must stay as they are."""
    while True:
        importer = Importer(model, witness, kept)
        if not (misread := witness.disagreements(importer)):
            break
        kept = {**kept, **misread}
    original = Original(tflite_model.pack(model), importer.storage)
    keeping = functools.partial(_keeping, model, witness, importer)
    return Source(
        importer.model, importer.signature, witness.start, "LiteRT", witness.example,
        is_checked=True, original=original, keeping=keeping,
    )  # fmt: skip


def _keeping(
    model: Any, witness: Witness, importer: Importer, on_cpu: Mapping[Call, str]
) -> Source | None:
    """TFLite Micro has no ATen ops, so an operator is on the NPU whole or not at all."""
    more: dict[int, str] = {}
    for call, reason in on_cpu.items():
        position = importer.positions.get(call.origin)
        if position is not None and position not in importer.kept and not more.get(position):
            more[position] = reason
    more = {at: why or "it only moves data that is on the CPU" for at, why in more.items()}
    return _source(model, witness, importer.kept | more) if more else None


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
        raise InputError("the model must have inputs, each of them once, and outputs")
    for index in (*graph.inputs, *graph.outputs):
        tensor = graph.tensors[index]
        name, encoding = tflite_model.name_of(tensor), Encoding.of(tensor)
        if not encoding.is_numeric or 0 in tensor.shape:
            raise InputError(f"{name!r} is {encoding.dtype}{tensor.shape}, which holds no numbers")
    for tensor in (graph.tensors[index] for index in graph.inputs):
        if tensor.isVariable or tflite_model.is_constant(model, tensor):
            raise InputError(f"input {tflite_model.name_of(tensor)!r} is a constant or a variable")
    _require_small(model)


def _require_small(model: Any) -> None:
    tensors = (tensor for subgraph in model.subgraphs for tensor in subgraph.tensors)
    if (total := sum(torch.Size(tensor.shape).numel() for tensor in tensors)) > MAX_ACTIVATIONS:
        raise InputError(f"its tensors have {total:,} elements; the limit is {MAX_ACTIVATIONS:,}")


def _fitted(model: Any, example_inputs: Any) -> tuple[torch.Tensor, ...]:
    """The example, in the file's order. It fixes the sizes that the file leaves open."""
    graph = model.subgraphs[0]
    tensors = [graph.tensors[index] for index in graph.inputs]
    names, (args, by_name) = (
        list(map(tflite_model.name_of, tensors)),
        examples.from_argument(example_inputs),
    )
    given = tensors_in(args or [by_name.get(name) for name in names])
    if len(given) != len(tensors):
        raise InputError(f"the example inputs must be one tensor for each of {names}")
    for tensor, name, x in zip(tensors, names, given, strict=True):
        sizes = tensor.shape if tensor.shapeSignature is None else tensor.shapeSignature.tolist()
        if len(sizes) != x.ndim or any(
            a not in (b, -1) for a, b in zip(sizes, x.shape, strict=True)
        ):
            raise InputError(f"input {name!r} has shape {sizes}, and its example {list(x.shape)}")
        tensor.shape = list(x.shape)
    _require_small(model)
    return given
