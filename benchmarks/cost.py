"""The corrected cost of what Vela's command line wrote. Every flow is costed by this."""

import csv
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from ethosu.vela.tflite.Model import Model

from benchmarks.targets import TARGETS
from ethosc.backend.cost import added_cycles
from ethosc.target import resolve


def added(out: Path, target: str) -> int:
    """The cycles beyond Vela's own, for a model that is wholly on the NPU."""
    tables = {}
    for table in ElementTree.parse(next(out.glob("*_debug.xml"))).getroot():
        header, *rows = csv.reader((table.text or "").strip().splitlines())
        tables[table.attrib["name"]] = header, rows
    return sum(added_cycles(_commands(out), tables, resolve(target, *TARGETS[target])))


def _commands(out: Path) -> bytes:
    if raw := next(out.glob("*.npz"), None):
        with np.load(raw) as arrays:
            return arrays["cmd_data"].tobytes()
    model = Model.GetRootAs(next(out.glob("*.tflite")).read_bytes())
    graph = model.Subgraphs(0)
    stream = graph.Tensors(graph.Operators(0).Inputs(0))
    return model.Buffers(stream.Buffer()).DataAsNumpy().tobytes()
