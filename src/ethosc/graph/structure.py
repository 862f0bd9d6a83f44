"""What calibration and lowering must agree on: which calls are tables, and which share a range."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from ethosc.graph.model import Call, Model, aten, is_dynamic, leaves
from ethosc.graph.traits import Trait


class Structure:
    def __init__(self, model: Model) -> None:
        self.model = model
        self.source: dict[Call, Call] = {}
        """For each call that is a pointwise function of one tensor, the earliest such tensor."""
        for call in model.calls:
            if source := self._source(call):
                self.source[call] = source
        self.sources = set(self.source.values())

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

    def passes_range(self, call: Call, user: Call) -> bool:
        """Whether `user` gives the same result if `call` is rounded to `user`'s own range."""
        if not user.is_float or (user.scope and user.scope.stays_float):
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


def _has_levels(call: Call) -> bool:
    return call.is_float or call.dtype == torch.bool
