"""What calibration and lowering must agree on: which calls are tables, and which share a range."""

from __future__ import annotations

from collections.abc import Iterator, Set

import torch
from torch import Tensor

from ethosc.graph.model import Call, Model, aten, is_dynamic, leaves
from ethosc.graph.squares import front_end, is_steep, squared, sums_of_squares
from ethosc.graph.traits import Trait
from ethosc.ir import postorder

_INTEGERS = (torch.int32, torch.int64, torch.bool)


class Structure:
    def __init__(self, model: Model) -> None:
        self.model = model
        self.source: dict[Call, Call] = {}
        """For each call that is a pointwise function of one tensor, the earliest such tensor."""
        self.squares: set[Call] = set()
        """The steps from squares to a sum of them that a steep function reads."""
        self._find_sources()
        steep = [x for x in self.source if is_steep(x) and not (x.scope and x.scope.stays_float)]
        if steep and (found := sums_of_squares(model, map(self.source.__getitem__, steep))):
            self.squares = found
            self._find_sources()
        self.sources = set(self.source.values())
        logarithms = (call for call in model.calls if call.has(Trait.LOGARITHM))
        self.front_ends = set[Call]().union(*map(front_end, logarithms))
        """The calls from a transform to the logarithm of its spectrum."""
        self.angles = _angles(model)
        """The steps from integer inputs to a sine or a cosine, which are left to the CPU."""

    def _find_sources(self) -> None:
        self.source.clear()
        for call in self.model.calls:
            if call not in self.squares and (source := self._source(call)):
                self.source[call] = source

    def _source(self, call: Call) -> Call | None:
        if not call.has(Trait.POINTWISE) or not _has_levels(call) or call.op is aten.clone.default:
            return None
        tensors = [x for x in leaves((call.args, call.kwargs)) if isinstance(x, Call | Tensor)]
        if any(x.numel() > 1 for x in tensors if not is_dynamic(x)):
            return None
        sources = {self._root(x, call) for x in call.inputs if is_dynamic(x)}
        if len(sources) != 1:
            return None
        source = sources.pop()
        readable = _has_levels(source) or source.dtype == torch.uint8
        return source if readable and source.shape == call.shape else None

    def _root(self, x: Call, user: Call) -> Call:
        """A function starts afresh after one that runs elsewhere."""
        floats = [bool(call.scope and call.scope.stays_float) for call in (x, user)]
        return self.source.get(x, x) if floats[0] == floats[1] else x

    def reads_as_position(self, x: Call, user: Call) -> bool:
        """Whether `user` only looks x up, or only moves it for others that do."""
        if user.has(Trait.LOOKS_UP) and user.dtype != x.dtype:
            return True
        if not user.has(Trait.SELECTS) or user in self.model.results:
            return False
        return all(self.reads_as_position(user, later) for later in self.model.users[user])

    def preparing(self, computed: Set[Call]) -> set[Call]:
        """The integer steps from the inputs to any of `computed`. On the NPU, they would be a
        delegate of their own."""
        plain: set[Call] = set()
        for call in self.model.calls:
            if call.dtype in _INTEGERS and plain.issuperset(call.inputs):
                plain.add(call)
        read = (x for call in computed for x in call.inputs if x in plain)
        return set(postorder(read, lambda call: call.inputs)) if plain else set()

    def passes_range(self, call: Call, user: Call) -> bool:
        """Whether `user` gives the same result if `call` is rounded to `user`'s own range."""
        if not user.is_float or (user.scope and user.scope.stays_float) or user in self.angles:
            return False
        return user.has(Trait.JOINS) or (
            user.has(Trait.SELECTS | Trait.CLAMPS) and user.args[0] is call
        )

    def range_sharers(self, call: Call) -> Iterator[Call]:
        """`call`, then each sole user in turn whose range would serve for it."""
        yield call
        while (user := self.model.only_user(call)) and self.passes_range(call, user):
            yield (call := user)

    def is_inside_table(self, call: Call) -> bool:
        """Whether the call is only ever a step of a longer function, and so is never stored."""
        source = self.source.get(call)
        if source is None or call in self.model.results:
            return False
        return all(self.source.get(user) is source for user in self.model.users[call])

    def is_unrounded(self, call: Call) -> bool:
        """Whether the call is only ever read as an exact sum of squares, and so needs no range."""
        if call not in self.squares or call in self.model.results:
            return False
        return all(
            self.source.get(user) is call or (user in self.squares and squared(user) is None)
            for user in self.model.users[call]
        )

    def moved_on_cpu(self, computed: Set[Call]) -> set[Call]:
        """The moves and joins that are no reason to call the NPU, if the CPU has `computed` these.

        Their results stay on the CPU, and at least some of their data is there already.
        """
        model, inputs = self.model, set(self.model.inputs)
        leaving: dict[Call, None] = {}
        for call in reversed(model.calls):
            stays = all(user in computed or user in leaving for user in model.users[call])
            if stays and call not in computed and _only_moves(call):
                leaving[call] = None
        made, found = set(computed), set()
        for call in reversed(leaving):
            if any(x in made and (x.is_float or not call.has(Trait.LOOKS_UP)) for x in call.inputs):
                made.add(call)
                found.add(call)
            elif call.has(Trait.SELECTS) and all(x in inputs or x in found for x in call.inputs):
                found.add(call)
        return found


def _angles(model: Model) -> set[Call]:
    """A position has no range that calibration could find, and its sine needs all of its digits."""
    counted: set[Call] = set()
    for call in model.calls:
        learned = call.is_float and call.has(Trait.LOOKS_UP)
        follows = all(x in counted or x.is_static for x in call.inputs) and not learned
        if not call.quant and (follows if call.inputs else call.dtype in _INTEGERS):
            counted.add(call)
    waves = (
        call
        for call in model.calls
        if call.op in (aten.sin.default, aten.cos.default) and call.args[0] in counted
    )
    found = postorder(
        waves, lambda call: [x for x in call.inputs if x.is_float and not x.is_static]
    )
    return {call for call in found if not call.is_static}


def _only_moves(call: Call) -> bool:
    """A copy is where a quantized program rounds again."""
    joins = call.has(Trait.JOINS) and not call.has(Trait.POINTWISE)
    return joins or call.has(Trait.SELECTS) or call.op is aten.clone.default


def _has_levels(call: Call) -> bool:
    return call.is_float or call.dtype == torch.bool
