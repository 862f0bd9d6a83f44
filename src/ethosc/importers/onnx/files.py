"""Reads an ONNX file and its external data, within limits."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import external_data_helper, helper, inliner, version_converter

from ethosc.errors import InputError
from ethosc.formats.files import MAX_FILE_BYTES, read_bounded
from ethosc.importers.builder import MAX_ELEMENTS, MAX_NODES
from ethosc.messages import summary

OLDEST_OPSET = 11
# Before opset 11, a nearest resize rounds down when it enlarges, and up when it shrinks.
OLD_NEAREST_MODE = "by_direction"


def load(path: Path) -> onnx.ModelProto:
    """With all of its data in memory."""
    try:
        model = onnx.load_model_from_string(data := read_bounded(path))
    except DecodeError:
        raise InputError(f"{path} is not an ONNX model, or is damaged or cut short") from None
    if not model.graph.output or not model.opset_import:
        raise InputError(f"{path} is not an ONNX model, or is damaged or cut short")
    if not _has_valid_text(model):
        raise InputError(f"{path} is damaged: it has a name that is not UTF-8")
    _load_external(model, path, MAX_FILE_BYTES - len(data))
    return model


def opsets_of(model: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    return {"" if x.domain == "ai.onnx" else x.domain: x.version for x in model.opset_import}


def normalized(model: onnx.ModelProto) -> onnx.ModelProto:
    """With its own functions inlined, and in an opset that the converters know."""
    if (count := _inlined_size(model)) > MAX_NODES:
        raise InputError(f"the model has {count:,} ops; the limit is {MAX_NODES:,}")
    version = opsets_of(model).get("", OLDEST_OPSET)
    if version > (newest := onnx.defs.onnx_opset_version()):
        raise InputError(
            f"the model has opset {version}, and onnx {onnx.__version__} knows none after "
            f"{newest}. Run: pip install --upgrade onnx onnxruntime"
        )
    try:
        model = inliner.inline_local_functions(model) if model.functions else model
    except (RuntimeError, onnx.checker.ValidationError) as error:
        raise InputError(f"the model's functions cannot be inlined: {summary(error)}") from error
    if version >= OLDEST_OPSET:
        return model
    try:
        if version < 9 and any(node.op_type == "Scan" for node in _all_nodes(model)):
            raise ValueError("Scan would lose its batch axis")
        converted = version_converter.convert_version(model, OLDEST_OPSET)
    except Exception as error:
        raise InputError(
            f"the model has opset {version}, and onnx cannot convert it ({summary(error)}). "
            f"Export it with opset {OLDEST_OPSET} or later."
        ) from error
    # The converter leaves a resize with the new opset's defaults, which shift it by half a pixel.
    for node in (x for x in nodes_in(converted.graph) if x.op_type == "Resize"):
        old = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": OLD_NEAREST_MODE}
        kept = [x for x in node.attribute if x.name not in old]
        del node.attribute[:]
        node.attribute.extend([*kept, *itertools.starmap(helper.make_attribute, old.items())])
    return converted


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [x.g for x in node.attribute if x.type == onnx.AttributeProto.GRAPH]


def nodes_in(graph: onnx.GraphProto | onnx.FunctionProto) -> Iterator[onnx.NodeProto]:
    """Those of its branches and loops too."""
    for node in graph.node:
        yield node
        for inner in subgraphs(node):
            yield from nodes_in(inner)


def _all_nodes(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    return [node for graph in (model.graph, *model.functions) for node in nodes_in(graph)]


def _has_valid_text(model: onnx.ModelProto) -> bool:
    """Protobuf gives bytes in place of a string that does not decode."""
    names = [x.name for x in (*model.graph.input, *model.graph.output, *model.graph.initializer)]
    names += [x.domain for x in model.opset_import]
    for node in _all_nodes(model):
        names += node.name, node.op_type, node.domain, *node.input, *node.output
    return all(isinstance(name, str) for name in names)


def _inlined_size(model: onnx.ModelProto) -> int:
    """Functions that call each other many times over make a small file a huge model."""
    functions = {(f.domain, f.name, f.overload): f for f in model.functions}
    sizes: dict[tuple[str, str, str], int] = {}

    def size(node: onnx.NodeProto) -> int:
        key = node.domain, node.op_type, node.overload
        if key in functions and key not in sizes:
            sizes[key] = sum(map(size, nodes_in(functions[key])))
        return sizes.get(key, 1)

    try:
        return sum(map(size, nodes_in(model.graph)))
    except RecursionError:
        raise InputError("the model's functions call themselves") from None


def _load_external(model: onnx.ModelProto, path: Path, room: int) -> None:
    """onnx itself refuses data that lies outside the model's folder."""
    nodes = _all_nodes(model)
    graphs = [model.graph, *(inner for node in nodes for inner in subgraphs(node))]
    tensors = [x for graph in graphs for x in graph.initializer]
    tensors += [x.t for node in nodes for x in node.attribute if x.HasField("t")]
    for tensor in tensors:
        if (count := math.prod(tensor.dims)) > MAX_ELEMENTS:
            raise InputError(f"{tensor.name} has {count:,} elements; the limit is {MAX_ELEMENTS:,}")
    external = list(filter(external_data_helper.uses_external_data, tensors))
    try:
        for place in map(external_data_helper.ExternalDataInfo, external):
            stored = (path.parent / place.location).stat().st_size - (place.offset or 0)
            room -= place.length or max(stored, 0)
        if room < 0:
            raise InputError(
                f"{path} with its external data is larger than the limit of "
                f"{MAX_FILE_BYTES >> 20} MiB"
            )
        external_data_helper.load_external_data_for_model(model, str(path.parent))
    except OSError as error:
        raise InputError(
            f"cannot read {error.filename}, which holds the weights of {path.name}: "
            f"{error.strerror}"
        ) from error
    except (onnx.checker.ValidationError, ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"cannot read the external data of {path}: {summary(error)}") from error
