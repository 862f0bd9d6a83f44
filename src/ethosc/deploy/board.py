"""A model that runs on a board, with the simulator beside it as the witness of its bytes."""

from __future__ import annotations

import contextlib
import struct
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ethosc.deploy import link, measurement
from ethosc.deploy.link import BoardError, Command, Link, Reply, Status
from ethosc.deploy.measurement import COUNTERS, Counter, Difference, Measurement
from ethosc.deploy.model import FirmwareModel
from ethosc.deploy.self_test import defined_part, tolerance
from ethosc.formats.program import Endpoint
from ethosc.runtime import LoadedModel

_IDENTITY, _COUNT, _MEASURED = struct.Struct("<II"), struct.Struct("<I"), struct.Struct("<Q7I")
_RUNNING, _BUS_FAULT, _BAD_COMMAND = 0x1, 0x4, 0x10
"""Bits of the NPU's STATUS register, which are the same on all three families."""

_FAILURES: dict[int, str] = {
    Status.NO_NPU: (
        "ethosu_init failed on the board. Check the NPU's base address and power, and that the "
        "driver was built for this family of NPU."
    ),
    Status.DAMAGED: (
        "the model's data on the board does not match its checksum. Flash the firmware again, and "
        "check that the memory that holds the model is set up and written."
    ),
    Status.NO_FAST_MEMORY: (
        "the model needs fast memory, and the firmware gave ethosu_init less than the "
        "FAST_SCRATCH_SIZE in the model's header."
    ),
    Status.NOT_LOADED: (
        "TFLite Micro could not prepare the model on the board. Check that it was built with its "
        "Ethos-U kernel (CO_PROCESSOR=ethos_u). Its log says more."
    ),
    Status.RESTARTED: "the board restarted in the middle of the run. Check its power and watchdog.",
}


class _Job(NamedTuple):
    """The firmware's reply to a run."""

    counts: tuple[int, ...]
    finished: int
    """How many command streams the NPU has come to the end of in this run."""
    npu_status: int
    queue_position: int

    @classmethod
    def of(cls, reply: Reply) -> _Job:
        *counts, finished, npu_status, queue_position = _MEASURED.unpack(reply.data)
        return cls(tuple(counts), finished, npu_status, queue_position)

    def __str__(self) -> str:
        return f"STATUS {self.npu_status:#x}, at byte {self.queue_position:,} of the commands"


@contextlib.contextmanager
def connect(
    compiled: Path,
    port: str,
    baud: int,
    timeout: float,
    progress: Callable[[str, int, int | None], None] = lambda *_: None,
) -> Iterator[BoardModel]:
    """Checks that the board holds this model, and runs its self-test."""
    model = FirmwareModel.read(compiled)
    progress("Connecting", 0, None)
    with link.open_link(port, baud, timeout) as line:
        _greet(line, model, compiled)
        progress("Self-test", 0, None)
        yield BoardModel(model, line)


def _greet(line: Link, model: FirmwareModel, compiled: Path) -> None:
    reply = line.ask(Command.HELLO)
    again = f"Run `ethosc project {compiled}` again, then build and flash the result."
    if len(reply.data) != _IDENTITY.size or _IDENTITY.unpack(reply.data)[0] != link.VERSION:
        raise BoardError(f"the board's firmware is from another version of ethosc. {again}")
    if _IDENTITY.unpack(reply.data)[1] != model.identity:
        raise BoardError(f"the board holds another model than {compiled}. {again}")
    _data_of(reply)


