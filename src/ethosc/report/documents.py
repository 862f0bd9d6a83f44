"""Figures that can print themselves, as text and as versioned JSON."""

from __future__ import annotations

import json
from dataclasses import asdict
from typing import Any

from ethosc.report.data import CompileFigures, ValidationFigures
from ethosc.report.text import report_text, validation_text

VERSION = 1


class Report(CompileFigures):
    def to_dict(self) -> dict[str, Any]:
        return _as_json(self)

    def __str__(self) -> str:
        return report_text(self)


class Validation(ValidationFigures):
    def to_dict(self) -> dict[str, Any]:
        return _as_json(self)

    def __str__(self) -> str:
        return validation_text(self)


def _as_json(figures: CompileFigures | ValidationFigures) -> dict[str, Any]:
    return json.loads(json.dumps({"version": VERSION, **asdict(figures)}))
