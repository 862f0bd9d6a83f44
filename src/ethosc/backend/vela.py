"""Runs Vela in a child process, since it can crash or hang, and checks what comes back."""

from __future__ import annotations

import importlib.metadata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from ethosc import ir
from ethosc.backend import tosa, unsigned
from ethosc.backend.profile import DebugTables, Profile, node_in, u85_kernel_cycles
from ethosc.backend.races import races_in_batch
from ethosc.backend.schedule import Schedule
from ethosc.backend.tosa_sigmoids import with_sigmoids
from ethosc.child import Child, ChildEnded
from ethosc.errors import Error, VelaError
from ethosc.formats.payload import INPUTS, OUTPUTS, SCRATCH, Payload, Slot
from ethosc.stream import Figures, Rewritten, sram_of, time_stream
from ethosc.stream.operations import read
from ethosc.stream.system import system_of
from ethosc.stream.timing import time_operations
from ethosc.target import Target

TIME_LIMIT_SECONDS = 600.0
VERSION = "5.2"


class VelaUnavailable(Error):
    """Vela, or the TOSA reference model, cannot run at all. That says nothing about the graph."""


@dataclass(frozen=True)
class Compiled:
    graph: ir.Graph
    tosa: bytes
    schedule: Schedule
    payload: Payload
    cycles: int
    """The timing model's estimate: see `stream.timing`."""
    corrected_cycles: int
    """Its estimate if no kernel overlaps the one before it."""
    sram: int
    """Bytes of SRAM for activations and buffered weights."""
    profile: Profile
    """Empty unless it was asked for."""
    unsigned_inputs: tuple[int, ...] = ()
    """The positions of the inputs that the stream reads as uint8, and the TOSA as int8."""
    kernel_cycles: Mapping[int, float] | None = field(default=None, compare=False)
    """For a U85, Vela's figure for each kernel, which the timing model builds on."""

    @property
    def figures(self) -> Figures:
        return Figures(self.cycles, self.corrected_cycles, self.sram)

    @property
    def mean_cycles(self) -> float:
        return self.figures.mean_cycles

    def with_stream(self, change: Rewritten, target: Target) -> Compiled:
        """The same graph after a pass over its stream."""
        given = change.moved(self.kernel_cycles) if self.kernel_cycles else None
        timing = time_stream(change.payload, target, given)
        return replace(
            self,
            payload=change.payload,
            cycles=timing.cycles,
            corrected_cycles=timing.corrected_cycles,
            sram=sram_of(change.payload, target),
            profile=self.profile.moved(change.origins).timed(timing),
            kernel_cycles=given,
        )


