"""Builds a generated project, and runs it on QEMU's Corstone-300 with the simulator as its NPU.

sdk/driver.c is the guest's half of that NPU. The counts that it reports are made up.
"""

import contextlib
import functools
import itertools
import random
import select
import shutil
import socket
import subprocess
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from ethosc.cli.app import app
from ethosc.errors import Error
from ethosc.formats.payload import Payload, Slot
from ethosc.sim import Simulator

SDK = Path(__file__).parents[1] / "deploy/sdk"
CPU = ["-mcpu=cortex-m55", "-mthumb", "-mfloat-abi=hard"]
STRICT = "-Wall -Wextra -Werror -Wshadow -Wconversion"
_MISSING = [x for x in ("cmake", "arm-none-eabi-gcc", "qemu-system-arm") if not shutil.which(x)]
needs_tools = pytest.mark.skipif(bool(_MISSING), reason=f"needs {', '.join(_MISSING)}")

COUNTS = {
    "cycles": 123_456,
    "sram_read_beats": 2_000,
    "external_read_beats": 300,
    "sram_write_beats": 40,
    "external_write_beats": 5,
}
"""In the order of the events in sdk/pmu_ethosu.h, from the second on."""
DONE, BUS_ERROR, BAD_COMMAND = 0x22, 0x06, 0x12
MAILBOX = np.dtype(
    [
        *((name, "<u4") for name in ("posted", "answered", "status", "interrupts", "log2_macs")),
        ("counts", "<u4", 6),
        *((name, "<u4", 4) for name in ("addresses", "sizes", "ports")),
    ]
)
_COPY_BYTES = 0x100_0000
_SRAM, _DDR = range(0x3100_0000, 0x3120_0000), range(0x7000_0000, 0x8000_0000)


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def build_driver(folder):
    """The stand-in, as a library like the one that an SDK would have built."""
    run("arm-none-eabi-gcc", *CPU, "-Os", "-c", SDK / "driver.c", "-o", folder / "driver.o")
    run("arm-none-eabi-ar", "rcs", folder / "libdriver.a", folder / "driver.o")
    return folder / "libdriver.a"


def build(project, driver):
    """By the commands that the documentation gives. Any warning is an error."""
    folder = project / "build"
    settings = f"-DETHOSU_INCLUDE_DIR={SDK}", f"-DETHOSU_LIBRARY={driver}"
    run("cmake", "-S", project, "-B", folder, *settings, f"-DCMAKE_C_FLAGS={STRICT}")
    run("cmake", "--build", folder)
    return folder / "firmware.elf"


class Npu:
    """Tests set its attributes to make it fail."""

    def __init__(self, memory, macs):
        self._memory = np.memmap(memory, np.uint8, shape=5 * _COPY_BYTES)
        self.mailbox = self._memory[: MAILBOX.itemsize].view(MAILBOX)[0]
        self.mailbox["log2_macs"], self.mailbox["interrupts"] = macs.bit_length() - 1, True
        self.mailbox["counts"] = 0, *COUNTS.values()
        self.runs, self.hangs, self.status, self.corrupts = 0, False, DONE, lambda run: False
        self._simulator = functools.cache(Simulator)

    @property
    def memories(self):
        """Where the last job's commands, weights, scratch and any fast scratch lay."""
        used = self.mailbox["addresses"][self.mailbox["sizes"] > 0].tolist()
        return ["SRAM" if x in _SRAM else "DDR" if x in _DDR else "unreachable" for x in used]

    def serve(self, stop):
        while not stop.wait(0.001):
            if (job := self.mailbox["posted"]) != self.mailbox["answered"] and not self.hangs:
                self.runs += 1
                self.mailbox["status"] = self._run()
                self.mailbox["answered"] = job

    def _run(self):
        starts, sizes = self.mailbox["addresses"].tolist(), self.mailbox["sizes"].tolist()
        spans = sorted((x, x + size) for x, size in zip(starts, sizes, strict=True) if size)
        overlap = any(end > start for (_, end), (start, _) in itertools.pairwise(spans))
        reached = ["SRAM" if port < 2 else "DDR" for port in self.mailbox["ports"]]
        if overlap or self.memories != reached[: len(self.memories)]:
            return BUS_ERROR
        commands, weights, scratch, fast = (
            self._memory[(region + 1) * _COPY_BYTES :][:size] for region, size in enumerate(sizes)
        )
        whole = (Slot(scratch.shape, 1, 0),)
        payload = Payload(bytes(commands), bytes(weights), scratch.size, whole, whole, fast.size)
        try:
            (after,) = self._simulator(payload).run([scratch])
        except Error:
            return BAD_COMMAND
        scratch[:], fast[:] = after.view(np.uint8) ^ (4 * self.corrupts(self.runs)), 0x77
        return self.status


@contextlib.contextmanager
def _in_thread(function):
    stop = threading.Event()
    thread = threading.Thread(target=function, args=[stop])
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


@contextlib.contextmanager
def board(image, macs=128, npu_type=Npu):
    """Yields the port's URL and the NPU. The firmware starts when the port is first opened."""
    memory = image.with_name(f"ddr{time.monotonic_ns()}")
    with contextlib.ExitStack() as stack:
        stack.callback(memory.unlink)
        with memory.open("wb") as file:
            file.truncate(2 << 30)
        npu = npu_type(memory, macs)
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        command = [
            *("qemu-system-arm", "-M", "mps3-an547,memory-backend=ddr", "-kernel", image),
            *("-object", f"memory-backend-file,id=ddr,size=2G,share=on,mem-path={memory}"),
            *("-chardev", f"socket,id=uart,fd={listener.fileno()},server=on,nodelay=on"),
            *("-serial", "chardev:uart", "-display", "none", "-monitor", "none", "-nic", "none"),
        ]
        process = stack.enter_context(subprocess.Popen(command, pass_fds=[listener.fileno()]))
        stack.callback(process.kill)
        stack.enter_context(_in_thread(npu.serve))
        yield f"socket://127.0.0.1:{listener.getsockname()[1]}", npu


def connected(url):
    return socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2])), timeout=30)


@contextlib.contextmanager
def served(function):
    """Yields the URL of a loopback port, on whose connection `function(connection, stop)` runs."""

    def accept(stop):
        while not stop.is_set():
            if select.select([listener], [], [], 0.05)[0]:
                with listener.accept()[0] as connection, contextlib.suppress(OSError):
                    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    function(connection, stop)

    with socket.create_server(("127.0.0.1", 0)) as listener, _in_thread(accept):
        yield f"socket://127.0.0.1:{listener.getsockname()[1]}"


def relayed(url, alter):
    """A line to `url` on which `alter(data, is_to_board)` gives the bytes that arrive."""

    def relay(host, stop):
        with connected(url) as guest:
            guest.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while not stop.is_set():
                for source in select.select([host, guest], [], [], 0.05)[0]:
                    if not (data := source.recv(4096)):
                        return
                    (guest if source is host else host).sendall(alter(data, source is host))

    return served(relay)


def noise(rate):
    """For `relayed`: drops this share of the bytes, and flips a bit in as many again."""
    chance = random.Random(0)

    def alter(data, _):
        kept = (byte for byte in data if chance.random() >= rate)
        return bytes(x ^ (chance.random() < rate) << chance.randrange(8) for x in kept)

    return alter


def ethosc(*arguments, status=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result
