"""Finds the channel axis of an input or an output from the nearest convolution or pooling layer.

The file format does not settle this: a .tflite may take NCHW images, and an ONNX file NHWC ones.
"""

from __future__ import annotations

from collections import deque
from typing import Any

from ethosc.graph.model import Call, Model, aten
from ethosc.graph.traits import Trait

CHANNEL_AXES = {"nchw": 1, "nhwc": 3}
_AXES: tuple[int, ...] = (0, 1, 2, 3)


def input_channel_axis(model: Model, x: Call, usual: int) -> int:
    """Returns 1 or 3. If neither a layer nor the shape shows the axis, returns `usual`."""
    pending, seen = deque([(x, _AXES)]), {x}
    while pending:
        call, axes = pending.popleft()
        for user in model.users[call]:
            if _has_channels(user) and user.args[0] is call and axes[1] in (1, 3):
                return axes[1]
            if _keeps_axes(user) and user not in seen:
                seen.add(user)
                order = user.args[1] if user.op is aten.permute.default else range(4)
                pending.append((user, tuple(axes[axis] for axis in order)))
    few = [axis for axis in (1, 3) if x.shape[axis] <= 4]
    return few[0] if len(few) == 1 else usual


def output_channel_axis(output: Any, usual: int) -> int:
    """Returns 1 or 3. If no layer shows the axis, returns `usual`."""
    pending, seen = deque([(output, _AXES)] if isinstance(output, Call) else []), set()
    while pending:
        call, axes = pending.popleft()
        if _has_channels(call) and axes[1] in (1, 3):
            return axes[1]
        if _keeps_axes(call) and call not in seen:
            seen.add(call)
            if call.op is aten.permute.default:
                axes = tuple(axes[call.args[1].index(axis)] for axis in range(4))
            pending += [(x, axes) for x in call.inputs if x.ndim == 4]
    return usual


def _has_channels(call: Call) -> bool:
    """Whether the call is a 4-D convolution or pooling layer, whose channels are on axis 1."""
    is_layer = call.has(Trait.WEIGHTED | Trait.POOLS) and call.op is not aten.linear.default
    return is_layer and call.ndim == 4


def _keeps_axes(call: Call) -> bool:
    mixes = call.op is aten.reshape.default or call.has(Trait.WEIGHTED)
    return call.ndim == 4 and not mixes and call.op is not aten.matmul.default
