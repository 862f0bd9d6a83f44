"""Where a compiled model would not suit the firmware that comes with its board."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from ethosc.export.delegate import Delegate
from ethosc.formats import tflite_micro
from ethosc.formats.metadata import Port
from ethosc.formats.tflite_graphs import Graphs
from ethosc.report.wording import size
from ethosc.target import Target
from ethosc.target.firmware import Firmware

_IMAGE_CHANNELS = (1, 3)
_PIXEL_LEVELS = ((1.0, -128), (1 / 255, -128), (1 / 127.5, -1), (1 / 127.5, 0))
"""The int8 scales and zero points under which a byte less 128 is the pixel, in its usual ranges."""


def warnings(
    target: Target, delegates: Sequence[Delegate], arena: int, on_cpu: bool, from_tflite: bool
) -> Iterator[str]:
    """What comes from a .tflite keeps that one's CPU operators and hidden state."""
    if (firmware := target.firmware) is None:
        return
    yield from _memory(firmware, target, delegates, arena)
    if on_cpu or len(delegates) != 1:
        if firmware.needs_tflite and not from_tflite:
            yield (
                f"{firmware.name} runs only a .tflite, which needs the whole model on the NPU. "
                "End the model before the ops on the CPU, and do those in the application."
            )
        return
    metadata = delegates[0].metadata
    # The application only copies the model's own state, so its type does not matter.
    copied = {name for x in metadata.state if x.initial for name in (x.input, x.output)}
    for port in (*metadata.inputs, *metadata.outputs):
        if firmware.types and port.dtype not in firmware.types and port.name not in copied:
            remedy = "Pass --io int8" if port.scale else "Keep indices out of the model's edges"
            yield f"{firmware.name} takes no {port.dtype}, and {port.name} is that. {remedy}."
    if firmware.writes_pixels:
        state = {tie.input for tie in metadata.state}
        for port in metadata.inputs:
            if port.name not in state:
                yield from _image(firmware, port)
    own = [x.input for x in metadata.state if x.initial]
    if firmware.needs_tflite and own and not from_tflite:
        yield (
            f"{firmware.name} feeds no state back. The application must give {', '.join(own)} "
            "its first value, and then the last call's output."
        )


def notes(target: Target, delegates: Sequence[Delegate]) -> Iterator[str]:
    firmware = target.firmware
    unsigned = any(x.metadata.pixels and x.metadata.pixel_type == "uint8" for x in delegates)
    if firmware and not firmware.needs_tflite and unsigned:
        yield (
            "ExecuTorch's Ethos-U backend takes a uint8 input only from version 1.3 on. For an "
            "earlier runtime, pass --pixels int8."
        )
    if firmware and firmware.always_subtracts and unsigned:
        yield (
            f"{firmware.name} takes 128 from each pixel, and this model takes the camera's bytes "
            "as they are. Pass --pixels int8, or remove that loop."
        )


def tflite_warnings(target: Target, graphs: Graphs) -> Iterator[str]:
    """For a file that keeps the original's inputs, outputs and CPU operators."""
    firmware, main = target.firmware, graphs.main
    if not (firmware and firmware.runs_linux) and (missing := tflite_micro.missing_kernels(graphs)):
        yield (
            f"TFLite Micro has no kernel for {', '.join(missing)}, so it cannot run this file. "
            "End the model earlier with --end-at, or add such a kernel to the firmware."
        )
    for tensor in (main.tensors[index] for index in (*main.inputs, *main.outputs)):
        if (
            firmware
            and firmware.types
            and tensor.dtype == "float32"
            and "float32" not in firmware.types
        ):
            yield f"{firmware.name} takes no float32, and {tensor.name} is that. Pass --io int8."


def tflite_notes(graphs: Graphs) -> Iterator[str]:
    if custom := tflite_micro.unknown_kernels(graphs):
        yield f"The arena does not count any memory that {', '.join(custom)} may ask for."


def _memory(
    firmware: Firmware, target: Target, delegates: Sequence[Delegate], arena: int
) -> Iterator[str]:
    fast = max((x.metadata.fast_scratch_size for x in delegates), default=0)
    if firmware.arena_size and arena > firmware.arena_size:
        yield (
            f"{firmware.name} has an arena of {size(firmware.arena_size)}, and the model needs "
            f"{size(arena)}. Enlarge it, or pass --sram-budget."
        )
    if firmware.fast_memory_size and fast > firmware.fast_memory_size:
        yield (
            f"{firmware.name} has {size(firmware.fast_memory_size)} of fast memory, and the model "
            f"needs {size(fast)}. Enlarge it, or choose another --memory-mode."
        )
    if firmware.arena_in_dram and not target.dedicated_sram:
        yield (
            f"{firmware.name} keeps the arena in DRAM, and {target.memory_mode} is tuned and timed "
            "for one in SRAM. Use a Dedicated_Sram mode."
        )


def _image(firmware: Firmware, port: Port) -> Iterator[str]:
    shape = port.stored_shape
    if len(shape) != 4 or not {shape[1], shape[3]} & {*_IMAGE_CHANNELS}:
        return
    faults = {}
    if shape[0] != 1 or shape[3] not in _IMAGE_CHANNELS:
        faults["--input-layout nhwc"] = f"is stored as {list(shape)}"
    if not _takes_bytes(port):
        faults["--pixels int8" if firmware.always_subtracts else "--pixels"] = (
            "takes normalized values"
        )
    if faults:
        yield (
            f"{firmware.name} writes an image as raw NHWC pixels, and {port.name} "
            f"{' and '.join(faults.values())}. If it is an image, pass {' '.join(faults)}."
        )


def _takes_bytes(port: Port) -> bool:
    return port.dtype == "uint8" or any(
        (port.dtype, port.zero_point) == ("int8", zero_point)
        and math.isclose(port.scale or 1.0, scale, rel_tol=0.01)
        for scale, zero_point in _PIXEL_LEVELS
    )
