"""A compiled program in each runtime's format, with the RAM that it needs there."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property

from ethosc.errors import CompileError
from ethosc.export import c_header, container_header, driver_header, tflite
from ethosc.export.delegate import Delegate
from ethosc.formats import pte_reader, tflite_micro
from ethosc.formats.metadata import Port
from ethosc.formats.tflite_graphs import Graphs
from ethosc.formats.tflite_schema import Original
from ethosc.messages import hushed
from ethosc.program import Partition
from ethosc.target.runtimes import Runtime


@dataclass(frozen=True)
class Files:
    """Builds each file on first use."""

    program: Partition[Delegate] = field(repr=False)
    original: Original | None = None

    @cached_property
    def pte(self) -> bytes:
        # Importing ExecuTorch takes seconds, and no other format needs it.
        with hushed():
            from ethosc.export import pte

        return pte.write(self.program)

    @cached_property
    def tflite(self) -> bytes:
        if self.original:
            # This import needs the `tflite` extra, as reading the original file did.
            from ethosc.export import tflite_graph

            return tflite_graph.write(self.program, self.original)
        delegate = self._only_delegate(".tflite")
        return tflite.write(delegate.payload, delegate.metadata)

    def driver_header(self, name: str, *, test_vector: bool) -> c_header.Header:
        delegate, signature = self._only_delegate("driver header"), self.program.signature
        # These types are for the inputs that the command stream does not read.
        arguments = [
            Port(spec.name, spec.shape, spec.integer.name if spec.integer else "int8", spec.order)
            for spec in signature.arguments
        ]
        tests = delegate.test_inputs if test_vector else None
        return driver_header.describe(
            delegate.payload, delegate.metadata, arguments, signature.images, name, tests
        )

    @property
    def fast_scratch_size(self) -> int:
        return max((x.payload.fast_scratch_size or 0 for x in self.program.regions), default=0)

    @property
    def temporary_size(self) -> int:
        """The bytes that ExecuTorch's backend needs for the NPU, excluding planned memory."""
        sizes = (
            container_header.temporary_size(x.payload.scratch_size) for x in self.program.regions
        )
        return max(sizes, default=0) + self.fast_scratch_size

    def arena_size(self, runtime: Runtime) -> int:
        """All of the RAM: the scratch, inputs and outputs, state, and the runtime's own needs."""
        if runtime is Runtime.TFLITE_MICRO:
            return tflite_micro.arena_size(Graphs(self.tflite))
        if runtime is Runtime.DRIVER:
            return self.driver_header("model", test_vector=False).sizes["ARENA_SIZE"]
        return self.temporary_size + sum(pte_reader.read(self.pte).arena_sizes)

    def _only_delegate(self, what: str) -> Delegate:
        """Returns the single delegate, for the formats that cannot hold CPU operators."""
        if self.program.fallbacks or len(self.program.regions) != 1:
            names = "; ".join(map(str, self.program.fallbacks))
            problem = f"these run on the CPU: {names}" if names else "this one computes nothing"
            raise CompileError(f"a {what} needs the whole model on the NPU, and {problem}")
        (delegate,) = self.program.regions
        made = {port.name for port in delegate.metadata.outputs}
        for spec in self.program.signature.outputs:
            if spec.name not in made:
                raise CompileError(
                    f"a {what} cannot return {spec.name}, which is an input or a constant"
                )
        return delegate
