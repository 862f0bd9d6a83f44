"""Adds the memory plan, and the buffers of the `ethos-u` operators, to a .tflite being built."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from flatbuffers import flexbuffers

from ethosc.errors import CompileError
from ethosc.export.delegate import Delegate
from ethosc.export.tflite import fast_scratch
from ethosc.export.tflite_arena import Arena, Need, NpuOperator
from ethosc.formats import commands, tflite_model
from ethosc.formats import tflite_schema as schema
from ethosc.formats.commands import DmaCopy
from ethosc.formats.metadata import Metadata, numbered_key
from ethosc.formats.payload import CONSTANTS, Payload
from ethosc.formats.tflite_micro import padded
from ethosc.formats.tflite_model import Assembly, Encoding
from ethosc.sim import Simulator
from ethosc.stream import require_no_hazard
from ethosc.stream.constants import with_shared_constants

_BYTES = Encoding("uint8")


def add_npu_operator(
    new: Assembly, inputs: list[int], outputs: list[int], graph: Any = None
) -> Any:
    added = new.add_operator(schema.OPERATOR_NAME, inputs, outputs, graph)
    added.customOptions = list(flexbuffers.Dumps(schema.OPERATOR_KIND))
    return added


@dataclass(frozen=True)
class MemoryPlanner:
    new: Assembly
    npu: Sequence[tuple[NpuOperator, Delegate]]
    variables: Mapping[int, bytes | None]
    """The NPU's variable tensors, each with its initial value, or None for the zero point."""
    sizes: Mapping[int, int]
    """The sizes in bytes of tensors whose shapes are set by a kernel and not by the file."""

    def plan(self) -> None:
        graph, new = self.new.main, self.new
        arena = Arena([each for each, _ in self.npu], self._needs(), self.variables)
        operators = [graph.operators[each.position] for each, _ in self.npu]
        payloads = [arena.placed(each) for each, _ in self.npu]
        records = [self._described(*pair) for pair in self.npu]
        if self.variables and self._may_ask_for_memory(self.npu[-1][0].position + 1):
            # TFLite Micro reuses the scratch after the last operator that uses it. An empty
            # operator at the end protects the variables, which are stored in the scratch.
            operators.append(add_npu_operator(new, [], []))
            payloads.append(self._copying([], b""))
            records.append(replace(records[-1], inputs=(), outputs=()))
        if records[0].target.startswith("ethos-u65"):
            # NXP's delegate for the i.MX 93 gives the first operator's constants to all of them.
            payloads = with_shared_constants(payloads)
        for payload, (_, delegate) in zip(payloads, self.npu, strict=False):
            _require_same(payload, delegate)

        fast_size, fast_offset = fast_scratch(max(x.fast_scratch_size for x in records), arena.size)
        offsets = {(0, index): offset for index, offset in arena.offsets.items()}

        def add_scratch(number: int) -> list[int]:
            parts = ("scratch", arena.scratch_size, 0), ("scratch_fast", fast_size, fast_offset)
            graph, added = new.model.subgraphs[number], []
            for name, size, offset in parts:
                added.append(new.add_tensor(_BYTES.tensor(name, [size]), graph=graph))
                offsets[number, added[-1]] = offset
            return added

        scratch, constants = add_scratch(0), dict[bytes, int]()
        for number, (operator, payload) in enumerate(zip(operators, payloads, strict=True)):
            if payload.weights not in constants:
                constants[payload.weights] = self._buffer("read_only", payload.weights)
            stream = self._buffer("ethos_u_command_stream", payload.commands)
            operator.inputs[:0] = [stream, constants[payload.weights], *scratch]
            new.add_metadata(numbered_key(number), records[number].to_bytes())
        if first_values := {arena.offsets[i]: x for i, x in self.variables.items() if x}:
            self._add_initialization(first_values, add_scratch)
        graphs = enumerate(new.model.subgraphs)
        indices = [(number, index) for number, x in graphs for index in range(len(x.tensors))]
        plan = [offsets.get(each, schema.UNPLANNED) for each in indices]
        header = [0, len(new.model.subgraphs), len(plan)]
        new.add_metadata(schema.MEMORY_PLAN, np.array([*header, *plan], "<i4").tobytes())

    def _add_initialization(self, first_values: Mapping[int, bytes], add_scratch: Any) -> None:
        """Adds a subgraph in which the NPU copies in the initial values, once after a reset."""
        new, copies, values = self.new, [], b""
        for offset, value in first_values.items():
            copies.append(DmaCopy(len(values), offset, padded(len(value)), CONSTANTS))
            values += value.ljust(copies[-1].length, b"\0")
        number, payload = len(new.model.subgraphs), self._copying(copies, values)
        graph = new.add_subgraph(b"initial state")
        buffers = ("ethos_u_command_stream", payload.commands), ("read_only", payload.weights)
        leading = [self._buffer(name, data, graph) for name, data in buffers]
        add_npu_operator(new, [*leading, *add_scratch(number)], [], graph)
        new.add_operator("CALL_ONCE", [], [], initSubgraphIndex=number)
        new.main.operators.insert(0, new.main.operators.pop())

    def _copying(self, copies: Sequence[DmaCopy], constants: bytes) -> Payload:
        empty = commands.emptied(self.npu[0][1].payload.commands)
        stream = commands.with_copies(empty, copies, [])
        return Payload(stream, constants or bytes(schema.ALIGNMENT), 0, (), ())

    def _buffer(self, name: str, data: bytes, graph: Any = None) -> int:
        return self.new.add_tensor(_BYTES.tensor(name, [len(data)]), data, graph)

    def _may_ask_for_memory(self, start: int) -> bool:
        """Whether a kernel at or after `start` may request scratch memory outside the plan."""
        names = (
            tflite_model.operator_name(self.new.model, x) for x in self.new.main.operators[start:]
        )
        return not {"QUANTIZE", "DEQUANTIZE", "ASSIGN_VARIABLE"}.issuperset(names)

    def _needs(self) -> dict[int, Need]:
        graph, uses = self.new.main, defaultdict[int, list[int]](list)
        steps = [graph.inputs, *(x.inputs + x.outputs for x in graph.operators), graph.outputs]
        for position, indices in enumerate(steps, -1):
            for index in indices:
                uses[index].append(position)
        needs = {}
        for index, found in uses.items():
            tensor, encoding = graph.tensors[index], Encoding.of(graph.tensors[index])
            # TFLite Micro allocates the variable tensors of CPU kernels separately.
            is_apart = tensor.isVariable and index not in self.variables
            if index < 0 or is_apart or tflite_model.is_constant(self.new.model, tensor):
                continue
            size = (
                math.prod(tensor.shape)
                * np.dtype(encoding.dtype if encoding.is_numeric else "i4").itemsize
            )
            life = range(-1, len(steps)) if tensor.isVariable else range(found[0], found[-1] + 1)
            needs[index] = Need(life, max(size, self.sizes.get(index, 0)))
        return needs

    def _described(self, placed: NpuOperator, delegate: Delegate) -> Metadata:
        """The delegate's metadata, without variable operands and with the file's tensor names."""
        metadata = delegate.metadata
        inputs, outputs = (
            tuple(
                replace(port, name=tflite_model.name_of(self.new.main.tensors[index]))
                for port, index in zip(ports, indices, strict=True)
                if index not in self.variables
            )
            for ports, indices in (
                (metadata.inputs, placed.inputs),
                (metadata.outputs, placed.outputs),
            )
        )
        callers = tuple(tie for tie in metadata.state if tie.initial is None)
        return replace(metadata, inputs=inputs, outputs=outputs, state=callers)


def _require_same(payload: Payload, delegate: Delegate) -> None:
    """Checks that a changed command stream gives the same outputs as the verified original."""
    if payload.commands != delegate.payload.commands:
        require_no_hazard(payload)
        actual, wanted = (
            Simulator(x).run(delegate.test_inputs) for x in (payload, delegate.payload)
        )
        if not all(map(np.array_equal, actual, wanted)):
            raise CompileError(
                "the command stream gives another result once its operands are placed. Nothing "
                "was written. This is a fault in ethosc; please report it."
            )
