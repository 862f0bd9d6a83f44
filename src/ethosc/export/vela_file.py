"""Prepares Vela's own .tflite for deployment. Importing this needs the `tflite` extra."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ethosc.export.tflite import fast_scratch
from ethosc.formats import tflite_model, tflite_reader
from ethosc.formats import tflite_schema as schema
from ethosc.formats.metadata import Metadata, numbered_key
from ethosc.formats.tflite_graphs import Graphs
from ethosc.target import Target


def finished(content: bytes, target: Target) -> bytes:
    """Moves the fast scratch so that it overlaps nothing, and adds ethosc's metadata."""
    model, graphs = tflite_model.unpack(content), Graphs(content)
    model.description = "Compiled by Vela for ethosc"
    for tensor in (x for graph in model.subgraphs for x in graph.tensors):
        # Vela makes up this name for a tensor that has none.
        tensor.name = b"" if tensor.name == b"<unnamed>" else tensor.name
    tensors = [tensor for graph in graphs.all for tensor in graph.tensors]
    calls = [(g, x) for g in graphs.all for x in g.operators if x.name == schema.OPERATOR_NAME]
    fast = {id(g.tensors[x.inputs[3]]) for g, x in calls if x.inputs[2] != x.inputs[3]}
    end = max(x.offset + x.nbytes for x in tensors if x.offset >= 0 and id(x) not in fast)
    plan = [fast_scratch(x.nbytes, end)[1] if id(x) in fast else x.offset for x in tensors]
    words = np.array([0, len(graphs.all), len(plan), *plan], "<i4")
    model.metadata = [x for x in model.metadata if tflite_model.name_of(x) != schema.MEMORY_PLAN]
    tflite_model.add_metadata(model, schema.MEMORY_PLAN, words.tobytes())

    record, main = (
        Metadata(target.name, target.system_config, target.memory_mode, 0, (), ()),
        graphs.main,
    )
    for number, operator in enumerate(x for graph, x in calls if graph is main):
        inputs, outputs = (
            tuple(tflite_reader.port_of(main.tensors[index]) for index in side)
            for side in tflite_reader.data_operands(main, operator)
        )
        buffer = main.tensors[operator.inputs[3]]
        size = buffer.nbytes if id(buffer) in fast else 0
        described = replace(record, fast_scratch_size=size, inputs=inputs, outputs=outputs)
        tflite_model.add_metadata(model, numbered_key(number), described.to_bytes())
    return tflite_model.pack(model)
