"""From a model in any accepted form to a `Source`."""

from typing import Any

from ethosc.data.samples import SampleReader
from ethosc.importers import torch
from ethosc.importers.source import Source

__all__ = ["Source", "import_model"]


def import_model(model: Any, example_inputs: Any, data: SampleReader, notes: list[str]) -> Source:
    """An importer may peek at `data` for shapes. What the user should know goes in `notes`."""
    return torch.read(model, example_inputs, data, notes)