class BoardModel(LoadedModel):
    """`run` returns the board's outputs. The board and the simulator each keep their own state."""

    def __init__(self, model: FirmwareModel, line: Link) -> None:
        self._model, self._line = model, line
        self._self_test_passed = self._perform(Command.SELF_TEST).status == Status.OK
        self._counts: list[tuple[int, ...]] = []
        self._differences: dict[int, Difference] = {}
        super().__init__(model.program.content)

    def reset(self) -> None:
        super().reset()
        self._perform(Command.RESET)

    def measurement(self) -> Measurement:
        """Of all the runs so far."""
        estimated, note = measurement.estimates(self._model)
        notes = [note]
        counters = {
            key: Counter.of(counts, estimated.get(key))
            for key, counts in zip(COUNTERS, zip(*self._counts, strict=True), strict=True)
        }
        if not counters["cycles"].highest:
            notes.append("The NPU counted no cycles, so this is not a real NPU or its PMU is off.")
        if self.program.cpu_operators:
            notes.append("The counts leave out the time of the operators on the CPU.")
        differences = tuple(self._differences.values())
        is_right = self._self_test_passed and all(each.is_rounding for each in differences)
        return Measurement(
            self._line.port,
            len(self._counts),
            self._self_test_passed,
            differences,
            () if is_right else measurement.likely_causes(self._model),
            counters,
            self._line.repeats,
            tuple(notes),
        )

    def _invoke(self) -> None:
        for number, given in enumerate(self._copies(self.inputs)):
            self._write(number, given.tobytes())
        counts = _Job.of(self._perform(Command.RUN)).counts
        super()._invoke()
        outputs = {end.value: self._interpreter.stored(end.value) for end in self.outputs}
        wanted = [defined_part(self.program, outputs, end.value).copy() for end in self.outputs]
        for number, (end, values) in enumerate(zip(self.outputs, wanted, strict=True)):
            got = np.frombuffer(self._read(number, values.nbytes), values.dtype)
            if got.tobytes() != values.tobytes():
                self._note_difference(number, end, values, got)
            outputs[end.value].flat[: got.size] = got
        self._counts.append(counts)

    def _note_difference(
        self, number: int, end: Endpoint, wanted: np.ndarray, got: np.ndarray
    ) -> None:
        with np.errstate(all="ignore"):
            errors = np.abs(got.astype(np.float64) - wanted)[got != wanted]
        # JSON has no NaN or infinity, so either counts as the largest float.
        largest = min(sys.float_info.max, float(errors.max(initial=0)))
        none_yet = Difference(end.port.name, 0, len(self._counts), 0, True)
        before = self._differences.get(number, none_yet)
        self._differences[number] = Difference(
            before.output,
            before.samples + 1,
            before.first_sample,
            max(before.largest, largest),
            before.is_rounding and largest <= tolerance(self.program, end, wanted),
        )

    def _write(self, number: int, data: bytes) -> None:
        done = 0
        while done < len(data):
            reply = self._line.ask(Command.WRITE, number, done, data[done : done + link.MAX_CHUNK])
            done += _COUNT.unpack(_data_of(reply))[0]

    def _read(self, number: int, count: int) -> bytes:
        data = bytearray()
        while len(data) < count:
            reply = self._line.ask(Command.READ, number, len(data), count=count - len(data))
            data += _data_of(reply)
        return bytes(data)

    def _perform(self, command: Command) -> Reply:
        """Waits for as long as the NPU makes progress, since a model of one can take minutes."""
        reply, last, since = self._line.ask(command), None, time.monotonic()
        while reply.status == Status.BUSY:
            if (job := _Job.of(reply)) != last:
                last, since = job, time.monotonic()
            elif time.monotonic() - since > self._line.timeout:
                raise BoardError(_explain_hang(job, self._line.timeout))
            reply = self._line.ask_again(command)
        if reply.status == Status.RUN_FAILED:
            raise BoardError(_explain_failure(_Job.of(reply), self._model))
        # The samples say more about wrong bytes than the self-test does, so they still run.
        if reply.status != Status.DIFFERS:
            _data_of(reply)
        return reply


def _data_of(reply: Reply) -> bytes:
    if reply.status != Status.OK:
        unexpected = f"the firmware refused a request, with status {reply.status}"
        raise BoardError(_FAILURES.get(reply.status, unexpected))
    return reply.data


def _explain_hang(job: _Job, seconds: float) -> str:
    if not job.npu_status & _RUNNING:
        return (
            f"the NPU stopped ({job}), but the driver never got its interrupt. Enable the "
            "interrupt, and call ethosu_irq_handler from it."
        )
    return (
        f"the NPU hangs: it made no progress in {seconds:g} s ({job}). Check that it can "
        "reach the model and the arena through its bus ports, and try compiling with "
        "--no-reschedule. If this is a slow simulation of an NPU, raise --timeout."
    )


def _explain_failure(job: _Job, model: FirmwareModel) -> str:
    if job.npu_status & _BUS_FAULT:
        return (
            f"the NPU met a bus error ({job}). It must reach the model and the arena through the "
            f"bus ports of {model.metadata.memory_mode}. Tightly coupled memory often needs "
            "ethosu_address_remap."
        )
    if job.npu_status & _BAD_COMMAND:
        return (
            f"the NPU could not parse a command ({job}). It may not see the same bytes at the "
            "model's address as the CPU does: check the bus ports and ethosu_address_remap."
        )
    on_cpu = (
        " One of its CPU operators may also have failed." if model.program.cpu_operators else ""
    )
    if job.finished:
        return f"the run failed ({job}). The driver's log says more.{on_cpu}"
    return (
        f"the driver refused the model, which is compiled for an {model.metadata.target}. Check "
        f"that the board has that NPU, with that number of MACs.{on_cpu}"
    )
