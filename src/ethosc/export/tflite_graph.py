"""Writes a drop-in replacement for a source .tflite. It has the same inputs and outputs, keeps
internal state internal, and copies the operators that the NPU cannot run.

Importing this needs the `tflite` extra.
"""

from __future__ import annotations

import copy
import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ethosc.errors import CompileError
from ethosc.export.delegate import Delegate
from ethosc.export.tflite_arena import NpuOperator
from ethosc.export.tflite_memory import MemoryPlanner, add_npu_operator
from ethosc.formats import tflite_model
from ethosc.formats import tflite_schema as schema
from ethosc.formats.appended import with_archive_of
from ethosc.formats.metadata import KEY, Port
from ethosc.formats.tflite_model import Assembly, Encoding
from ethosc.formats.tflite_schema import Original, StateKind
from ethosc.graph.model import Call, aten
from ethosc.graph.signature import State, TensorSpec
from ethosc.program import Partition


def write(program: Partition[Delegate], original: Original) -> bytes:
    return with_archive_of(original.file, _Writer(program, original).write())


class _Writer:
    def __init__(self, program: Partition[Delegate], original: Original) -> None:
        self._program, self._source = program, tflite_model.unpack(original.content)
        self._old, self._new = self._source.subgraphs[0], Assembly(self._source)
        self._graph = self._new.main
        self._states = list(zip(program.signature.own_state, original.state, strict=True))
        self._first_values: dict[int, bytes] = {}
        """The initial values of the variable tensors that do not start at their zero point."""
        self._sizes: dict[int, int] = {}
        """The size in bytes of each output of the operators that stay on the CPU."""
        self._held: defaultdict[Call, dict[Encoding, int]] = defaultdict(dict)
        """The tensors that hold each call's result."""
        self._edges: dict[int, int] = {}
        """For each input and output of the original, the tensor that stands for it."""
        self._variables: dict[Call, int] = {}
        """Maps the call that computes a state's next value to the state's variable tensor."""
        self._made: dict[Call, dict[int, int]] = {}
        """For each operator that stays on the CPU, a map from old tensor indices to new ones."""
        self._npu: list[tuple[NpuOperator, Delegate]] = []

    def write(self) -> bytes:
        model, signature = self._program.model, self._program.signature
        for call, spec, old in zip(model.inputs, signature.inputs, self._old.inputs, strict=False):
            index = self._new.add_tensor(self._edge(old, spec))
            self._held[call][_encoding(spec)] = self._edges[old] = index
        handles = self._read_state()
        for step in self._program.steps:
            if isinstance(step, Call):
                self._add_cpu_step(step)
            else:
                self._add_delegate(step)
        for tie, handle in handles.items():
            new = self._tensor(model.outputs[tie.output], _encoding(signature.inputs[tie.input]))
            self._new.add_operator("ASSIGN_VARIABLE", [handle, new], [])
        parts = {split.output for split in signature.splits}
        positions = signature.unsplit_positions(len(self._old.outputs))
        for x, spec, position in zip(model.outputs, signature.outputs, positions, strict=False):
            old = self._old.outputs[position]
            if position in parts:
                index = self._output(x, spec, old)
                self._graph.tensors[index].name = spec.name.encode()
            elif (index := self._edges.get(old, -1)) < 0:
                index = self._edges[old] = self._output(x, spec, old)
            self._graph.outputs.append(index)
        self._graph.inputs = [self._edges[old] for old in self._old.inputs]
        self._copy_descriptions()
        if self._npu:
            variables = {i: self._first_values.get(i) for i in self._variables.values()}
            MemoryPlanner(self._new, self._npu, variables, self._sizes).plan()
        return tflite_model.pack(self._new.model)

    def _edge(self, old: int, spec: TensorSpec) -> Any:
        """The original's tensor, with another type or shape only if the user asked for one."""
        tensor, encoding = self._new.copied(self._old.tensors[old]), _encoding(spec)
        if encoding != Encoding.of(tensor):
            asked = encoding.tensor("", ())
            tensor.type, tensor.quantization = asked.type, asked.quantization
        signature = self._program.signature
        if signature.images or signature.splits or signature.nhwc_outputs or signature.nchw_outputs:
            tensor.shape, tensor.shapeSignature = list(spec.shape), None
        return tensor

    def _output(self, x: Any, spec: TensorSpec, old: int) -> int:
        if not isinstance(x, Call):
            return self._new.add_tensor(self._new.copied(self._old.tensors[old]))
        index, tensor = self._tensor(x, _encoding(spec)), self._edge(old, spec)
        if (
            index not in (*self._edges.values(), *self._graph.outputs)
            and not self._graph.tensors[index].isVariable
        ):
            self._graph.tensors[index] = tensor
            return index
        # One tensor cannot have two names.
        shape = np.array(x.shape, "<i4")
        sizes = self._new.add_tensor(Encoding("int32").tensor("", shape.shape), shape.tobytes())
        self._new.add_operator("RESHAPE", [index, sizes], [index := self._new.add_tensor(tensor)])
        return index

    def _tensor(self, call: Call, encoding: Encoding) -> int:
        """The tensor with the call's result in this encoding. Adds a CPU conversion if needed."""
        held = self._held[call]
        if encoding not in held:
            have, source = next(iter(held.items()))
            name = "QUANTIZE" if encoding.scale else "DEQUANTIZE" if have.scale else "CAST"
            tensor = encoding.tensor(f"{call.origin.module}:{encoding.dtype}", call.shape)
            held[encoding] = self._new.add_tensor(tensor)
            self._new.add_operator(name, [source], [held[encoding]])
        return held[encoding]

    def _read_state(self) -> dict[State, int]:
        """Returns the handle of each resource variable."""
        model, signature, new = self._program.model, self._program.signature, self._new
        handles: dict[State, int] = {}
        on_npu = self._holds_variables_on_npu()
        if not on_npu and any(storage is StateKind.RESOURCE for _, storage in self._states):
            new.add_operator("CALL_ONCE", [], [], initSubgraphIndex=len(new.model.subgraphs))
            start = new.add_subgraph(b"initial state")
        for (tie, storage), first in zip(self._states, signature.stored_initial_state, strict=True):
            if storage is StateKind.OPERATOR:
                continue
            spec = signature.inputs[tie.input]
            encoding = _encoding(spec)
            index = new.add_tensor(encoding.tensor(spec.name, spec.shape))
            self._held[model.inputs[tie.input]][encoding] = index
            if storage is StateKind.VARIABLE or on_npu:
                # TFLite Micro fills it with its zero point, at the start and on Reset().
                self._graph.tensors[index].isVariable = True
                self._variables[model.outputs[tie.output]] = index
                fill = encoding.zero_point if encoding.dtype == "int8" else 0
                if storage is StateKind.RESOURCE and (first != fill).any():
                    self._first_values[index] = first.numpy().tobytes()
                continue
            value = new.add_tensor(
                encoding.tensor(spec.name, spec.shape), first.numpy().tobytes(), start
            )
            new.add_operator("ASSIGN_VARIABLE", [self._handle(spec.name, start), value], [], start)
            handles[tie] = self._handle(spec.name, self._graph)
            new.add_operator("READ_VARIABLE", [handles[tie]], [index])
        return handles

    def _holds_variables_on_npu(self) -> bool:
        """Whether resource variables can become variable tensors that the NPU updates.

        U85 firmware has no kernels for resource variables, since Vela's files need none. A single
        NPU call must read every old value and write every new one.
        """
        model, regions = self._program.model, self._program.regions
        if len(regions) != 1 or not regions[0].metadata.target.startswith("ethos-u85"):
            return False
        made, on_cpu = {x.call for x in regions[0].outputs}, self._program.steps
        read = {x for step in on_cpu if isinstance(step, Call) for x in step.inputs}
        return all(
            model.outputs[tie.output] in made and model.inputs[tie.input] not in read
            for tie, storage in self._states
            if storage is StateKind.RESOURCE
        )

    def _handle(self, name: str, graph: Any) -> int:
        handle = self._new.add_tensor(Encoding("resource").tensor(name, ()), graph=graph)
        self._new.add_operator("VAR_HANDLE", [], [handle], graph, container="", sharedName=name)
        return handle

    def _add_cpu_step(self, step: Call) -> None:
        if step.op is aten.clone.default:
            self._held[step] = self._held[step.args[0]]
        elif step.op is operator.getitem:
            old = self._old.operators[step.args[0].args[0].position].outputs
            if step.args[1] < len(old):
                index = self._made[step.args[0]][old[step.args[1]]]
                encoding = Encoding.of(self._graph.tensors[index])
                self._held[step][encoding] = index
                self._sizes[index] = step.numel() * np.dtype(encoding.dtype).itemsize
        else:
            kept, *arguments = step.args
            tensors = self._made[step] = {
                index: self._tensor(x, Encoding.of(old))
                for index, x in zip(kept.operands, arguments, strict=True)
                if not (old := self._old.tensors[index]).isVariable
            }
            self._new.copy_operator(self._old.operators[kept.position], tensors)

    def _add_delegate(self, delegate: Delegate) -> None:
        metadata = delegate.metadata
        inputs = [
            self._tensor(x.call, _stored(x.call, port))
            for x, port in zip(delegate.inputs, metadata.inputs, strict=True)
        ]
        if any(i in x.outputs for x, _ in self._npu for i in self._variables_among(inputs)):
            raise CompileError("a variable tensor would be read after its next value is written")
        outputs = []
        for x, port in zip(delegate.outputs, metadata.outputs, strict=True):
            encoding = _stored(x.call, port)
            if (index := self._variables.get(x.call)) is None:
                index = self._new.add_tensor(encoding.tensor(port.name, port.shape))
            self._held[x.call].setdefault(encoding, index)
            outputs.append(index)
        placed = NpuOperator(len(self._graph.operators), delegate.payload, inputs, outputs)
        self._npu.append((placed, delegate))
        variables = self._variables_among([*inputs, *outputs])
        inputs, outputs = ([i for i in side if i not in variables] for side in (inputs, outputs))
        add_npu_operator(self._new, [*inputs, *variables], outputs)

    def _variables_among(self, tensors: Sequence[int]) -> list[int]:
        return [index for index in dict.fromkeys(tensors) if index in self._variables.values()]

    def _copy_descriptions(self) -> None:
        """Copies the metadata and signatures, except those that refer to internal tensors."""
        source, model = self._source, self._new.model
        model.description, model.signatureDefs = "Compiled by ethosc", []
        for entry in source.metadata:
            name, data = tflite_model.name_of(entry), source.buffers[entry.buffer].data
            if data is not None and name not in schema.ABOUT_TENSORS and not name.startswith(KEY):
                self._new.add_metadata(name, data)
        for signature in copy.deepcopy(source.signatureDefs):
            ends = [*(signature.inputs or []), *(signature.outputs or [])]
            if not signature.subgraphIndex and all(x.tensorIndex in self._edges for x in ends):
                for end in ends:
                    end.tensorIndex = self._edges[end.tensorIndex]
                model.signatureDefs.append(signature)


def _encoding(spec: TensorSpec) -> Encoding:
    if not (spec.integer and spec.quant):
        return Encoding(str(spec.dtype).removeprefix("torch."))
    dtype = "uint8" if spec.unsigned else spec.quant.dtype.name
    return Encoding(dtype, spec.quant.scale, spec.quant.zero_point + 128 * spec.unsigned)


def _stored(call: Call, port: Port) -> Encoding:
    return Encoding("bool" if call.dtype is torch.bool else port.dtype, port.scale, port.zero_point)
