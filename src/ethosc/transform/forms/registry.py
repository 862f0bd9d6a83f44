"""A form is a subgraph that computes exactly what one node does, and is nearer to the chip.

Its nodes need not be legal themselves: they get forms in turn. Forms are offered best guess first.
A form that returns the node itself leaves it for Vela to take apart.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from ethosc.ir import Node, Op
from ethosc.target import Limits

Form = tuple[str, Callable[[], Node]]
Offer = TypeVar("Offer", bound=Callable[[Any, Limits], Iterator[Form]])
Check = TypeVar("Check", bound=Callable[[Any, Limits], bool])
NATIVE = "native"

_OFFERS: defaultdict[type, list[Callable[[Any, Limits], Iterator[Form]]]] = defaultdict(list)
_Checks = dict[type, Callable[[Any, Limits], bool]]
_NATIVE: _Checks = {}
_LEGAL: _Checks = {}


def forms(*kinds: type[Op]) -> Callable[[Offer], Offer]:
    """Registers a function that yields forms for a node."""

    def register(offer: Offer) -> Offer:
        for kind in kinds:
            _OFFERS[kind].append(offer)
        return offer

    return register


def native(*kinds: type[Op]) -> Callable[[Check], Check]:
    """Registers the test of whether a node may be chosen as its own form."""
    return _registering(_NATIVE, kinds)


def legal(*kinds: type[Op]) -> Callable[[Check], Check]:
    """Registers the test of whether Vela can be given a node at all, if that is wider than
    `native`, which also turns away shapes that are merely slow."""
    return _registering(_LEGAL, kinds)


def offered(node: Node, limits: Limits) -> dict[str, Callable[[], Node]]:
    found: dict[str, Callable[[], Node]] = {}
    if _is_native(node, limits):
        found[NATIVE] = lambda: node
    for offer in _offers(node):
        found.update(offer(node, limits))
    return found


def is_legal(node: Node, limits: Limits) -> bool:
    return (_check(_LEGAL, node) or _is_native)(node, limits)


def _is_native(node: Node, limits: Limits) -> bool:
    """An op that has neither a test nor any form is always native."""
    check = _check(_NATIVE, node)
    return check(node, limits) if check else not _offers(node)


def _registering(checks: _Checks, kinds: tuple[type[Op], ...]) -> Callable[[Check], Check]:
    def register(check: Check) -> Check:
        checks.update(dict.fromkeys(kinds, check))
        return check

    return register


def _offers(node: Node) -> list[Callable[[Any, Limits], Iterator[Form]]]:
    return [offer for kind in type(node.op).__mro__ for offer in _OFFERS.get(kind, ())]


def _check(checks: _Checks, node: Node) -> Callable[[Any, Limits], bool] | None:
    return next((checks[kind] for kind in type(node.op).__mro__ if kind in checks), None)
