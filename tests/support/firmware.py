"""Builds C against a header, with a stand-in for Arm's driver that calls the simulator.

Like the real one, the stand-in is told only addresses and sizes.
"""

import ctypes
import itertools
import re
import subprocess

import numpy as np

from ethosc.errors import Error
from ethosc.formats.payload import Payload, Slot
from ethosc.sim import Simulator

COMPILERS = {"c99": ["cc", "-x", "c", "-std=c99"], "c++17": ["c++", "-x", "c++", "-std=c++17"]}
STRICT = ["-Wall", "-Wextra", "-Werror", "-pedantic", "-Wshadow", "-Wconversion"]
DRIVER = """
#include <stddef.h>
#include <stdint.h>
struct ethosu_driver { int (*invoke)(const void *, int, uint64_t *, const size_t *, int); };
#define ethosu_invoke(driver, ...) (driver)->invoke(__VA_ARGS__)
"""
_INVOKE = ctypes.CFUNCTYPE(
    ctypes.c_int,
    *(ctypes.c_void_p, ctypes.c_int),
    *(ctypes.POINTER(ctypes.c_uint64), ctypes.POINTER(ctypes.c_size_t), ctypes.c_int),
)
_GUARD = 64
_BUILDS = itertools.count()


def build(folder, header, source, language="c99"):
    """`source`, after the header, as a loaded library."""
    (folder / "model.h").write_text(header)
    (folder / "ethosu_driver.h").write_text(DRIVER)
    source = f'extern "C" {{\n{source}\n}}' if language == "c++17" else source
    (folder / "main").write_text(f'#include "model.h"\n#include "model.h"\n{source}\n')
    library = folder / f"firmware{next(_BUILDS)}.so"
    command = [*COMPILERS[language], *STRICT, "-shared", "-fPIC", "main", "-o", library]
    subprocess.run(command, cwd=folder, check=True)
    return ctypes.CDLL(str(library))


def constants(header):
    """The text of each macro, by its name after MODEL_."""
    return dict(re.findall(r"^#define MODEL_(\w+) (.*)$", header, re.MULTILINE))


def arrays(folder, header, names, language="c99"):
    """The bytes of each array, as the compiler laid them out."""
    source = "".join(
        f"const void *at_{name}(void) {{ return {name}; }}\n"
        f"int size_{name}(void) {{ return (int)sizeof {name}; }}\n"
        for name in names
    )
    library, found = build(folder, header, source, language), []
    for name in names:
        address = ctypes.CFUNCTYPE(ctypes.c_void_p)((f"at_{name}", library))()
        found.append(ctypes.string_at(address, library[f"size_{name}"]()))
    return found


class Board:
    """Runs a `driver` header. `tamper` may change the weights that the NPU sees."""

    def __init__(self, folder, header, language="c99", source="", fast_memory=0):
        self.macros, self.fast_memory, self.tamper = constants(header), fast_memory, None
        functions = re.findall(r"^static inline int model_(\w+)\((.*)\) \{", header, re.MULTILINE)
        for name, parameters in functions:
            arguments = "driver, arena" if "driver" in parameters else "arena"
            source += f"\nint {name}({parameters}) {{ return model_{name}({arguments}); }}"
        self.library = build(folder, header, source, language)
        size = self.number("ARENA_SIZE")
        self._memory = np.full(size + 3 * _GUARD, 0xEE, np.uint8)
        self._start = _GUARD + -self._memory.ctypes.data % 32
        self.arena = self._memory[self._start : self._start + size]
        self._callback = _INVOKE(self._invoke)
        self.driver = ctypes.pointer(self._callback)
        self.address = ctypes.c_void_p(self.arena.ctypes.data)

    def number(self, name):
        return int(self.macros[name])

    def buffer(self, name):
        """A view of INPUT0 or its like, in memory order."""
        start, shape = self.number(f"{name}_OFFSET"), self.macros[f"{name}_SHAPE"][1:-1].split(",")
        data = self.arena[start : start + self.number(f"{name}_BYTES")]
        return data.view(self.macros[f"{name}_TYPE"].removesuffix("_t")).reshape([*map(int, shape)])

    def reset(self):
        assert self.library.reset(self.address) == 0

    def self_test(self):
        return self.library.self_test(self.driver, self.address)

    def run(self, inputs):
        """An input of None is left as it is."""
        for index, array in enumerate(inputs):
            if array is not None:
                self.buffer(f"INPUT{index}")[...] = array
        assert self.library.run(self.driver, self.address) == 0
        outside = np.delete(self._memory, np.s_[self._start : self._start + self.arena.size])
        assert (outside == 0xEE).all()
        return [self.buffer(f"OUTPUT{i}").copy() for i in range(self.number("OUTPUT_COUNT"))]

    def _invoke(self, commands, length, addresses, sizes, count):
        fast = sizes[2] if count > 2 else 0
        aligned = not any(address % 16 for address in (commands, *addresses[:count]))
        if not aligned or length % 4 or 0 < self.fast_memory < fast:
            return -1
        weights, scratch = (ctypes.string_at(addresses[i], sizes[i]) for i in (0, 1))
        weights = self.tamper(weights) if self.tamper else weights
        whole = (Slot((len(scratch),), 1, 0),)
        stream = ctypes.string_at(commands, length)
        try:
            payload = Payload(stream, weights, len(scratch), whole, whole, fast)
            (after,) = Simulator(payload).run([np.frombuffer(scratch, np.int8)])
        except Error:
            return -1
        ctypes.memmove(addresses[1], after.tobytes(), len(scratch))
        if fast and not self.fast_memory:
            ctypes.memset(addresses[2], 0x77, fast)
        return 0
