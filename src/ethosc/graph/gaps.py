"""Gives a scale to each tensor that a partly quantized model leaves in float, called a gap here.

Tools for quantization-aware training quantize only the tensors that layers read, and no tool
quantizes the steps inside an operator such as a norm. The model's own scales are kept. Each gap
becomes int16, which is the closest that the NPU has to float.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ethosc.graph.layers import Layer
from ethosc.graph.model import INPUT, Call, Model, aten, leaves
from ethosc.graph.qparams import QParams
from ethosc.graph.storage import Storage
from ethosc.graph.structure import Structure
from ethosc.graph.traits import Trait, overloads
from ethosc.ir import INT16, DType
from ethosc.messages import Notes

# A range that comes from data is widened by this factor, to allow for unseen inputs.
HEADROOM = 4.0
_GRID = 4097
_MULTILINEAR = (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.addcmul.default)
# Each result of these lies between values of its operands, or between those and zero.
_BETWEEN = overloads(
    aten.clone, aten.where, aten.mean, aten.avg_pool1d, aten.avg_pool2d, aten.avg_pool3d,
    aten.adaptive_avg_pool2d, aten.upsample_linear1d, aten.upsample_bilinear2d,
    aten.upsample_trilinear3d, aten.embedding,
)  # fmt: skip

Bounds = tuple[float, float]


def gaps_in(model: Model) -> list[Call]:
    """The calls of a quantized model whose results are stored, and have no scale."""
    if not model.is_quantized:
        return []
    structure = Structure(model)
    storage = Storage(structure, {call: call.quant for call in model.calls if call.quant})

    def needs_own(call: Call) -> bool:
        if call.has(Trait.SELECTS) and isinstance(call.args[0], Call):
            return False
        inside = structure.is_inside_table(call) or structure.is_unrounded(call)
        is_last = len(list(structure.range_sharers(call))) == 1
        is_read = bool(model.users[call]) or call in model.results
        return is_read and not inside and (is_last or _moves_next(model, call))

    return [
        call
        for call in model.calls
        if call.is_float and not call.is_static and not storage.of(call) and needs_own(call)
    ]


def _moves_next(model: Model, call: Call) -> bool:
    """Whether the call's only user just selects or moves values, and so has no range to share."""
    user = model.only_user(call)
    return user is not None and user.has(Trait.SELECTS)


def with_gaps_filled(
    model: Model, samples: Iterable[Sequence[Tensor]], io: DType | None, notes: Notes
) -> Model:
    """Quantizes each gap, with a range from the samples or else from interval arithmetic.

    `io` is the type that the user wants for the inputs and outputs, if there is one.
    """
    gaps = gaps_in(model)
    seen = dict.fromkeys(gaps, (0.0, 0.0))
    for inputs in samples:
        for call, value in model.trace(inputs):
            if call in seen and value.numel():
                low, high = map(float, value.nan_to_num(0, 0, 0).aminmax())
                seen[call] = min(seen[call][0], low), max(seen[call][1], high)
    edges = {*model.inputs, *map(_before_moves, model.results)}
    bounds, quants = _bounds(model), {}
    for call in gaps:
        dtype = io if io and call in edges else INT16
        low, high = bounds[call]
        if any(seen[call]):
            room = HEADROOM if dtype is INT16 else 1
            low, high = max(low, room * seen[call][0]), min(high, room * seen[call][1])
        if math.isfinite(high - low):
            quants[call] = QParams.covering(low, high, dtype)
    if quants:
        has_data = any(map(any, seen.values()))
        source = "the data" if has_data else "worst-case bounds, which calibration would narrow"
        notes.append(
            f"The file gives {len(quants)} tensors no scale. Their ranges come from {source}."
        )
    if len(quants) < len(gaps):
        notes.append("Some tensors have no scale and no bounds. Give calibration data for them.")
    return model.rewrite(
        lambda old, call: replace(call, quant=quants[old]) if old in quants else None
    )


