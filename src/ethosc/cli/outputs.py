"""Checks the output paths of `ethosc compile` before compiling, and writes the files after."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from ethosc.errors import InputError
from ethosc.export.c_source import require_section
from ethosc.export.header import HeaderOptions
from ethosc.export.writers import WRITERS, suffix_of
from ethosc.formats.files import write_together
from ethosc.target.runtimes import WRAPS

if TYPE_CHECKING:
    from ethosc.pipeline.result import Result


@dataclass(frozen=True)
class Outputs:
    models: Sequence[Path]
    report: Path | None
    keep: Path | None
    section: str | None
    test_vector: bool
    wrap: str | None = None

    def check(self, inputs: Sequence[Path]) -> None:
        """Rejects bad output paths and options now, rather than after a long compile."""
        for path in self.models:
            suffix_of(path, [suffix for suffix in WRITERS if suffix != ".html"])
        if (self.wrap or self.section is not None or self.test_vector) and not self._has(".h"):
            raise InputError("--wrap, --section and --test-vector are for a header: add -o NAME.h")
        require_section(self.section)
        for path in [*self.models, *filter(None, [self.report])]:
            try:
                _check_file(path, inputs)
            except OSError as error:
                raise InputError(f"cannot write {path}: {error.strerror}") from error
        if self.report and self.report.suffix.lower() not in (".html", ".htm"):
            raise InputError(f"--report writes a web page, so name it .html, not {self.report}")
        if self.keep:
            _check_keep(self.keep)

    def write(self, result: Result) -> dict[Path, int]:
        """Returns each file's size. If any format refuses the model, nothing is written."""
        wrap = self._wrap
        contents = {
            path: WRITERS[suffix_of(path)](
                result._artifact, HeaderOptions(path.stem, wrap, self.section, self.test_vector)
            )
            for path in self.models
        }
        if self.report:
            contents[self.report] = WRITERS[".html"](result._artifact, HeaderOptions())
        write_together(contents)
        if self.keep:
            result.keep(self.keep)
        return {path: len(content) for path, content in contents.items()}

    @property
    def runtimes(self) -> list[str]:
        """The runtimes that will run the output files."""
        kinds = (path.suffix.lower()[1:] for path in self.models)
        return list({WRAPS[self._wrap if kind == "h" else kind]: None for kind in kinds})

    @property
    def _wrap(self) -> str:
        return self.wrap or ("tflite" if self._has(".tflite") else "pte")

    def _has(self, suffix: str) -> bool:
        return any(path.suffix.lower() == suffix for path in self.models)


def _check_file(path: Path, inputs: Sequence[Path]) -> None:
    if path.is_dir():
        raise InputError(f"cannot write {path}: it is a folder")
    if not path.parent.is_dir():
        raise InputError(f"cannot write {path}: there is no folder {path.parent}")
    if not path.exists() and not os.access(path.parent, os.W_OK):
        raise InputError(f"cannot write {path}: the folder {path.parent} is read-only")
    for source in inputs:
        if path.exists() and source.exists() and path.samefile(source):
            raise InputError(f"writing {path} would overwrite the input {source}")


def _check_keep(folder: Path) -> None:
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not nearest.is_dir():
        raise InputError(f"cannot keep files in {folder}: {nearest} is not a folder")
