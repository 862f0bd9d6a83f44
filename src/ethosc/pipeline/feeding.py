"""A model's samples, with the state that a sound or a table cannot give."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from ethosc.data.samples import Sample, SampleReader
from ethosc.importers import Source


def samples_for(source: Source, data: SampleReader, state: Mapping[Any, Any]) -> Iterator[Sample]:
    """`state` ties inputs to outputs, by name or position."""
    specs = source.signature.arguments
    if not state or not data.is_recording(len(specs)):
        return data.read(specs)
    ties = source.signature.with_state(state).state[len(source.signature.state) :]
    return _fed_back(source, data, {tie.input: tie.output for tie in ties})


def _fed_back(source: Source, data: SampleReader, ties: Mapping[int, int]) -> Iterator[Sample]:
    """State starts at zero, and is then what the original returned for the frame before."""
    specs, reference = source.signature.arguments, source.reference()
    fed = {index: torch.zeros(specs[index].shape, dtype=specs[index].dtype) for index in ties}
    for sample in data.read([spec for index, spec in enumerate(specs) if index not in ties]):
        given = iter(sample.inputs)
        inputs = tuple(fed[index] if index in ties else next(given) for index in range(len(specs)))
        outputs = reference(inputs)
        fed = {index: torch.as_tensor(outputs[output]) for index, output in ties.items()}
        yield replace(sample, inputs=inputs)
