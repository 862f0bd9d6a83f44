"""A model as a plain graph of ATen calls, which is quick to rewrite and to run.

An ATen op applied to a `Call` makes another `Call`, and applied to tensors alone it just computes.
So code that rewrites a model reads like PyTorch, and constants fold by themselves.
"""

from __future__ import annotations

import contextlib
import math
import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ethosc import torch_private
from ethosc.graph.qparams import QParams
from ethosc.graph.signature import CHANNELS_LAST, Signature, TensorSpec
from ethosc.graph.traits import Trait, has_trait
from ethosc.ir import Origin, Shape, postorder

aten = torch.ops.aten
INPUT, PARAMETER = "input", "parameter"


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, list | tuple):
        items = [map_leaves(function, item) for item in tree]
        return items if isinstance(tree, list) else tuple(items)
    if isinstance(tree, dict):
        return {key: map_leaves(function, item) for key, item in tree.items()}
    return function(tree)


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, tree)
    return found


def type_name(kind: type | str) -> str:
    return kind if isinstance(kind, str) else f"{kind.__module__}.{kind.__qualname__}"


@dataclass(frozen=True)
class Scope:
    """Where a call is in the user's model."""

    origin: Origin
    modules: tuple[tuple[str, str], ...] = ()
    """The path and the full type name of each enclosing module, outermost first."""
    stays_float: bool = False
    node: str = ""
    """The name of its node in the graph that the user exported."""
    target: str = ""
    """That node's op, such as aten.mean.dim."""
    cpu_reason: str = ""
    """Why the importer left the call on the CPU. Empty if it did not."""
    is_opaque: bool = False
    """The call cannot be run on the host, so zeros are used in place of its results."""
    double_round: bool = False
    """The original's kernels round a convolution's result twice."""


class Pair(NamedTuple):
    """The parts of a complex tensor."""

    real: Any
    imag: Any


