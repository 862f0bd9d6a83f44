"""What TFLite Micro needs in order to run a .tflite: its kernels, and an arena.

The sizes of its own records are those of a 64-bit host, where the tests compare them with the real
allocator. On a 32-bit board they are smaller.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from flatbuffers import flexbuffers

from ethosc.formats.tflite_graphs import Graph, Graphs, Operator, Tensor
from ethosc.formats.tflite_schema import ALIGNMENT, OPERATOR_NAME, UNPLANNED

BUILTIN_KERNELS = frozenset(
    """ABS ADD ADD_N ARG_MAX ARG_MIN ASSIGN_VARIABLE AVERAGE_POOL_2D BATCH_MATMUL BATCH_TO_SPACE_ND
    BROADCAST_ARGS BROADCAST_TO CALL_ONCE CAST CEIL CONCATENATION CONV_2D COS CUMSUM
    DEPTHWISE_CONV_2D DEPTH_TO_SPACE DEQUANTIZE DIV DYNAMIC_UPDATE_SLICE ELU EMBEDDING_LOOKUP EQUAL
    EXP EXPAND_DIMS FILL FLOOR FLOOR_DIV FLOOR_MOD FULLY_CONNECTED GATHER GATHER_ND GREATER
    GREATER_EQUAL HARD_SWISH IF L2_NORMALIZATION L2_POOL_2D LEAKY_RELU LESS LESS_EQUAL LOG
    LOGICAL_AND LOGICAL_NOT LOGICAL_OR LOGISTIC LOG_SOFTMAX MAXIMUM MAX_POOL_2D MEAN MINIMUM
    MIRROR_PAD MUL NEG NOT_EQUAL PACK PAD PADV2 PRELU QUANTIZE READ_VARIABLE REDUCE_ALL REDUCE_MAX
    REDUCE_MIN RELU RELU6 RESHAPE RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR REVERSE_V2 ROUND RSQRT
    SELECT_V2 SHAPE SIN SLICE SOFTMAX SPACE_TO_BATCH_ND SPACE_TO_DEPTH SPLIT SPLIT_V SQRT SQUARE
    SQUARED_DIFFERENCE SQUEEZE STRIDED_SLICE SUB SUM SVDF TANH TRANSPOSE TRANSPOSE_CONV
    UNIDIRECTIONAL_SEQUENCE_LSTM UNPACK VAR_HANDLE WHILE ZEROS_LIKE""".split()  # noqa: SIM905
)
_DETECTION = "TFLite_Detection_PostProcess"
_CASTS = ("int8", "int16", "int32", "uint32", "float32")
_CONVERSIONS: dict[str, dict[str, tuple[str, ...]]] = {
    "CAST": dict.fromkeys((*_CASTS, "bool"), _CASTS),
    "DEQUANTIZE": dict.fromkeys(("int8", "uint8", "int16"), ("float32",)),
    "QUANTIZE": {
        "float32": ("int8", "int16"),
        "int32": ("int8", "int16"),
        "int16": ("int8", "int16", "int32"),
        "int8": ("int8", "uint8", "int16", "int32"),
        "uint8": ("int8",),
    },
}
"""For each conversion kernel, the output types that it supports for each input type."""

_POINTER = 8
# The sizes of the records below were measured on one build of TFLite Micro. An arena that is a
# byte short fails, so there is this much to spare for other versions and other kernels.
_RESERVE = 1024
# Bookkeeping bytes per interpreter, subgraph, tensor, input or output, and resource variable.
_INTERPRETER, _GRAPH, _TENSOR, _EDGE, _VARIABLE = 560, 64, 24, 120, 64
# Bookkeeping bytes per operator, including its options and its kernel's persistent data.
_NPU_OPERATOR, _SMALL_OPERATOR, _OPERATOR = 112, 104, 208
_SMALL = (*_CONVERSIONS, "RESHAPE", "CALL_ONCE", "VAR_HANDLE", "READ_VARIABLE", "ASSIGN_VARIABLE")
# Before any tensor is placed, the same memory holds the planner's records: once, for each tensor,
# and for each tensor that is not a constant.
_PLANNER, _PLANNER_TENSOR, _PLANNER_BUFFER = 192, 32, 40


class Placed(NamedTuple):
    life: range
    """The buffer's lifetime, in operator positions."""
    span: range


