"""Compiles random IR graphs in random forms, and runs the bytes. `make fuzz` runs this."""

import argparse
import gc
import random
import sys
from collections import Counter

import numpy as np
from random_graphs import draw_graph, graph_of
from witness import CHIPS, varied, vela_for

from ethosc import ir, sim
from ethosc.backend.schedule import Schedule
from ethosc.pipeline.regions import prepared
from ethosc.transform.legalize import legalize
from ethosc.transform.rewrite import rewired
from ethosc.transform.tiling import tilings
from ethosc.transform.vela.workarounds import work_around


def assert_same(actual, wanted):
    for ours, theirs in zip(actual, wanted, strict=True):
        np.testing.assert_array_equal(np.ravel(ours), np.ravel(theirs))


def draw_legal(seed, chips=CHIPS):
    """A legal graph that computes what a random one does, its inputs, a Vela and a schedule."""
    choices, vela = random.Random(seed), vela_for(chips[seed % len(chips)])
    graph, feed = draw_graph(seed, vela.target.limits)
    limits = vela.target.limits
    changed = varied(prepared(graph), limits, choices)
    if choices.random() < 0.3:
        changed = next(tilings(changed), changed)
    legal = legalize(changed, limits, lambda _, x: choices.choice(x))
    kept = [feed[i].reshape(x.shape) for i, x in zip(legal.kept, legal.graph.inputs, strict=True)]
    assert_same(legal.graph.verify().evaluate(kept), graph.evaluate(feed))
    return legal.graph, kept, vela, Schedule(optimise=choices.choice([None, "Size"]))


def run_bytes(graph, feed, vela, schedule):
    return sim.Simulator(vela.compile(graph, schedule).payload).run(feed)


def check_bytes(graph, feed, vela, schedule):
    assert_same(run_bytes(graph, feed, vela, schedule), graph.evaluate(feed))


def failure(*case):
    try:
        check_bytes(*case)
    except Exception as error:
        return error
    return None


def simpler(graph, feed):
    """With one node as the only output, with one output less, or with one node as an input."""
    values = dict(graph.trace(feed))
    computed = [node for node in graph.nodes if node.inputs]
    choices = [[node] for node in computed if (node,) != graph.outputs]
    choices += [[node for node in graph.outputs if node is not x] for x in graph.outputs]
    for cut in reversed([node for node in computed if node not in graph.outputs]):
        new = {}
        for node in graph.nodes:
            new[node] = ir.Input(cut.shape, cut.dtype)() if node is cut else rewired(node, new)
        values[new[cut]] = values[cut]
        choices.append([new[node] for node in graph.outputs])
    for smaller in map(graph_of, filter(None, choices)):
        yield smaller, [values[node] for node in smaller.inputs]


def shrunk(graph, feed, vela, schedule, error):
    for smaller, inputs in simpler(graph, feed):
        case = work_around(smaller, vela.target.limits), inputs, vela, schedule
        if len(case[0].nodes) < len(graph.nodes) and type(found := failure(*case)) is type(error):
            return shrunk(*case, found)
    return graph, error


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=20_000)
    parser.add_argument("--targets", nargs="+", default=CHIPS, help="taken in turn")
    arguments = parser.parse_args()
    counts = Counter()
    gc.freeze()
    for seed in range(arguments.first, arguments.first + arguments.count):
        try:
            case = draw_legal(seed, arguments.targets)
        except Exception as error:
            print(f"seed {seed} fails before Vela: {error!r:.200}", flush=True)
            counts["FAILED"] += 1
            continue
        if error := failure(*case):
            graph, error = shrunk(*case, error)
            reason = " ".join(str(error).split())[:200]
            print(f"seed {seed} {case[2].target.name} {type(error).__name__}: {reason}")
            print(graph, flush=True)
        counts["FAILED" if error else "right"] += 1
    print(", ".join(f"{count} {kind}" for kind, count in counts.most_common()))
    return int("FAILED" in counts)


if __name__ == "__main__":
    sys.exit(main())
