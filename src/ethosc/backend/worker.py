"""The child process for native code that can crash: Vela, and the TOSA reference model.

This is the only user of Vela's internal `regor` module.
It is run as a script, and imports nothing of ethosc. Requests and replies are pickles of plain
data, on standard input and output.
"""

import importlib
import os
import pickle
import re
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any

MEMORY_LIMIT = 16 << 30
# Vela walks a graph recursively, and an unrolled recurrent layer is thousands of nodes deep.
STACK_SIZE = 512 << 20
# The tables of Vela's debug database that are read, with a pattern for the columns of each.
COLUMNS = {
    "queue": "offset|scheduled_id|cmdstream_id",
    "perf": "id|name|operator|mac_count|staging_usage|op_cycles|(Dram|.*Flash)_ac",
    "perf_debug": "ofm_offset_.|weight_(total_bytes|buffering|trans.*)|.*FeatureMap_ac|est_op.*",
}


def compile_tosa(tosa: bytes, accelerator: str, system: str, options: str) -> dict[str, Any]:
    from ethosu import regor

    model = regor.compile(accelerator, tosa, "TOSA", system, options=options)
    return {
        "commands": bytes(model.command_stream),
        "weights": bytes(model.read_only.data),
        "scratch": model.scratch.size,
        "fast_scratch": model.scratch_fast.size,
        "inputs": [(tuple(t.shape), t.element_size, t.address, t.region) for t in model.inputs],
        "outputs": [(tuple(t.shape), t.element_size, t.address, t.region) for t in model.outputs],
        "tables": tables_of(model),
    }


def compile_tflite(tflite: bytes, accelerator: str, system: str, options: str) -> dict[str, Any]:
    from ethosu import regor

    model = regor.compile(accelerator, tflite, "TFLITE", system, options=options)
    return {"model": bytes(model.model), "tables": tables_of(model)}


def tables_of(model: Any) -> dict[str, Any]:
    tables = model.opt_database.tables.items()
    return {name: columns_of(table, COLUMNS[name]) for name, table in tables if name in COLUMNS}


def columns_of(table: Any, pattern: str) -> tuple[list[str], list[list[str]]]:
    header = list(table.header)
    kept = [index for index, name in enumerate(header) if re.fullmatch(pattern, name)]
    rows = [[row[index] if index < len(row) else "" for index in kept] for row in table.data]
    return [header[index] for index in kept], rows


def run_reference(tosa: bytes, inputs: list[Any]) -> dict[str, Any]:
    import tosa_reference_model

    outputs, status = tosa_reference_model.run(tosa, inputs)
    if status != tosa_reference_model.GraphStatus.TOSA_VALID:
        raise ValueError(f"the graph is {status.name}")
    return {"outputs": outputs}


SERVICES: dict[str, tuple[str, Callable[..., dict[str, Any]]]] = {
    "Vela": ("ethosu.regor", compile_tosa),
    "Vela for .tflite": ("ethosu.regor", compile_tflite),
    "The TOSA reference model": ("tosa_reference_model", run_reference),
}


def serve() -> None:
    """A service that cannot be loaded ends the process, with the reason on standard error."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)

    def send(reply: dict[str, Any] | str | None) -> None:
        pickle.dump(reply, replies)
        replies.flush()

    while True:
        try:
            module, service = SERVICES[pickle.load(sys.stdin.buffer)]
        except EOFError:
            return
        try:
            importlib.import_module(module)
        except Exception:
            traceback.print_exc()
            os._exit(1)
        send(None)
        request = pickle.load(sys.stdin.buffer)
        try:
            send(service(*request))
        except Exception as error:
            send(str(error) or type(error).__name__)


if __name__ == "__main__":
    if sys.platform == "linux":
        import resource

        ceiling = resource.getrlimit(resource.RLIMIT_AS)[1]
        if ceiling == resource.RLIM_INFINITY or ceiling > MEMORY_LIMIT:
            resource.setrlimit(resource.RLIMIT_AS, (MEMORY_LIMIT, ceiling))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        threading.stack_size(STACK_SIZE)
    threading.Thread(target=serve).start()
