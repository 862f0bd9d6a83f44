"""Handing tensors to the NPU as the device runtimes do: by position, as flat bytes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ethosc.errors import InputError
from ethosc.formats.payload import INPUTS, OUTPUTS, SCRATCH, Payload
from ethosc.sim import Simulator


def invoke(simulator: Simulator, arguments: Sequence[np.ndarray]) -> None:
    """Runs the delegate. `arguments` are the input and then the output buffers, in memory order."""
    check_binding(simulator.payload, arguments)
    count = len(simulator.payload.inputs)
    for target, result in zip(arguments[count:], simulator.run(arguments[:count]), strict=True):
        target.reshape(-1).view(np.uint8)[:] = result.reshape(-1).view(np.uint8)


def check_binding(payload: Payload, arguments: Sequence[np.ndarray]) -> None:
    """Refuse what a device would refuse, and also what it would silently get wrong."""
    slots = (*payload.inputs, *payload.outputs)
    if len(arguments) != len(slots):
        raise InputError(
            f"a delegate is called with {len(arguments)} tensors, but its command stream has "
            f"{len(payload.inputs)} inputs and {len(payload.outputs)} outputs"
        )
    for position, (array, slot) in enumerate(zip(arguments, slots, strict=True)):
        is_input = position < len(payload.inputs)
        if slot.region not in (SCRATCH, INPUTS if is_input else OUTPUTS):
            raise InputError(
                f"a delegate's argument {position} is not in the scratch region, "
                f"nor in that of the {'inputs' if is_input else 'outputs'}"
            )
        fits = array.nbytes == slot.nbytes
        if is_input:
            is_narrow_integer = array.dtype.kind in "iub" and array.itemsize <= 4
            fits = fits and is_narrow_integer and array.size == slot.elements
        if not fits:
            raise InputError(
                f"a delegate's argument {position} is {array.dtype}{list(array.shape)}, but its "
                f"command stream has {slot.elements:,} integers of {8 * slot.element_size} bits"
            )
