"""A header that runs the model with Arm's driver alone.

The arena holds the scratch, then any fast scratch, then what must outlive a call. Vela reuses an
input's bytes as soon as it has read them, so state cannot stay in the scratch.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ethosc.export.c_header import Buffer, Header, StateBuffer, first_state
from ethosc.export.c_source import aligned, hexadecimal, identifier
from ethosc.formats.metadata import Metadata, Port
from ethosc.formats.payload import Payload, Slot
from ethosc.sim import Simulator


@dataclass(frozen=True)
class _Feedback:
    """Where the command stream reads a state and where it writes the next value."""

    read: int | None
    written: int
    checksum: int
    """The next value's CRC-32 on the test vector. The value itself can be too large to store."""


def describe(
    payload: Payload,
    metadata: Metadata,
    arguments: Sequence[Port],
    images: Sequence[int],
    name: str,
    test_inputs: Sequence[np.ndarray] | None,
) -> Header:
    """`arguments` has all of the model's inputs. `test_inputs` has those that the NPU reads."""
    metadata.require_describes(payload)
    test_outputs = None if test_inputs is None else Simulator(payload).run(test_inputs)
    read = _buffers(metadata.inputs, payload.inputs, test_inputs)
    written = _buffers(metadata.outputs, payload.outputs, test_outputs)
    end = aligned(payload.scratch_size) + aligned(metadata.fast_scratch_size)

    states, loops, kept = [], [], {}
    for tie in metadata.state:
        made, given = written[tie.output], read.get(tie.input)
        initial = first_state(made, tie)
        states.append(StateBuffer(tie.input, initial, {"OFFSET": end}))
        checksum = 0 if made.test is None else zlib.crc32(made.test.tobytes())
        loops.append(_Feedback(given.offset if given else None, made.offset or 0, checksum))
        kept[tie.input] = end
        end += aligned(len(initial))

    inputs = []
    for position, port in enumerate(arguments):
        buffer = read.get(port.name) or _unread(port, test_inputs is not None)
        offset = kept.get(port.name, buffer.offset)
        if offset is None:
            offset, end = end, end + aligned(buffer.nbytes)
        inputs.append(replace(buffer, offset=offset, is_image=position in images))
    own = {tie.output for tie in metadata.state if tie.initial is not None}
    outputs = [buffer for output, buffer in written.items() if output not in own]

    sizes = {
        "COMMANDS_SIZE": len(payload.commands),
        "WEIGHTS_OFFSET": aligned(len(payload.commands)),
        "WEIGHTS_SIZE": len(payload.weights),
        "SCRATCH_SIZE": payload.scratch_size,
        "FAST_SCRATCH_SIZE": metadata.fast_scratch_size,
        "ARENA_SIZE": end,
    }
    code = _Code(identifier(name), states, loops)
    functions = [*code.reset(), *code.run(sizes)]
    if test_inputs is not None:
        functions += code.self_test(len(inputs), len(outputs))
    includes = ("<stddef.h>", "<stdint.h>", "<string.h>", '"ethosu_driver.h"')
    data = model_data(payload)
    return Header(
        "Arm's driver", data, metadata, sizes, inputs, outputs, states, includes, functions
    )


def model_data(payload: Payload) -> bytes:
    """The commands and then the weights, each padded to a cache line."""
    commands = payload.commands.ljust(aligned(len(payload.commands)), b"\0")
    # The extra byte keeps the weights' address inside the array even if there are no weights.
    return commands + payload.weights.ljust(aligned(len(payload.weights) + 1), b"\0")


def _buffers(
    ports: Sequence[Port], slots: Sequence[Slot], tests: Sequence[np.ndarray] | None
) -> dict[str, Buffer]:
    buffers = {}
    for index, (port, slot) in enumerate(zip(ports, slots, strict=True)):
        test = None if tests is None else tests[index].astype(port.dtype)
        buffers[port.name] = Buffer(port, np.dtype(port.dtype), test=test, offset=slot.offset)
    return buffers


def _unread(port: Port, tested: bool) -> Buffer:
    """An unused input keeps its index and gets space, so firmware can treat all inputs alike."""
    test = np.zeros(port.shape, port.dtype) if tested else None
    return Buffer(port, np.dtype(port.dtype), test=test)


