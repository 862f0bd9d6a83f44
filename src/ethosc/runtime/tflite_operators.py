"""The operators of a .tflite that run on the CPU. Importing this needs the `tflite` extra."""

from __future__ import annotations

from typing import Any

import numpy as np

from ethosc.errors import InputError
from ethosc.formats import tflite_model
from ethosc.formats.tflite_model import Encoding
from ethosc.formats.tflite_schema import OPERATOR_NAME
from ethosc.runtime.litert import LiteRtError, LiteRtModel


class CpuOperators:
    """Resource variables are kept here. Every other operator runs alone in LiteRT."""

    def __init__(self, content: bytes, stored: dict[int, np.ndarray]) -> None:
        """`stored` holds the main graph's tensors, except the constants."""
        self._model, self._stored = tflite_model.unpack(content), stored
        self._variables: dict[Any, np.ndarray] = {}
        self._handles: dict[tuple[int, int], Any] = {}
        self._alone: dict[int, tuple[LiteRtModel, dict[int, int]]] = {}
        self._called: set[int] = set()

    def reset(self) -> None:
        self._variables.clear()
        self._called.clear()

    def run(self, position: int, subgraph: int = 0) -> None:
        operator = self._model.subgraphs[subgraph].operators[position]
        name = tflite_model.operator_name(self._model, operator)
        try:
            self._run(name, operator, position, subgraph)
        except LiteRtError as error:
            raise InputError(f"the simulator has no CPU operator {name!r}, and {error}") from None
        except (AttributeError, LookupError, ValueError, TypeError) as error:
            raise InputError(f"{name} is called with bad arguments: {error!r}") from error

    def _run(self, name: str, operator: Any, position: int, subgraph: int) -> None:
        inputs, outputs, options = operator.inputs, operator.outputs, operator.builtinOptions
        if name == "VAR_HANDLE":
            self._handles[subgraph, outputs[0]] = options.container or b"", options.sharedName
        elif name == "ASSIGN_VARIABLE":
            tensor = self._model.subgraphs[subgraph].tensors[inputs[1]]
            is_computed = not subgraph and inputs[1] in self._stored
            value = (
                self._stored[inputs[1]] if is_computed else tflite_model.levels(self._model, tensor)
            )
            self._variables[self._handles[subgraph, inputs[0]]] = np.array(value)
        elif subgraph:
            if name == OPERATOR_NAME:
                return
            raise InputError(f"the simulator cannot run {name} in a model's initialization")
        elif name == "READ_VARIABLE":
            # Until it is assigned, a variable holds its zero point.
            zero = Encoding.of(self._model.subgraphs[0].tensors[outputs[0]]).zero_point
            self._stored[outputs[0]][...] = self._variables.get(self._handles[0, inputs[0]], zero)
        elif name != "CALL_ONCE":
            self._run_alone(operator, position)
        elif (index := options.initSubgraphIndex) not in self._called:
            self._called.add(index)
            for each in range(len(self._model.subgraphs[index].operators)):
                self.run(each, index)

    def _run_alone(self, operator: Any, position: int) -> None:
        if position not in self._alone:
            content, places = tflite_model.single_operator(self._model, position)
            self._alone[position] = LiteRtModel(content), places
        (interpreter, places), stored = self._alone[position], self._stored
        read = [index for index in operator.inputs if index in stored]
        tensors = self._model.subgraphs[0].tensors
        written = [*operator.outputs, *(index for index in read if tensors[index].isVariable)]
        results = interpreter.run(
            {places[i]: stored[i] for i in read}, [places[i] for i in written]
        )
        for index, result in zip(written, results, strict=True):
            if result.shape == stored[index].shape:
                stored[index][...] = result
            else:
                # The file of a detector leaves the shapes of its outputs to the kernel.
                stored[index] = result
