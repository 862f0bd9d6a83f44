"""Integer inputs and outputs of a quantized file become real values that are stored as levels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ethosc.graph.expand.quantized import DEQUANTIZE, QUANTIZE, as_stored, quant_arguments
from ethosc.graph.model import Call, Model, aten
from ethosc.graph.qparams import QParams
from ethosc.graph.signature import Signature, TensorSpec
from ethosc.graph.traits import Trait

Run = Callable[[Sequence[Tensor]], list[Any]]


def as_real(model: Model, signature: Signature) -> tuple[Model, Signature]:
    """An edge that the NPU cannot store just as it is stays an integer, which the CPU converts."""
    inputs, outputs = list(signature.inputs), list(signature.outputs)
    levels: dict[Call, QParams] = {}
    for index, call in enumerate(model.inputs):
        moves, readers = _moved(call, model)
        if len(stated := {x.args[1:] for x in readers}) == 1 and (quant := _exact(*stated)):
            levels |= dict.fromkeys([call, *moves, *readers], quant)
            inputs[index] = _stored(inputs[index], quant)

    def rule(old: Call, call: Call) -> Call | None:
        if old not in levels:
            return None
        if old.op is DEQUANTIZE:
            return call.args[0]
        return replace(call, dtype=torch.float32, quant=replace(levels[old], unsigned=False))

    model = model.rewrite(rule)
    results = list(model.outputs)
    for index, x in enumerate(results):
        if isinstance(x, Call) and x.op is QUANTIZE and (quant := _exact(x.args[1:])):
            results[index] = Call(
                aten.clone.default, x.args[:1], {}, x.shape, torch.float32, scope=x.scope,
                quant=replace(quant, unsigned=False),
            )  # fmt: skip
            outputs[index] = _stored(outputs[index], quant)
    return Model(model.inputs, tuple(results)), Signature(tuple(inputs), tuple(outputs))


def on_real(original: Run, signature: Signature) -> Run:
    """The original, taking and giving real values where `signature` has levels."""

    def run(arguments: Sequence[Tensor]) -> list[Any]:
        results = original(converted(QUANTIZE, signature.inputs, arguments))
        return converted(DEQUANTIZE, signature.outputs, results)

    return run


def converted(op: Any, specs: Sequence[TensorSpec], values: Sequence[Any]) -> list[Any]:
    """`op` is `QUANTIZE` or `DEQUANTIZE`. It is applied where a spec has levels."""
    return [
        op(x, *quant_arguments(replace(spec.quant, unsigned=spec.unsigned))) if spec.quant else x
        for spec, x in zip(specs, values, strict=True)
    ]


def _moved(source: Call, model: Model) -> tuple[list[Call], list[Call]]:
    """The moves of `source`, and the calls that dequantize it or them. None if any other reads."""
    moves, readers = [source], list[Call]()
    for call in moves:
        for user in model.users[call]:
            if call in model.results or user.inputs != [call]:
                return [], []
            if user.op is not DEQUANTIZE and not user.has(Trait.SELECTS):
                return [], []
            (readers if user.op is DEQUANTIZE else moves).append(user)
    return ([], []) if any(x in model.results for x in moves) else (moves[1:], readers)


def _exact(arguments: tuple[Any, ...]) -> QParams | None:
    quant = as_stored(*arguments[:4])
    quant = quant and replace(quant, unsigned=arguments[-1] is torch.uint8)
    return quant if quant and quant_arguments(quant) == arguments else None


def _stored(spec: TensorSpec, quant: QParams) -> TensorSpec:
    signed = replace(quant, unsigned=False)
    return replace(
        spec, dtype=torch.float32, integer=quant.dtype, quant=signed, unsigned=quant.unsigned
    )