def _before_moves(call: Call) -> Call:
    while call.has(Trait.SELECTS) and isinstance(call.args[0], Call):
        call = call.args[0]
    return call


def _bounds(model: Model) -> dict[Call, Bounds]:
    """Uses interval arithmetic to find bounds on each call's result that hold for any input."""
    structure, found = Structure(model), dict[Call, Bounds]()
    for call in model.calls:
        low, high = -math.inf, math.inf
        if call.op != INPUT and call.is_float:
            low, high = _bounds_of(call, found, structure)
        if not low <= high:
            low, high = -math.inf, math.inf
        if quant := call.quant:
            low, high = (min(max(x, quant.low), quant.high) for x in (low, high))
        found[call] = low, high
    return found


def _bounds_of(call: Call, known: dict[Call, Bounds], structure: Structure) -> Bounds:
    if call.op is aten.softmax.int:
        return 0.0, 1.0
    if call.has(Trait.NORM):
        limit = math.sqrt(math.prod(call.args[1]))
        return -limit, limit
    if (source := structure.source.get(call)) and source.is_float:
        return _of_function(call, source, known[source])
    operands = [known[x] for x in call.inputs if x.is_float]
    if call.has(Trait.SELECTS | Trait.JOINS) or call.op in _BETWEEN:
        constants = (x for x in leaves(call.args) if isinstance(x, Tensor) and x.numel())
        ends = [float(end) for x in constants if x.is_floating_point() for end in x.aminmax()]
        ends += [call.args[2]] if call.op is aten.constant_pad_nd.default else []
        ends += [0.0, *itertools.chain(*operands)]
        return min(ends), max(ends)
    if not operands or len(operands) < len(call.inputs):
        return -math.inf, math.inf
    peaks = [max(map(abs, each)) for each in operands]
    if layer := Layer.of(call):
        low, high = min(operands[0][0], 0), max(operands[0][1], 0)
        weight = layer.weight.flatten(1)
        up, down = weight.clamp(min=0).sum(1), weight.clamp(max=0).sum(1)
        least, most = up * low + down * high + layer.bias, up * high + down * low + layer.bias
        return float(least.min()), float(most.max())
    if call.op in (aten.log_softmax.int, aten.logsumexp.default):
        limit = 2 * peaks[0] + math.log(call.inputs[0].numel())
        return -limit, limit
    if call.op is aten.upsample_bicubic2d.default:
        return -2 * peaks[0], 2 * peaks[0]
    if call.op is aten.sum.dim_IntList:
        limit = peaks[0] * call.inputs[0].numel() / call.numel()
        return -limit, limit
    if call.op is aten.matmul.default and len(peaks) == 2:
        limit = peaks[0] * peaks[1] * call.args[0].shape[-1]
        return -limit, limit
    if call.op in (*_MULTILINEAR, aten.prelu.default):
        return _at_corners(call, known)
    return -math.inf, math.inf


def _at_corners(call: Call, known: dict[Call, Bounds]) -> Bounds:
    """Bounds a function that is linear in each operand on each side of zero."""
    operands, ends = list(dict.fromkeys(call.inputs)), []
    for corner in itertools.product(*([*known[x], 0.0] for x in operands)):
        values = dict(zip(operands, corner, strict=True))
        result = call.compute(lambda x, values=values: torch.full(x.shape, values[x]))  # type: ignore[misc]
        ends += [result.min(), result.max()]
    return float(torch.stack(ends).min()), float(torch.stack(ends).max())


def _of_function(call: Call, source: Call, bounds: Bounds) -> Bounds:
    """Bounds a function of one tensor by evaluating it on a grid over that tensor's range."""
    if not all(map(math.isfinite, bounds)):
        return -math.inf, math.inf
    values = {source: torch.cat([torch.linspace(*bounds, _GRID), torch.zeros(1).clamp(*bounds)])}

    def value(x: Call) -> Tensor:
        if x not in values:
            values[x] = x.compute(value).flatten()
        return values[x]

    return float(value(call).min()), float(value(call).max())
