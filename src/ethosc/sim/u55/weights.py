"""Rebuilds a kernel from weights in the order in which the NPU consumes them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ethosc.sim import weight_codec
from ethosc.sim.kernels import SUB_KERNEL, Traversal, require_empty_padding, round_up, runs

_INPUT_GROUP = 8
"""Input channels that are multiplied together."""


@dataclass(frozen=True, slots=True)
class U55WeightOrder:
    """The parameters that determine the order of a weight stream. That order is, outermost first:

    output block, input block, sub-kernel, input group (part-kernel-first), output micro-block,
    tap, input group (depth-first), output channel, input channel.

    With two cores, each has a stream of its own for every second output channel.
    """

    traversal: Traversal
    kernel: tuple[int, int]
    dilation: tuple[int, int]
    inputs: int
    outputs: int
    input_bytes: int
    block_depth: int
    micro_block_depth: int
    cores: int

    def input_blocks(self) -> list[tuple[int, int]]:
        """Runs of equal input blocks: how many, and the channels in each, padding included."""
        if self.traversal is Traversal.DEPTHWISE:
            return [(1, 1)]
        if self.traversal is Traversal.DEPTH_FIRST:
            depth = 32 // self.input_bytes
            return [(round_up(self.inputs, depth) // depth, depth)]
        return [(count, round_up(depth, _INPUT_GROUP)) for count, depth in runs(self.inputs, 16)]

    def sub_kernels(self) -> Iterator[tuple[slice, slice, int]]:
        """The rows and columns of each part of the kernel, and its taps, padding included."""
        multiple = {
            Traversal.DEPTH_FIRST: 1,
            Traversal.PART_KERNEL_FIRST: 4 // self.input_bytes,
            Traversal.DEPTHWISE: 4,
        }[self.traversal]
        height, width = self.kernel
        step_y, step_x = (SUB_KERNEL // dilation for dilation in self.dilation)
        for y in range(0, height, step_y):
            for x in range(0, width, step_x):
                rows, columns = min(step_y, height - y), min(step_x, width - x)
                yield slice(y, y + rows), slice(x, x + columns), round_up(rows * columns, multiple)

    def unpack(self, streams: tuple[bytes, ...]) -> np.ndarray:
        values = np.empty((*self.kernel, self.inputs, self.outputs), np.int16)
        for core, stream in enumerate(streams):
            depth = (self.block_depth + self.cores - 1 - core) // self.cores
            _unpack(stream, self, max(depth, 1), values[..., core :: self.cores])
        return values


def _unpack(data: bytes, order: U55WeightOrder, block_depth: int, out: np.ndarray) -> None:
    """Fill `out`, one core's share of the kernel, from that core's stream."""
    padded_inputs = sum(count * depth for count, depth in order.input_blocks())
    per_output = padded_inputs * sum(taps for _, _, taps in order.sub_kernels())
    parts = [
        (count, depth, round_up(depth, order.micro_block_depth))
        for count, depth in runs(out.shape[-1], block_depth)
    ]
    expected = per_output * sum(count * padded for count, _, padded in parts)
    stream = weight_codec.decode(data, expected)
    position = channel = 0
    for count, depth, padded in parts:
        length = count * padded * per_output
        blocks = _output_blocks(stream[position : position + length], order, count, padded)
        real = blocks[:, :, : order.inputs, :, :depth]
        out[..., channel : channel + count * depth] = real.reshape(*out.shape[:3], -1)
        position += length
        channel += count * depth
    require_empty_padding(stream, out)


def _output_blocks(stream: np.ndarray, order: U55WeightOrder, count: int, depth: int) -> np.ndarray:
    """Equal output blocks, as (rows, columns, padded inputs, block, channel in the block)."""
    by_block = stream.reshape(count, -1)
    micro = order.micro_block_depth
    taps_in_all = sum(taps for _, _, taps in order.sub_kernels())
    parts = []
    for blocks, inputs in order.input_blocks():
        run, by_block = np.split(by_block, [blocks * inputs * taps_in_all * depth], axis=1)
        run = run.reshape(count, blocks, -1)
        group = min(inputs, _INPUT_GROUP)
        outer = inputs // group if order.traversal is Traversal.PART_KERNEL_FIRST else 1
        inner = inputs // group // outer
        kernel = np.empty((*order.kernel, blocks * inputs, count, depth), np.int16)
        for rows, columns, taps in order.sub_kernels():
            part, run = np.split(run, [inputs * taps * depth], axis=2)
            part = part.reshape(count, blocks, outer, depth // micro, taps, inner, micro, group)
            # To: tap; input block, group and channel; output block, micro-block and channel.
            part = part.transpose(4, 1, 2, 5, 7, 0, 3, 6)
            place = kernel[rows, columns]
            place[...] = part[: place.shape[0] * place.shape[1]].reshape(place.shape)
        parts.append(kernel)
    return np.concatenate(parts, axis=2)
