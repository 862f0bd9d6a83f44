"""Lowers calls to the IR, one rule at a time.

A pointwise function of one tensor is not lowered op by op. It is run in PyTorch on every level of
that tensor, and becomes one table when something else needs its result.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ethosc import ir
from ethosc.graph.model import INPUT, Call, map_leaves
from ethosc.graph.qparams import QParams
from ethosc.graph.squares import squared
from ethosc.graph.storage import Storage
from ethosc.graph.traits import Trait
from ethosc.ir import INT16, INT32
from ethosc.lower.arithmetic import add, convert
from ethosc.lower.integers import INTEGER_RULES
from ethosc.lower.registry import RULES, Context, LoweringRule
from ethosc.lower.squares import Power, lower_step, square
from ethosc.lower.tables import levels, small_float, tabulate, without_gap
from ethosc.lower.value import Unsupported, Value
from ethosc.target import Limits

_INDEX_TYPES = (torch.int32, torch.int64)


@dataclass(frozen=True)
class _Function:
    """A call's result for each level of its source."""

    source: Value
    results: Tensor
    steps: np.ndarray | None = None
    """If the source is a sum of squares as a `small_float`, what its levels stand for."""


class Lowering:
    """Any input that has not been lowered here is taken to come from outside, and becomes an
    input of the graph."""

    def __init__(self, storage: Storage, limits: Limits, orders: Mapping[Call, ir.Shape]) -> None:
        self.storage, self.limits, self.orders = storage, limits, orders
        self.inputs: dict[Call, Value] = {}
        self.calls: list[Call] = []
        """By the key of the origin that each call's nodes carry."""
        self._values: dict[Call, Value] = {}
        self._functions: dict[Call, _Function] = {}
        self._powers: dict[Call, Power] = {}
        self._tables: dict[Hashable, tuple[np.ndarray, Value]] = {}
        self._floats: dict[Call, _Function] = {}

    def lower(self, call: Call) -> None:
        """Raises `Unsupported`, and then leaves the call to be computed elsewhere."""
        if call.cpu_reason:
            raise Unsupported(call.cpu_reason)
        if call.scope and call.scope.stays_float:
            raise Unsupported("the quantizer was told to leave it in float")
        if call.dtype is not None and not call.numel():
            raise Unsupported("its result is empty")
        structure = self.storage.structure
        if call in structure.angles:
            raise Unsupported("it makes an angle from a position, which int16 would not hold")
        if any(x.dtype is not None and x.dtype.is_complex for x in (call, *call.inputs)):
            raise Unsupported(
                "it needs a complex tensor whole, and the NPU has only its two parts; take and "
                "return those, as torch.view_as_real gives them"
            )
        if call in structure.squares:
            self._powers[call] = self._by_power_rule(call)
            self._attribute(call, self._powers[call].value)
        elif call in structure.source:
            self._functions[call] = self._extend(call)
            if structure.is_inside_table(call):
                return
            try:
                self.value(call)
            except Unsupported:
                del self._functions[call]
                raise
        else:
            self._keep(call, self._by_rule(call))

    def has(self, call: Call) -> bool:
        """Whether the call's result is stored on the NPU."""
        return call in self._values

    def value(self, call: Call) -> Value:
        if call not in self._values:
            if call in self._functions:
                self._keep(call, self._tabulate(call, self._functions[call]))
            elif call in self._powers:
                self._keep(call, self._powers[call].rounded(self._context(call).out))
            else:
                self._values[call] = self._enter(call)
        return self._values[call]

    def order(self, call: Call) -> ir.Shape:
        """How the axes of an input lie in memory."""
        usual = tuple(range(call.ndim))
        return self.orders.get(call, usual) if call.op == INPUT else usual

    def _keep(self, call: Call, value: Value) -> None:
        self._attribute(call, value)
        self._values[call] = value

    def _attribute(self, call: Call, value: Value) -> None:
        ir.require(value.shape == call.shape, f"{call.op} was lowered to the wrong shape")
        value.node.attribute(replace(call.origin, key=len(self.calls)))
        self.calls.append(call)

    def _enter(self, call: Call) -> Value:
        quant = self.storage.entering(call)
        if quant is None or not call.numel():
            kind = "not quantized" if call.is_float else f"of type {call.dtype}"
            raise Unsupported(f"its input is {kind if call.numel() else 'empty'}")
        order = self.order(call)
        node = ir.Input(tuple(call.shape[axis] for axis in order), quant.dtype)()
        self.inputs[call] = Value(node.attribute(call.origin), quant)
        return Value(ir.transpose(node, *np.argsort(order)), quant)

    def _by_rule(self, call: Call) -> Value:
        on_integers = call.op in INTEGER_RULES and _is_on_integers(call)
        rule = LoweringRule(INTEGER_RULES[call.op], "") if on_integers else RULES.get(call.op)
        if rule is None:
            if call.has(Trait.POINTWISE) and all(x.is_float for x in [call, *call.inputs]):
                raise Unsupported("it runs on the NPU only as a function of one tensor")
            raise Unsupported("it has no lowering to the NPU")
        if rule.needs and not getattr(self.limits, rule.needs):
            raise Unsupported(f"this chip cannot {rule.needs}")
        has_bytes = any(x.dtype == torch.uint8 for x in [call, *call.inputs])
        has_indices = any(x.dtype in _INDEX_TYPES for x in call.inputs)
        has_indices |= call.dtype in _INDEX_TYPES and not call.has(Trait.COUNTS)
        if (has_indices and not (on_integers or call.has(Trait.INTEGERS))) or (
            has_bytes and not call.has(Trait.MOVES)
        ):
            raise Unsupported("the NPU does this on quantized tensors, not on integers")
        longs = (x for x in call.inputs if x.dtype == torch.int64)
        if not all(self._fits_int32(x, call) for x in longs):
            raise Unsupported("the NPU has no int64")

        context = self._context(call)
        quant, weights = context.quant, context.weights
        args, kwargs = _arguments(call, self.value)
        if weights and weights.remainder:
            wide = replace(context, quant=context.out.wide)
            first, second = (
                rule.lower(replace(wide, weights=part), *args, **kwargs)
                for part in (weights, weights.remainder)
            )
            return add(first, second, context.out)
        result = rule.lower(context, *args, **kwargs)
        if quant and result.dtype is not quant.dtype and call in self.storage.stated:
            return convert(result, quant)
        if quant is None and not call.is_float:
            raise Unsupported(f"the NPU has no {call.dtype}")
        return result

    def _fits_int32(self, x: Call, user: Call) -> bool:
        """An int64 does if the NPU has made it, or if it is a position in a tensor."""
        structure = self.storage.structure
        return (self.has(x) and x not in self.inputs) or structure.reads_as_position(x, user)

    def _context(self, call: Call) -> Context:
        quant, weights = self.storage.of(call), self.storage.weights.get(call)
        twice = bool(call.scope and call.scope.double_round)
        return Context(call.op, call.shape, call.dtype, quant, self.limits, weights, twice)

    def _by_power_rule(self, call: Call) -> Power:
        if (x := squared(call)) is not None:
            return square(self.value(x))
        if not all(x in self._powers for x in call.inputs):
            raise Unsupported("a part of its input is computed on the CPU")
        args, kwargs = _arguments(call, self._powers.__getitem__)
        return lower_step(self._context(call), *args, **kwargs)

    def _identity(self, source: Call) -> _Function:
        """Each level of a source, with its meaning."""
        power = self._powers.get(source)
        if power and (narrow := power.narrow):
            real = torch.from_numpy(narrow.quant.dequantize(levels(INT16)).clip(0) + power.offset)
            return _Function(narrow, real)
        if power:
            if source not in self._floats:
                code, steps = small_float(power.value, 0, power.most)
                real = torch.from_numpy(steps[:-1] * power.step + power.offset)
                self._floats[source] = _Function(Value(code, QParams(1.0, 0, INT16)), real, steps)
            return self._floats[source]
        stored = self.value(source)
        if stored.dtype is INT32:
            raise Unsupported("the NPU has no tables of int32")
        real = torch.from_numpy(stored.quant.dequantize(levels(stored.dtype)))
        return _Function(stored, real if source.is_float else real.long())

    def _extend(self, call: Call) -> _Function:
        """The function so far, with one more op."""
        known = [self._functions.get(x) for x in call.inputs]
        source = self.storage.structure.source[call]
        whole = all(f or x is source for f, x in zip(known, call.inputs, strict=True))
        if not whole or source in self._functions:
            # An earlier step ran elsewhere, so the function starts again from its result.
            if len(set(call.inputs)) > 1:
                raise Unsupported("a part of its input is computed on the CPU")
            source = call.inputs[0]
        start = next((f for f in known if f and source not in call.inputs), None)
        start = start or self._identity(source)

        def operand(x: Call) -> Tensor:
            return start.results.to(source.dtype) if x is source else self._rounded(x)

        return replace(start, results=call.compute(operand).flatten())

    def _rounded(self, call: Call) -> Tensor:
        """A step that a quantized program rounds is rounded here too."""
        results = self._functions[call].results
        if call.quant is None:
            return results
        rounded = call.quant.dequantize(call.quant.quantize(results.double().numpy()))
        return torch.from_numpy(rounded).to(results.dtype)

    def _tabulate(self, call: Call, function: _Function) -> Value:
        results = function.results.double().numpy()
        quant, owner = self.storage.of(call), self.storage.owner(call)
        if quant is None:
            finite = results[np.isfinite(results)]
            if len(finite) < len(results):
                raise Unsupported("its result is not quantized")
            quant = QParams.covering(finite.min(), finite.max(), function.source.dtype)
        exactly = not call.is_float or (owner is not None and owner.has(Trait.JOINS))
        if function.steps is not None:
            results = without_gap(results, function.steps, quant)
        if call.group is None:
            return tabulate(function.source, results, quant, exactly=exactly)
        # Every step of a recurrent layer has the same function, and it is slow to tabulate.
        source = function.source
        key = call.group, source.quant, source.shape, quant, exactly
        if key not in self._tables or not np.array_equal(self._tables[key][0], results):
            blank = Value(ir.Input(source.shape, source.dtype)(), source.quant)
            self._tables[key] = results, tabulate(blank, results, quant, exactly=exactly)
        return _applied(self._tables[key][1], source.node)


def _applied(function: Value, source: ir.Node) -> Value:
    """A copy of the nodes that lead to `function`, with `source` in place of their input."""
    copies: dict[ir.Node, ir.Node] = {}
    for node in ir.postorder([function.node], lambda each: each.inputs):
        inputs = (copies[x] for x in node.inputs)
        copies[node] = source if node.match(ir.Input) else node.op(*inputs)
    return Value(copies[function.node], function.quant)


def _is_on_integers(call: Call) -> bool:
    dtypes = {x.dtype for x in call.inputs}
    counts = call.has(Trait.COUNTS) and dtypes == {torch.bool}
    dtypes.add(call.dtype)
    return not counts and dtypes != {torch.bool} and dtypes <= {*_INDEX_TYPES, torch.bool}


def _arguments(call: Call, computed: Callable[[Call], Any]) -> tuple[Any, Any]:
    """As a rule takes them."""

    def argument(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return (leaf.float() if leaf.is_floating_point() else leaf).numpy()
        return computed(leaf) if isinstance(leaf, Call) else leaf

    return map_leaves(argument, (call.args, call.kwargs))