def padded(size: int) -> int:
    return size + -size % ALIGNMENT


def overlap(first: range, second: range) -> bool:
    return max(first.start, second.start) < min(first.stop, second.stop)


def lowest_free(life: range, size: int, taken: Iterable[Placed]) -> Placed:
    start, size = 0, padded(size)
    for span in sorted((x.span for x in taken if overlap(life, x.life)), key=lambda x: x.start):
        if start + size <= span.start:
            break
        start = max(start, span.stop)
    return Placed(life, range(start, start + size))


def cpu_kernels(graphs: Graphs) -> set[str]:
    return {x.name for graph in graphs.all for x in graph.operators} - {OPERATOR_NAME}


def missing_kernels(graphs: Graphs) -> list[str]:
    """The built-in operators that TFLite Micro has no kernel for. Firmware adds any custom ones."""
    missing = []
    for graph, operator in ((each, x) for each in graphs.all for x in each.operators):
        if operator.name in _CONVERSIONS and len(operator.operands) == 2:
            source, result = (str(graph.tensors[index].dtype) for index in operator.operands)
            if result not in _CONVERSIONS[operator.name].get(source, ()):
                missing.append(f"{operator.name} from {source} to {result}")
        elif not operator.is_custom and operator.name not in BUILTIN_KERNELS:
            missing.append(operator.name)
    return list(dict.fromkeys(missing))


def unknown_kernels(graphs: Graphs) -> list[str]:
    """The custom operators, whose own memory `arena_size` cannot count."""
    names = (x.name for graph in graphs.all for x in graph.operators if x.is_custom)
    return sorted(set(names) - {OPERATOR_NAME, _DETECTION})


def resource_variables(graphs: Graphs) -> dict[str, int]:
    """Each resource variable's size in bytes, by name. They are stored separately from tensors."""
    sizes: dict[str, int] = {}
    for graph in graphs.all:
        names = {}
        for x in graph.operators:
            if x.name == "VAR_HANDLE" and x.options and x.outputs:
                name = names[x.outputs[0]] = f"{x.options.text(0)}/{x.options.text(1)}"
                sizes.setdefault(name, 0)
            elif x.name == "ASSIGN_VARIABLE" and len(x.operands) == 2 and x.inputs[0] in names:
                sizes[names[x.inputs[0]]] = graph.tensors[x.inputs[1]].nbytes
    return sizes


def records_size(edges: int) -> int:
    """The arena bytes beyond the scratch, for one `ethos-u` operator with `edges` operands."""
    records = _INTERPRETER + _GRAPH + _NPU_OPERATOR + (4 + edges) * (_TENSOR + 16)
    return records + edges * _EDGE + 48 + _RESERVE


def arena_size(graphs: Graphs) -> int:
    """Enough for `AllocateTensors`: all tensors, state, kernels' working memory, and records."""
    tensors = [tensor for graph in graphs.all for tensor in graph.tensors]
    lasting = _INTERPRETER + _GRAPH * len(graphs.all) + _TENSOR * len(tensors)
    lasting += _EDGE * (len(graphs.main.inputs) + len(graphs.main.outputs))
    lasting += sum(_VARIABLE + padded(size) for size in resource_variables(graphs).values())
    lasting += sum(padded(x.nbytes) for x in tensors if x.is_variable and x.offset == UNPLANNED)
    lasting += sum(_kept_by(graph, x) for graph in graphs.all for x in graph.operators)
    peaks = [_peak(graph) for graph in graphs.all]
    # The tensors of a loop or a branch live beside those of the operator that calls it.
    is_nested = not cpu_kernels(graphs).isdisjoint(("WHILE", "IF"))
    peak = sum(peaks) if is_nested else max(peaks)
    requests = sum(len([*_working_memory(g, x)]) for g in graphs.all for x in g.operators)
    buffers = sum(not x.data for x in tensors) + requests
    planner = _PLANNER + _PLANNER_TENSOR * len(tensors) + _PLANNER_BUFFER * buffers
    return padded(max(peak, planner) + lasting + _POINTER * requests + _RESERVE)