@dataclass(eq=False, repr=False)
class Call:
    """One call of an op, which also represents its result. Constant arguments are plain tensors."""

    op: Any
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    shape: Shape = ()
    dtype: torch.dtype | None = None
    """None if the result is not one tensor."""
    name: str = ""
    scope: Scope | None = None
    quant: QParams | None = None
    """The result's quantization, if the model was already quantized when it was imported."""
    wide: bool = False
    """The result needs int16, even in an int8 model."""
    group: Hashable = None
    """Calls of one group share a range."""
    pair: Pair | None = None
    """For a complex result, the calls that compute its two parts. Only importers read this."""
    unsigned: bool = False
    """Outside the NPU the result is stored as uint8, which is the int8 value plus 128."""
    stays_int64: bool = False
    """The CPU cannot widen the result to int64, so the NPU writes each element as two words."""

    @property
    def cpu_reason(self) -> str:
        return self.scope.cpu_reason if self.scope else ""

    @cached_property
    def inputs(self) -> list[Call]:
        return [leaf for leaf in leaves((self.args, self.kwargs)) if isinstance(leaf, Call)]

    @cached_property
    def _has_plain_arguments(self) -> bool:
        """No input is in a list or a keyword, so `compute` need not search for any."""
        return len(self.inputs) == sum(isinstance(x, Call) for x in self.args)

    @cached_property
    def is_static(self) -> bool:
        """Whether it depends only on parameters. Such calls exist only in a trainable model."""
        return self.op == PARAMETER or (bool(self.inputs) and all(x.is_static for x in self.inputs))

    @property
    def origin(self) -> Origin:
        return self.scope.origin if self.scope else Origin(op=self.name)

    @property
    def is_float(self) -> bool:
        return self.dtype is not None and self.dtype.is_floating_point

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def has(self, traits: Trait) -> bool:
        """Whether the call's op has any of these traits."""
        return has_trait(self.op, traits)

    def numel(self) -> int:
        return math.prod(self.shape)

    def compute(self, value: Callable[[Call], Any]) -> Any:
        """Runs the op in PyTorch, given each input's value."""
        if self._has_plain_arguments:
            return self.op(
                *[value(x) if isinstance(x, Call) else x for x in self.args], **self.kwargs
            )
        args, kwargs = map_leaves(
            lambda leaf: value(leaf) if isinstance(leaf, Call) else leaf, (self.args, self.kwargs)
        )
        return self.op(*args, **kwargs)

    def attribute(self, scope: Scope | None) -> Call:
        """Sets `scope` on this call and those that feed it, stopping at any that has a scope."""
        pending = [self] if scope else []
        while pending:
            if (call := pending.pop()).scope is None:
                call.scope = scope
                pending += call.inputs
                pending += [part for part in call.pair or () if isinstance(part, Call)]
        return self

    @classmethod
    def __torch_function__(cls, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        # For `tensor * call`, returning NotImplemented makes Python call `__rmul__`.
        is_op = torch_private.is_overload(op)
        return apply(op, *args, **kwargs or {}) if is_op else NotImplemented

    def reshape(self, *shape: int) -> Call:
        if self.op is aten.reshape.default and self.quant is None and self.scope is None:
            return self.args[0].reshape(*shape)
        shape = tuple(self.numel() // -math.prod(shape) if n == -1 else n for n in shape)
        if math.prod(shape) != self.numel():
            raise ValueError(f"{list(self.shape)} cannot take the shape {list(shape)}")
        if shape == self.shape:
            return self
        return Call(aten.reshape.default, (self, list(shape)), {}, shape, self.dtype)

    def permute(self, *dims: int) -> Call:
        order = [dim % self.ndim for dim in dims]
        if order == sorted(order):
            return self
        shape = tuple(self.shape[dim] for dim in order)
        return Call(aten.permute.default, (self, order), {}, shape, self.dtype)

    def transpose(self, first: int, second: int) -> Call:
        order = list(range(self.ndim))
        order[first], order[second] = order[second], order[first]
        return self.permute(*order)

    def narrow(self, dim: int, start: int, length: int) -> Call:
        dim %= self.ndim
        if length == self.shape[dim]:
            return self
        shape = (*self.shape[:dim], length, *self.shape[dim + 1 :])
        return Call(aten.slice.Tensor, (self, dim, start, start + length, 1), {}, shape, self.dtype)

    def __add__(self, other: Any) -> Call:
        return apply(aten.add.Tensor, self, other)

    def __sub__(self, other: Any) -> Call:
        return apply(aten.sub.Tensor, self, other)

    def __mul__(self, other: Any) -> Call:
        return apply(aten.mul.Tensor, self, other)

    def __rsub__(self, other: Any) -> Call:
        return apply(aten.neg.default, self) + other

    __radd__, __rmul__ = __add__, __mul__

    def __getstate__(self) -> dict[str, Any]:
        """An ATen op cannot be pickled, so its name is stored instead."""
        name = str(self.op) if torch_private.is_overload(self.op) else None
        return vars(self) | {"op": (name, None if name else self.op), "pair": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        name, op = state["op"]
        vars(self).update(state, op=operator.attrgetter(name)(torch.ops) if name else op)

    def __repr__(self) -> str:
        return f"<{self.op} {self.dtype}{list(self.shape)}>"


def is_dynamic(x: object) -> bool:
    """Whether an argument depends on the model's inputs."""
    return isinstance(x, Call) and not x.is_static


def complete(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Makes every argument positional unless it is keyword-only, and fills in their defaults."""
    if not torch_private.is_overload(op):
        return tuple(args), kwargs
    rest = dict(kwargs)
    missing = [a for a in torch_private.schema(op).arguments[len(args) :] if not a.kwarg_only]
    return (*args, *(rest.pop(a.name, a.default_value) for a in missing)), rest


def apply(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Records a call without expanding it, or computes it if every argument is constant."""
    if not any(isinstance(leaf, Call) for leaf in leaves((args, kwargs))):
        return op(*args, **kwargs)
    return record(op, args, kwargs, describe(op, args, kwargs))


def describe(op: Any, args: Any, kwargs: Any) -> Any:
    """The result of a call, as tensors that have shapes and types but no data."""

    def empty(leaf: Any) -> Any:
        if isinstance(leaf, Call | Tensor):
            return torch.empty(leaf.shape, dtype=leaf.dtype, device="meta")
        return torch.device("meta") if isinstance(leaf, torch.device) else leaf

    if (result := _without_meta_kernel(op, args, kwargs)) is not None:
        return result
    if op in (aten.index.Tensor, aten.index_put.default):
        # A constant mask decides the shape, so it must keep its data.
        indices = [x if isinstance(x, Tensor) else empty(x) for x in args[1]]
        return op(empty(args[0]), indices, *map_leaves(empty, tuple(args[2:])))
    return op(*map_leaves(empty, args), **map_leaves(empty, kwargs))


def _without_meta_kernel(op: Any, args: Any, kwargs: Any) -> Tensor | None:
    """A fast path of `describe` for `cat` and pointwise ops.

    Their meta kernels import torch's tracing compiler, which takes longer than compiling a small
    model. For any other op, or on an error, this returns None and the meta kernel is used.
    """
    shapes = [tuple(x.shape) for x in leaves((args, kwargs)) if isinstance(x, Call | Tensor)]
    with contextlib.suppress(RuntimeError, ValueError, IndexError):
        if op is aten.cat.default:
            sizes, dim = np.array(shapes), args[1] if len(args) > 1 else kwargs.get("dim", 0)
            sizes[:, dim] = sizes[:, dim].sum()
            (shape,) = set(map(tuple, sizes.tolist()))
        elif torch.Tag.pointwise in getattr(op, "tags", ()):
            shape = np.broadcast_shapes(*shapes)
        else:
            return None
        # One element of each operand is enough to find the result's type.
        args, kwargs = map_leaves(
            lambda x: (
                torch.ones([1] * x.ndim, dtype=x.dtype) if isinstance(x, Call | Tensor) else x
            ),
            (args, kwargs),
        )
        if isinstance(one := op(*args, **kwargs), Tensor):
            return torch.empty(shape, dtype=one.dtype, device="meta")
    return None


def record(op: Any, args: Any, kwargs: dict[str, Any], example: Any) -> Any:
    """Makes a call with the shape and type of `example`. Several results get a `getitem` each."""
    args, kwargs = complete(op, args, kwargs)
    if isinstance(example, Tensor):
        call = Call(op, args, kwargs, tuple(example.shape), example.dtype)
        call.is_static  # noqa: B018  (cached now, since finding it later would recurse deeply)
        return call
    call = Call(op, args, kwargs)
    if not isinstance(example, list | tuple):
        return call
    return [record(operator.getitem, (call, i), {}, item) for i, item in enumerate(example)]


@dataclass(frozen=True)
class Model:
    inputs: tuple[Call, ...]
    outputs: tuple[Any, ...]
    """Each output is a call or a constant."""

    @cached_property
    def calls(self) -> list[Call]:
        return postorder([*self.inputs, *self.results], lambda call: call.inputs)

    @cached_property
    def results(self) -> list[Call]:
        return [output for output in self.outputs if isinstance(output, Call)]

    @cached_property
    def users(self) -> dict[Call, list[Call]]:
        users: defaultdict[Call, list[Call]] = defaultdict(list)
        for call in self.calls:
            for x in dict.fromkeys(call.inputs):
                users[x].append(call)
        return users

    @property
    def is_quantized(self) -> bool:
        return any(call.quant for call in self.calls)

    def orders(self, signature: Signature) -> dict[Call, Shape]:
        """The axis order in memory of each input or output that is stored channels-last."""
        edges = self.edges(signature)
        return {call: spec.order for call, spec in edges if spec.order == CHANNELS_LAST}

    def edges(self, signature: Signature) -> list[tuple[Call, TensorSpec]]:
        """The inputs, and the outputs that are not constant, each with its spec."""
        specs = *signature.inputs, *signature.outputs
        pairs = zip((*self.inputs, *self.outputs), specs, strict=True)
        return [(call, spec) for call, spec in pairs if isinstance(call, Call)]

    def only_user(self, call: Call) -> Call | None:
        users = self.users[call]
        return users[0] if len(users) == 1 and call not in self.results else None

    def rewrite(self, rule: Callable[[Call, Call], Call | None]) -> Model:
        """Returns a copy of the model in which `rule` may replace each call.

        `rule(old, call)` gets the original call and the same call on the rewritten inputs. It
        returns a replacement, or None to keep `call`.
        """
        new: dict[Call, Call] = {}

        def renew(leaf: Any) -> Any:
            return new[leaf] if isinstance(leaf, Call) else leaf

        for old in self.calls:
            call = old
            if any(new[x] is not x for x in old.inputs):
                args, kwargs = map_leaves(renew, (old.args, old.kwargs))
                call = replace(old, args=args, kwargs=kwargs)
            new[old] = (rule(old, call) or call).attribute(old.scope)
            new[old].is_static  # noqa: B018
        return Model(tuple(new[call] for call in self.inputs), map_leaves(renew, self.outputs))

    def trace(
        self, inputs: Sequence[Tensor], alter: Callable[[Call, Any], Any] | None = None
    ) -> Iterator[tuple[Call, Any]]:
        """Runs the model in PyTorch, and yields each call with its value.

        `alter` may change a value before later calls use it.
        """
        values = dict(zip(self.inputs, inputs, strict=True))
        waiting = Counter(x for call in self.calls for x in call.inputs)
        for call in self.calls:
            value = values[call] if call.op == INPUT else call.compute(values.__getitem__)
            values[call] = alter(call, value) if alter else value
            yield call, values[call]
            for x in call.inputs:
                waiting[x] -= 1
                if not waiting[x]:
                    del values[x]

    def run(
        self, inputs: Sequence[Tensor], alter: Callable[[Call, Any], Any] | None = None
    ) -> list[Any]:
        wanted = set(self.results)
        values = {call: value for call, value in self.trace(inputs, alter) if call in wanted}
        return [values[x] if isinstance(x, Call) else x for x in self.outputs]
