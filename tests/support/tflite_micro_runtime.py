"""The real TFLite Micro, built for the host, and the real `vela`. Both can crash, so each call
runs in a process of its own."""

import contextlib
import io
import os
import pickle
import tempfile
from pathlib import Path

from ai_edge_litert import schema_py_generated as schema
from tflite_models import pack, unpack

SYSTEMS = {
    "ethos-u55-128": ("Ethos_U55_High_End_Embedded", "Shared_Sram"),
    "ethos-u65-256": ("Ethos_U65_High_End", "Dedicated_Sram_384KB"),
    "ethos-u85-256": ("Ethos_U85_SYS_DRAM_Mid", "Shared_Sram"),
}


def in_child(function, *arguments):
    """The function's result, or None if it raised or crashed."""
    with tempfile.TemporaryFile() as file:
        if not (child := os.fork()):
            try:
                for stream in 1, 2:
                    os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
                pickle.dump(function(*arguments), file)
                file.flush()
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        file.seek(0)
        return pickle.loads(data) if (data := file.read()) else None


def _interpreter(content, arena):
    from tflite_micro import runtime

    return runtime.Interpreter.from_bytes(content, arena_size=arena)


def run_micro(content, calls):
    """The outputs of each call in turn, or None if TFLite Micro cannot run the file."""
    import tflite_micro  # noqa: F401  (loaded once, ahead of the fork)

    def run():
        interpreter, results = _interpreter(content, 1 << 24), []
        count = len(unpack(content).subgraphs[0].outputs)
        for inputs in calls:
            for index, x in enumerate(inputs):
                interpreter.set_input(x, index)
            interpreter.invoke()
            results.append([interpreter.get_output(index).copy() for index in range(count)])
        return results

    return in_child(run)


def micro_arena(content):
    """The least arena that TFLite Micro's allocator accepts, or None if it cannot load the file.

    The host's build has no Ethos-U kernel. FLOOR, which asks for no memory, stands in for it.
    """
    import tflite_micro  # noqa: F401

    model = unpack(content)
    for index, code in enumerate(model.operatorCodes):
        if code.customCode == b"ethos-u":
            code.customCode = None
            code.builtinCode = code.deprecatedBuiltinCode = schema.BuiltinOperator.FLOOR
            for operator in (x for graph in model.subgraphs for x in graph.operators or ()):
                operator.customOptions = (
                    None if operator.opcodeIndex == index else operator.customOptions
                )
    content = pack(model)

    def fits(size):
        try:
            return bool(_interpreter(content, size))
        except RuntimeError:
            return False

    def least():
        # It crashes if it has no room even for its allocator.
        low, high = 1024, 1 << 24
        if not fits(high):
            return None
        while high - low > 16:
            middle = (low + high) // 2
            low, high = (low, middle) if fits(middle) else (middle, high)
        return high

    return in_child(least)


def run_vela(content, target="ethos-u55-128"):
    """What the `vela` command makes of a .tflite, or None if it fails."""
    from ethosu.vela import vela

    def run():
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
            Path(folder, "m.tflite").write_bytes(content)
            system, mode = SYSTEMS[target]
            vela.main([
                f"{folder}/m.tflite", f"--output-dir={folder}", f"--accelerator-config={target}",
                "--config=Arm/vela.ini", f"--system-config={system}", f"--memory-mode={mode}",
            ])  # fmt: skip
            return Path(folder, "m_vela.tflite").read_bytes()

    return in_child(run)
