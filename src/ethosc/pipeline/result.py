"""What `ethosc.compile` returns."""

from __future__ import annotations

import os
from pathlib import Path

from ethosc.export import intermediates, writers
from ethosc.export.artifact import Artifact
from ethosc.export.header import HeaderOptions, as_header
from ethosc.formats.files import write_atomically


class Result:
    """A compiled model, which can be pickled. Each file is made when it is first asked for."""

    def __init__(self, artifact: Artifact) -> None:
        self._artifact = artifact
        self.report = artifact.report
        self.delegates = tuple(artifact.program.regions)

    @property
    def pte(self) -> bytes:
        return self._artifact.pte

    @property
    def tflite(self) -> bytes:
        """The file for TFLite Micro.

        Unless the input was a .tflite, the whole model must run on the NPU.
        """
        return self._artifact.tflite

    def header(
        self, name: str, *, wrap: str = "pte", section: str | None = None, test_vector: bool = False
    ) -> str:
        """C source that embeds the model.

        `wrap` is "pte" or "tflite" to embed that file, or "driver" to run on the NPU driver alone.
        """
        return as_header(self._artifact, HeaderOptions(name, wrap, section, test_vector))

    def save(
        self,
        path: str | os.PathLike[str],
        *,
        wrap: str = "pte",
        section: str | None = None,
        test_vector: bool = False,
    ) -> None:
        """The suffix picks the format: .pte, .tflite, .h with `header`'s options, or .html."""
        write = writers.WRITERS[writers.suffix_of(path)]
        options = HeaderOptions(Path(path).stem, wrap, section, test_vector)
        write_atomically(path, write(self._artifact, options))

    def keep(self, folder: str | os.PathLike[str]) -> None:
        """Writes each delegate's IR, TOSA and Vela's results, for viewers and for bug reports."""
        intermediates.keep(self.delegates, Path(folder))
