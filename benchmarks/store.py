"""Results on disk: a JSON file for each flow and target, with a line for each case."""

import json
from pathlib import Path
from typing import Any

FORMAT = 2
RESULTS = Path(__file__).with_name("results")

Row = dict[str, Any]
Rows = dict[str, Row]


class Store:
    def __init__(self, folder: Path = RESULTS) -> None:
        self.folder = folder

    def rows(self, flow: str, target: str | None = None) -> Rows:
        """Empty if nothing is stored."""
        return self._read(flow, target)["cases"]

    def about(self, flow: str, target: str | None = None) -> dict[str, str]:
        """What the latest run was made with."""
        return self._read(flow, target)["about"]

    def write(self, flow: str, target: str | None, rows: Rows, about: dict[str, str]) -> None:
        lines = ",\n".join(f"{_compact(name)}:{_compact(row)}" for name, row in rows.items())
        text = f'{{"format":{FORMAT},"about":{_compact(about)},"cases":{{\n{lines}\n}}}}\n'
        self.folder.mkdir(parents=True, exist_ok=True)
        # An interrupted run must not cost the results that are already there.
        draft = self._path(flow, target).with_suffix(".draft")
        draft.write_text(text)
        draft.replace(self._path(flow, target))

    def _path(self, flow: str, target: str | None) -> Path:
        return self.folder / (f"{flow}.{target}.json" if target else f"{flow}.json")

    def _read(self, flow: str, target: str | None) -> dict[str, Any]:
        if not (path := self._path(flow, target)).exists():
            return {"about": {}, "cases": {}}
        document = json.loads(path.read_text())
        if document.get("format") != FORMAT:
            raise ValueError(f"{path} is not in format {FORMAT}: delete it and run its flow again")
        return document


def _compact(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))