def _peak(graph: Graph) -> int:
    """Peak arena use. Unplanned tensors go at the lowest free offset, the largest first."""
    first, last = dict.fromkeys(graph.inputs, -1), dict.fromkeys(graph.inputs, -1)
    needs = []
    for position, operator in enumerate(graph.operators):
        for index in operator.operands:
            # A tensor that no operator makes, such as the scratch, lives from the start.
            first.setdefault(index, position if index in operator.outputs else -1)
            last[index] = position
        needs += [(range(position, position + 1), x) for x in _working_memory(graph, operator)]
    last |= dict.fromkeys(first.keys() & graph.outputs, len(graph.operators))
    taken = []
    for index, start in first.items():
        tensor, life = graph.tensors[index], range(start, last[index] + 1)
        if tensor.offset != UNPLANNED and not tensor.data:
            taken.append(Placed(life, range(tensor.offset, tensor.offset + padded(tensor.nbytes))))
        elif not tensor.data and not tensor.is_variable:
            needs.append((life, tensor.nbytes))
    for life, size in sorted(needs, key=lambda need: -need[1]):
        taken.append(lowest_free(life, size, taken))
    return max((each.span.stop for each in taken), default=0)


def _operands(graph: Graph, operator: Operator) -> list[Tensor]:
    return [graph.tensors[index] for index in operator.operands]


def _kept_by(graph: Graph, operator: Operator) -> int:
    """The bytes of persistent arena memory that an operator needs."""
    name, tensors = operator.name, _operands(graph, operator)
    if name == OPERATOR_NAME or name in _SMALL:
        return _NPU_OPERATOR if name == OPERATOR_NAME else _SMALL_OPERATOR
    channels = tensors[-1].shape[-1] if tensors and tensors[-1].shape else 1
    if "CONV" in name or name in ("FULLY_CONNECTED", "SVDF"):
        # A multiplier and a shift for each channel, and the sums that CMSIS-NN prepares.
        by_channel = "CONV" in name or any(len(x.scales) > 1 for x in tensors)
        return _OPERATOR + (3 if by_channel else 1) * padded(4 * channels)
    if name == "SOFTMAX" and tensors and tensors[0].dtype == "int16":
        return _OPERATOR + 2 * padded(2 * 513)
    if name in (_DETECTION, "UNIDIRECTIONAL_SEQUENCE_LSTM", "BATCH_MATMUL"):
        buffers = sum(x.nbytes for x in tensors[:2]) if name == "BATCH_MATMUL" else 0
        return 5 * _OPERATOR + buffers
    return _OPERATOR


def _working_memory(graph: Graph, operator: Operator) -> Iterator[int]:
    """The sizes of the scratch buffers that a kernel requests."""
    name, tensors = operator.name, _operands(graph, operator)
    # A damaged file may give an operator too few operands. The interpreter will refuse it.
    with contextlib.suppress(LookupError, TypeError, ValueError):
        results = math.prod(tensors[-1].shape)
        if name == OPERATOR_NAME:
            yield from [_POINTER * len(tensors)] * 2
        elif name == _DETECTION:
            yield from _for_detection(flexbuffers.Loads(operator.custom_options), tensors[1])
        elif name in ("MEAN", "SUM") or name.startswith("REDUCE") or name == "MIRROR_PAD":
            yield from (4 * results * (name in ("MEAN", "SUM")), 32, 32)
        elif name == "TRANSPOSE_CONV":
            yield (8 if tensors[-1].dtype == "int16" else 4) * results
        elif name == "SVDF":
            yield from (4 * tensors[0].shape[0] * tensors[1].shape[0], 4 * results)
        elif name == "UNIDIRECTIONAL_SEQUENCE_LSTM":
            yield from [max(x.nbytes for x in tensors if x.is_variable)] * 4
        elif name == "ADD_N":
            yield _POINTER * len(tensors)
        elif name in ("CONV_2D", "DEPTHWISE_CONV_2D"):
            # CMSIS-NN unrolls a few patches of the input.
            yield 4 * math.prod(tensors[1].shape[1:])


def _for_detection(options: dict[str, int], scores: Tensor) -> Iterator[int]:
    boxes, most = scores.shape[1], options["max_detections"]
    yield from (boxes, 16 * boxes, 4 * math.prod(scores.shape), *[4 * boxes] * 3)
    rows = *[most] * 3, max(options["num_classes"], most), min(boxes, most)
    yield from (4 * boxes * count for count in rows)
