"""Times what Vela's command line wrote, by the model that times ethosc's own files."""

import csv
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from ethosu.vela.tflite.Model import Model

from benchmarks.store import Row
from benchmarks.targets import TARGETS
from ethosc.backend.profile import u85_kernel_cycles
from ethosc.stream import time_stream
from ethosc.stream.operations import read
from ethosc.target import resolve


def timed(commands: bytes, target: str, out: Path) -> Row:
    """For the U85, `out` must be the folder in which Vela compiled these commands."""
    given = None
    if "u85" in target:
        tables = {}
        for table in ElementTree.parse(next(out.glob("*_debug.xml"))).getroot():
            header, *rows = csv.reader((table.text or "").strip().splitlines())
            tables[table.attrib["name"]] = header, rows
        given = u85_kernel_cycles(tables, read(commands))
    timing = time_stream(commands, resolve(target, *TARGETS[target]), given)
    return {"cycles": timing.cycles, "corrected_cycles": timing.corrected_cycles}


def commands_in(out: Path) -> bytes:
    """Of a model that is wholly on the NPU."""
    if raw := next(out.glob("*.npz"), None):
        with np.load(raw) as arrays:
            return arrays["cmd_data"].tobytes()
    model = Model.GetRootAs(next(out.glob("*.tflite")).read_bytes())
    graph = model.Subgraphs(0)
    stream = graph.Tensors(graph.Operators(0).Inputs(0))
    return model.Buffers(stream.Buffer()).DataAsNumpy().tobytes()
