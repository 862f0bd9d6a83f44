"""The list of workarounds, and the pass that applies it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ethosc import ir
from ethosc.target import Limits
from ethosc.transform.rewrite import Rules
from ethosc.transform.vela import cascades, chains, constants, folding, gathers, rescales


@dataclass(frozen=True)
class Workaround:
    rewrite: Callable[..., Any]
    kinds: tuple[type[ir.Op], ...] = ()
    """With any, `rewrite` is a rule for nodes of these kinds. Else it takes the whole graph."""
    is_needed: Callable[[Limits], bool] = lambda limits: True

    @property
    def name(self) -> str:
        return self.rewrite.__name__


WORKAROUNDS = (
    Workaround(folding.keep_outputs),
    Workaround(folding.copy_repeated_outputs),
    Workaround(gathers.wait_before_gather),
    Workaround(gathers.wait_after_gather),
    # One rule may bring about what another avoids, so these run together until none applies.
    Workaround(rescales.merge_through_int32, (ir.Rescale,)),
    Workaround(rescales.widen_as_product, (ir.Rescale,), lambda limits: limits.scales_every_result),
    Workaround(
        folding.copy_slices,
        (ir.MatMul, ir.SumChannels, ir.Reverse, ir.Resize, ir.MinAlong, ir.Gather, ir.Scatter),
    ),
    Workaround(folding.copy_dilated_slice, (ir.Conv,)),
    Workaround(folding.copy_shared_slice, (ir.MatMul,)),
    Workaround(folding.copy_before_rescale, (ir.Rescale, ir.Add)),
    Workaround(folding.copy_joined, (ir.Concat, ir.Pad)),
    Workaround(folding.copy_rescaled_parts, (ir.Concat, ir.Pad)),
    Workaround(rescales.keep_saturation, (ir.Rescale, ir.Add)),
    Workaround(rescales.isolate_sigmoid, (ir.Sigmoid, ir.Clamp, ir.Table, ir.Rescale)),
    Workaround(rescales.keep_table_narrowing, (ir.Rescale,)),
    Workaround(rescales.separate_shared_rescale, (ir.Binary, ir.Copy, ir.Slice)),
    Workaround(rescales.keep_operand_scales, (ir.Add,)),
    Workaround(rescales.cast_as_product, (ir.Rescale,)),
    Workaround(folding.unfuse_table, (ir.Table,), lambda limits: not limits.table_memory),
    Workaround(
        rescales.keep_long_multiplier,
        (ir.Rescale,),
        lambda limits: limits.int16_multiplier_bits < 31,
    ),
    Workaround(rescales.keep_operands_narrow, (ir.Binary,), lambda limits: limits.wide_tensors),
    Workaround(
        rescales.rescale_in_final_shape,
        (ir.Binary, ir.Copy, ir.SumChannels),
        lambda limits: limits.scales_any_operand,
    ),
    Workaround(chains.chain_in_written_shape, (ir.Binary,), lambda limits: limits.chains),
    Workaround(chains.copy_broadcast_slice, (ir.Binary,), lambda limits: limits.chains),
    Workaround(chains.copy_single_slice, (ir.Binary,), lambda limits: limits.chains),
    Workaround(chains.break_chain, (ir.Table,), lambda limits: limits.chains),
    # These only change how a node is spelled, which the rules above would not recognize.
    Workaround(cascades.keep_sliced_whole),
    Workaround(constants.pad_zeros_by_concat),
    Workaround(constants.distinguish_weights),
)


def work_around(
    graph: ir.Graph, limits: Limits, workarounds: Sequence[Workaround] = WORKAROUNDS
) -> ir.Graph:
    needed = (each for each in workarounds if each.is_needed(limits))
    for are_rules, group in itertools.groupby(needed, lambda each: bool(each.kinds)):
        if are_rules:
            rules = Rules()
            for each in group:
                rules.rule(*each.kinds)(each.rewrite)
            graph = rules(graph)
        else:
            for each in group:
                graph = each.rewrite(graph)
    return graph