class _Code:
    """Generates the header's C functions, line by line."""

    def __init__(
        self, symbol: str, states: Sequence[StateBuffer], loops: Sequence[_Feedback]
    ) -> None:
        self._symbol, self._macro = symbol, symbol.upper()
        self._states, self._loops = states, loops

    def reset(self) -> Iterator[str]:
        if not self._states:
            return
        yield "/* Sets the state to its initial value. Call this before the first run. */"
        yield from self._opening("reset", "void *arena")
        for index, state in enumerate(self._states):
            at, size = self._place("STATE", index)
            if state.fill is None:
                yield f"    memcpy({at}, {self._symbol}_state{index}_initial, {size});"
            else:
                yield f"    memset({at}, {self._macro}_STATE{index}_FILL, {size});"
        yield from ("    return 0;", "}", "")

    def run(self, sizes: Mapping[str, int]) -> Iterator[str]:
        data, macro = f"{self._symbol}_data", self._macro
        scratch = aligned(sizes["SCRATCH_SIZE"])
        regions = {f"{data} + {macro}_WEIGHTS_OFFSET": f"{macro}_WEIGHTS_SIZE", "base": scratch}
        # A driver with fast memory rejects a third region larger than that memory, even if unused.
        # A driver without it uses the address given here, so the region must overlap nothing.
        if sizes["FAST_SCRATCH_SIZE"]:
            regions[f"base + {scratch}"] = f"{macro}_FAST_SCRATCH_SIZE"
        addresses = ", ".join(f"(uintptr_t)({address})" for address in regions)
        yield "/* One inference. Write every input first; an output may share an input's bytes."
        yield " * Returns 0, or the driver's error, in which case the state is unchanged. */"
        yield from self._opening("run", "struct ethosu_driver *driver, void *arena")
        yield f"    uint64_t addresses[] = {{{addresses}}};"
        yield f"    const size_t sizes[] = {{{', '.join(map(str, regions.values()))}}};"
        yield "    int status;"
        for index, loop in enumerate(self._loops):
            if loop.read is not None:
                at, size = self._place("STATE", index)
                yield f"    memcpy(base + {loop.read}, {at}, {size});"
        call = f"driver, {data}, {macro}_COMMANDS_SIZE, addresses, sizes, {len(regions)}"
        yield f"    status = ethosu_invoke({call});"
        yield "    if (status != 0) return status;"
        for index, loop in enumerate(self._loops):
            at, size = self._place("STATE", index)
            yield f"    memcpy({at}, base + {loop.written}, {size});"
        yield from ("    return 0;", "}", "")

    def self_test(self, inputs: int, outputs: int) -> Iterator[str]:
        symbol = self._symbol
        yield from _CRC32.format(symbol=symbol).split("\n")
        yield "/* Checks the model's data and runs the test vector. Returns 0 if every byte matches"
        yield " * the simulator, 1 if one differs, 2 if the data does not match its checksum, or"
        yield " * the driver's error. After a run, any state is left reset. */"
        yield from self._opening("self_test", "struct ethosu_driver *driver, void *arena")
        yield "    int status, differs = 0;"
        yield "    size_t i;"
        checksum = f"{symbol}_crc32({symbol}_data, {self._macro}_DATA_SIZE)"
        yield "    /* One test input would miss most corrupted weights, so use a checksum. */"
        yield f"    if ({checksum} != {self._macro}_DATA_CRC32) return 2;"
        yield "    /* Overwrite old results, so that they cannot make this test pass. */"
        yield f"    memset(base, 0xA5, {self._macro}_SCRATCH_SIZE);"
        for index in range(outputs):
            at, size = self._place("OUTPUT", index)
            wanted = f"((const uint8_t *){symbol}_test_output{index})[i]"
            yield f"    for (i = 0; i < {size}; i++) ({at})[i] = (uint8_t)~{wanted};"
        if not outputs:
            yield "    (void)i;"
        reset = [f"    {symbol}_reset(arena);"] if self._states else []
        yield from reset
        for index in range(inputs):
            at, size = self._place("INPUT", index)
            yield f"    memcpy({at}, {symbol}_test_input{index}, {size});"
        yield f"    status = {symbol}_run(driver, arena);"
        for index in range(outputs):
            at, size = self._place("OUTPUT", index)
            yield f"    differs |= memcmp({at}, {symbol}_test_output{index}, {size}) != 0;"
        for index, loop in enumerate(self._loops):
            at, size = self._place("STATE", index)
            yield f"    differs |= {symbol}_crc32({at}, {size}) != {hexadecimal(loop.checksum)};"
        yield from reset
        yield from ("    return status != 0 ? status : differs;", "}", "")

    def _opening(self, function: str, parameters: str) -> Iterator[str]:
        yield f"static inline int {self._symbol}_{function}({parameters}) {{"
        yield "    uint8_t *const base = (uint8_t *)arena;"

    def _place(self, kind: str, index: int) -> tuple[str, str]:
        """A buffer's address and its size."""
        prefix = f"{self._macro}_{kind}{index}"
        return f"base + {prefix}_OFFSET", f"{prefix}_BYTES"


_CRC32 = """\
/* The CRC-32 of zlib. The bytes are volatile to stop the compiler from precomputing it. */
static inline uint32_t {symbol}_crc32(const volatile uint8_t *bytes, size_t count) {{
    uint32_t crc = 0xFFFFFFFFu;
    while (count--) {{
        crc ^= *bytes++;
        for (int bit = 0; bit < 8; bit++) crc = (crc >> 1) ^ (crc & 1u ? 0xEDB88320u : 0u);
    }}
    return ~crc;
}}
"""
