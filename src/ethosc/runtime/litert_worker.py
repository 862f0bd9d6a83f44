"""The child process for LiteRT, whose kernels trust a file and can crash on a damaged one.

It is run as a script, and imports nothing of ethosc. Requests and replies are pickles of plain
data, on standard input and output.
"""

import contextlib
import os
import pickle
import sys
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

MEMORY_LIMIT = 8 << 30
_interpreters: dict[int, Any] = {}


def load(key: int, model: bytes, keeps_all: bool) -> None:
    def loaded(kernels: Any) -> Any:
        interpreter = Interpreter(
            model_content=model,
            experimental_op_resolver_type=kernels,
            experimental_preserve_all_tensors=keeps_all,
        )
        interpreter.allocate_tensors()
        return interpreter

    try:
        _interpreters[key] = loaded(OpResolverType.BUILTIN_REF)
    except (RuntimeError, ValueError):
        # A few operators have no reference kernel.
        _interpreters[key] = loaded(OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES)


def run(key: int, given: dict[int, Any], wanted: list[int]) -> dict[int, Any]:
    interpreter = _interpreters[key]
    for index, array in given.items():
        interpreter.set_tensor(index, array)
    interpreter.invoke()
    held = {}
    for index in wanted:
        with contextlib.suppress(ValueError):
            held[index] = np.asarray(interpreter.get_tensor(index))
    return held


def serve() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    services: dict[str, Any] = {"load": load, "run": run}
    while True:
        try:
            finished, name, *arguments = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        for key in finished:
            _interpreters.pop(key, None)
        try:
            reply = services[name](*arguments)
        except Exception as error:
            reply = str(error) or type(error).__name__
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    if sys.platform == "linux":
        import resource

        ceiling = resource.getrlimit(resource.RLIMIT_AS)[1]
        if ceiling == resource.RLIM_INFINITY or ceiling > MEMORY_LIMIT:
            resource.setrlimit(resource.RLIMIT_AS, (MEMORY_LIMIT, ceiling))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    serve()
