"""The passes that turn a graph into one that Vela compiles rightly for a chip."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from ethosc import ir
from ethosc.target import Limits
from ethosc.transform.adds import convolve_adds
from ethosc.transform.copies import (
    activate_late,
    copy_elementwise,
    rescale_for_tables,
    stage_constants,
)
from ethosc.transform.edges import trim_edges
from ethosc.transform.forms import is_legal
from ethosc.transform.repeats import join_repeats
from ethosc.transform.reshapes import move_reshapes
from ethosc.transform.selection import Choose, NoForm, first_form, select_forms
from ethosc.transform.vela.cascades import push_slices
from ethosc.transform.vela.workarounds import WORKAROUNDS, Workaround, work_around

__all__ = ["Choose", "Legalized", "NoForm", "first_form", "legalize", "run_passes"]

Passes = dict[str, Callable[[ir.Graph], ir.Graph]]
"""By name, in the order in which they run."""


@dataclass(frozen=True)
class Legalized:
    graph: ir.Graph
    kept: tuple[int, ...]
    """Which of the inputs are still read. Vela would drop the others without a word."""


def legalize(
    graph: ir.Graph,
    limits: Limits,
    choose: Choose = first_form,
    workarounds: Sequence[Workaround] = WORKAROUNDS,
) -> Legalized:
    passes: Passes = {
        "join repeats": partial(join_repeats, limits=limits),
        "select forms": partial(select_forms, limits=limits, choose=choose),
        "move reshapes": move_reshapes,
        "activate late": activate_late,
        "convolve adds": partial(convolve_adds, limits=limits),
        "push slices": push_slices,
        "trim edges": trim_edges,
        "stage constants": stage_constants,
        # A chip that chains elementwise operations applies a table sooner than a rescale.
        "rescale for tables": (lambda graph: graph) if limits.chains else rescale_for_tables,
        "copy elementwise": copy_elementwise,
        # This comes last, since any other pass may bring about what it avoids.
        "work around Vela": partial(work_around, limits=limits, workarounds=workarounds),
    }
    graph = run_passes(graph, passes, limits)
    kept = tuple(index for index, node in enumerate(graph.inputs) if graph.uses[node])
    return Legalized(ir.Graph(tuple(graph.inputs[index] for index in kept), graph.outputs), kept)


def run_passes(graph: ir.Graph, passes: Passes, limits: Limits) -> ir.Graph:
    """The result must be well typed and legal. If it is not, the error names the pass to blame."""
    results = {}
    for name, run in passes.items():
        results[name] = graph = run(graph)
    if (fault := _fault(graph, limits)) is None:
        return graph
    # The tuner runs the passes hundreds of times, so the earlier results are checked only now.
    for name, result in reversed(results.items()):
        if _fault(result, limits) is None:
            break
        culprit = name
    raise ir.InvalidGraph(f"the graph is not legal from the pass {culprit!r} on: {fault}")


def _fault(graph: ir.Graph, limits: Limits) -> str | None:
    try:
        graph.verify()
    except ir.InvalidGraph as error:
        return str(error)
    illegal = (node for node in graph.nodes if not is_legal(node, limits))
    return next((f"the NPU cannot do {node!r}" for node in illegal), None)