class Vela:
    """A context manager. The child is started when needed, and again after a crash."""

    def __init__(self, target: Target, time_limit: float = TIME_LIMIT_SECONDS) -> None:
        self.target = target
        self.time_limit = time_limit
        self._child = Child(Path(__file__).with_name("worker.py"))

    def __enter__(self) -> Self:
        _require_known_version()
        self._start()
        return self

    def __exit__(self, *_: object) -> None:
        self._child.stop()

    def compile(
        self,
        graph: ir.Graph,
        schedule: Schedule | None = None,
        *,
        profile: bool = False,
        data: bytes | None = None,
    ) -> Compiled:
        """`data` is the graph's TOSA, if that is already written."""
        signed, sizes = unsigned.without_flips(graph)
        if sizes and self.target.family != "u85" and (schedule or Schedule()).reschedule:
            compiled = Vela.compile(self, signed, schedule, profile=profile)
            if change := unsigned.reading_unsigned(compiled.payload, sizes):
                compiled = compiled.with_stream(change, self.target)
                return replace(compiled, graph=graph, unsigned_inputs=tuple(sizes))
            data = None
        target, data = self.target, data or tosa.emit(graph)
        schedule = (schedule or Schedule()).for_graph(graph)
        system = target.regor_config
        options = schedule.options(target.arena_cache_size)
        reply = self._call("Vela", data, f"Ethos{target.family.upper()}", system, options)
        separate = schedule.separate_io
        payload = Payload(
            reply["commands"],
            reply["weights"],
            reply["scratch"],
            _slots("input", reply["inputs"], graph.inputs, INPUTS if separate else SCRATCH),
            _slots("output", reply["outputs"], graph.outputs, OUTPUTS if separate else SCRATCH),
            reply["fast_scratch"],
        )
        if "buffering" not in schedule.disabled and races_in_batch(graph, payload):
            unbuffered = replace(schedule, disabled=(*schedule.disabled, "buffering"))
            return Vela.compile(self, graph, unbuffered, profile=profile, data=data)
        operations, tables = read(payload.commands), reply["tables"]
        given = u85_kernel_cycles(tables, operations) if target.family == "u85" else None
        timing = time_operations(operations, system_of(target), given)
        steps = (
            Profile.read(tables, partial(node_in, graph), operations).timed(timing)
            if profile
            else Profile(())
        )
        figures = Figures(timing.cycles, timing.corrected_cycles, sram_of(payload, target))
        result = Compiled(graph, data, schedule, payload, *figures, steps, kernel_cycles=given)
        patched = with_sigmoids(payload, graph)
        return result.with_stream(patched, target) if patched else result

    def compile_tflite(self, tflite: bytes, schedule: Schedule) -> tuple[bytes, DebugTables]:
        """The file that the `vela` command would write."""
        target = self.target
        options = schedule.options(target.arena_cache_size, output_format="TFLite")
        accelerator = f"Ethos{target.family.upper()}"
        reply = self._call("Vela for .tflite", tflite, accelerator, target.regor_config, options)
        return reply["model"], reply["tables"]

    def run_reference(self, compiled: Compiled, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Runs the TOSA that Vela was given on the TOSA reference model."""
        nodes = compiled.graph.inputs
        feed = [
            np.ascontiguousarray(x).reshape(n.shape) for x, n in zip(inputs, nodes, strict=True)
        ]
        feed = [
            x ^ np.int8(-128) if i in compiled.unsigned_inputs else x for i, x in enumerate(feed)
        ]
        return self._call("The TOSA reference model", compiled.tosa, feed)["outputs"]

    def _start(self) -> None:
        try:
            self._child.start()
        except OSError as error:
            self._child.stop()
            raise VelaUnavailable(f"Vela cannot start: {error}") from None

    def _call(self, service: str, *request: object) -> dict[str, Any]:
        self._start()
        late = f"did not finish in {self.time_limit:g} seconds"
        try:
            # The child answers once it has loaded the service, before it is given the graph.
            self._child.ask(service, self.time_limit)
        except ChildEnded as end:
            reason = f"loading it {late}" if end.timed_out else f"it ended with status {end.status}"
            text = f"{service} cannot start: {reason}\n{end.stderr}"
            raise VelaUnavailable(text.strip()) from None
        try:
            reply = self._child.ask(request, self.time_limit)
        except ChildEnded as end:
            reason = late if end.timed_out else f"crashed, with status {end.status}"
            raise VelaError(f"{service} {reason}") from None
        if isinstance(reply, str):
            raise VelaError(f"{service} refused it: {' '.join(reply.split())}")
        return reply


def _require_known_version() -> None:
    """Its faults and its fast forms differ from one release to the next."""
    try:
        version = importlib.metadata.version("ethos-u-vela")
    except importlib.metadata.PackageNotFoundError:
        version = "none"
    if not version.startswith(f"{VERSION}."):
        raise VelaUnavailable(
            f"ethosc needs Vela {VERSION}, and the installed version is {version}. "
            f"Run: pip install 'ethos-u-vela=={VERSION}.*'"
        )


def _slots(
    role: str, described: list[Any], nodes: tuple[ir.Node, ...], region: int
) -> tuple[Slot, ...]:
    """The device runtime binds arguments by position, and checks next to nothing itself."""
    slots = tuple(Slot(*fields) for fields in described)
    found = [(slot.elements, slot.element_size, slot.region) for slot in slots]
    wanted = [(node.size, node.dtype.bits // 8, region) for node in nodes]
    if found != wanted:
        raise VelaError(
            f"Vela describes the {role}s as {found} (elements, bytes, region), not as {wanted}"
        )
    return slots
