"""Brings a model and its data together, for a compile or for a validation."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor

from ethosc.data.audio import Sound
from ethosc.data.pixels import Normalisation, Numbers
from ethosc.data.samples import Sample, SampleReader
from ethosc.data.spool import Spool
from ethosc.errors import InputError
from ethosc.formats.metadata import Metadata
from ethosc.graph.camera import with_input_format
from ethosc.graph.gaps import gaps_in, with_gaps_filled
from ethosc.graph.model import Call
from ethosc.graph.signature import (
    CHANNELS_FIRST,
    CHANNELS_LAST,
    InputFormat,
    Signature,
    Split,
    TensorSpec,
)
from ethosc.graph.split import find_split, split_values, with_splits
from ethosc.importers import Source, import_model
from ethosc.messages import Notes
from ethosc.pipeline.options import Options
from ethosc.quantize.calibration.streams import played

# The sizes of a joined output's parts are measured on this many samples.
_SPLIT_SAMPLES = 8


def reader_for(data: Any, given: InputFormat, notes: Notes, labels: Any = None) -> SampleReader:
    mean, std = given.pixels or given.normalisation or (None, None)
    if given.pixels and (normalisation := Normalisation.of(mean, std)):
        normalisation.require_for_pixels()
    return SampleReader(
        data, notes, mean=mean, std=std, labels=labels, bgr=given.bgr, resize=given.resize,
        sample_rate=given.sample_rate,
    )  # fmt: skip


def samples_for(source: Source, data: SampleReader, state: Mapping[Any, Any]) -> Iterator[Sample]:
    """`state` ties inputs to outputs, by name or position. The data may hold it, or only frames."""
    specs = source.signature.arguments
    tied = source.signature.with_state(state).state[len(source.signature.state) :]
    ties = {tie.input: tie.output for tie in tied}
    frames = [spec for index, spec in enumerate(specs) if index not in ties]
    if not ties or not frames or data.fills(specs):
        return data.read(specs, ties)
    if data.fills(frames) or ((first := data.first()) and first.is_recording):
        return _fed_back(source, data.read(frames), ties)
    return data.read(specs, ties)


def _fed_back(
    source: Source, frames: Iterable[Sample], ties: Mapping[int, int]
) -> Iterator[Sample]:
    """State starts at zero, and is then what the original returned for the frame before."""
    specs, reference = source.signature.arguments, source.reference()
    fed = {index: torch.zeros(specs[index].shape, dtype=specs[index].dtype) for index in ties}
    for sample in frames:
        given = iter(sample.inputs)
        inputs = tuple(fed[index] if index in ties else next(given) for index in range(len(specs)))
        outputs = reference(inputs)
        fed = {index: torch.as_tensor(outputs[output]) for index, output in ties.items()}
        yield replace(sample, inputs=inputs)


@contextlib.contextmanager
def prepared(
    source: Source, data: SampleReader, options: Options, notes: Notes
) -> Iterator[tuple[Source, Iterable[Sequence[Tensor]], Options]]:
    """What `stages.build` takes, after the changes to the model that depend on its data."""
    samples: Iterable[Sequence[Tensor]]
    samples = (sample.inputs for sample in samples_for(source, data, options.state))
    if options.input_format.sample_rate:
        first = data.first()
        if first is None or not isinstance(first.value, Sound):
            raise InputError("sample_rate is for .wav or .flac files, and the data has none")
    if options.split_outputs:
        first_samples = list(itertools.islice(samples, _SPLIT_SAMPLES))
        samples = itertools.chain(first_samples, samples)
        # Positions change when outputs are split, and names do not.
        signature = source.signature.with_state(options.state)
        tied = signature.state[len(source.signature.state) :]
        options = replace(options, state={x.input: signature.outputs[x.output].name for x in tied})
        source = _split(source, _splits(source, signature, first_samples, options, notes))
    with contextlib.ExitStack() as stack:
        if source.fills_gaps and gaps_in(source.model):
            spool = stack.enter_context(Spool())
            for sample in samples:
                spool.append(sample)
            calls = played(source.model.run, source.signature.with_state(options.state), spool)
            model = with_gaps_filled(source.model, calls, options.io, notes)
            source, samples = replace(source, model=model), spool
        yield source, samples, options


def _splits(
    source: Source,
    signature: Signature,
    samples: Sequence[Sequence[Tensor]],
    options: Options,
    notes: Notes,
) -> list[Split]:
    if source.model.is_quantized and all(x.quant for x in source.model.results if x.is_float):
        raise InputError(
            "the model's outputs are already quantized, each with one scale, so splitting them "
            "would gain nothing. Give the float model, or end it before the join with --end-at."
        )
    reference, held = source.reference(), {tie.output for tie in signature.state}
    results = [reference(inputs) for inputs in samples or [source.example_or_noise()]]
    splits = []
    for index, spec in enumerate(signature.results):
        # A stated range is the one scale that the user wants for that output.
        if spec.is_float and index not in held and spec.name not in options.quant.ranges:
            peaks = torch.stack([each[index].abs().float() for each in results]).amax(0)
            if split := find_split(index, source.model.outputs[index], peaks.reshape(spec.shape)):
                sizes = ", ".join(map(str, split.sizes))
                notes.append(
                    f"{spec.name} was split along axis {split.axis}, into parts of {sizes}."
                )
                splits.append(split)
    if not splits:
        notes.append(
            "No output is joined from parts that need different scales, so none was split."
        )
    return splits


def _split(source: Source, splits: Sequence[Split]) -> Source:
    if not splits:
        return source

    def reference() -> Callable[[Sequence[Tensor]], list[Any]]:
        run = source.reference()
        return lambda inputs: split_values(run(inputs), splits)

    def keeping(on_cpu: Mapping[Call, str]) -> Source | None:
        revised = source.keeping(on_cpu)
        return revised and _split(revised, splits)

    model, signature = with_splits(source.model, source.signature, splits)
    return replace(source, model=model, signature=signature, reference=reference, keeping=keeping)


def reopened(
    model: Any,
    data: Any,
    metadata: Metadata | None,
    taken: Sequence[TensorSpec],
    notes: Notes,
    *,
    example_inputs: Any,
    labels: Any,
    mean: Numbers | None,
    std: Numbers | None,
) -> tuple[Source, Signature, Iterator[Sample]]:
    """The model and its samples, prepared as they were for the compile that wrote `metadata`.

    `taken` describes the compiled file's inputs. To make those from a sample, pass the returned
    signature to `as_camera_gives`.
    """
    given = InputFormat()
    if metadata:
        layout = "nhwc" if metadata.nhwc else "nchw" if metadata.nchw else "model"
        given = InputFormat(
            layout, metadata.pixels, metadata.pixel_type, metadata.bgr, metadata.resize,
            metadata.sample_rate,
        )  # fmt: skip
    read_as = given
    if own := Normalisation.of(mean, std):
        read_as = replace(given, pixels=None, normalisation=(own.mean, own.std))
    reader = reader_for(data, read_as, notes, labels)
    # Unreadable data must raise here. During the import, its error would only cause a retry.
    reader.first(len(taken))
    end_at, ties = (metadata.end_at, metadata.callers_state) if metadata else ((), {})

    def imported(example: Any) -> _Imported:
        said: Notes = []
        source = import_model(model, example, reader, said, end_at)
        adapted = with_input_format(source.model, source.signature.with_state(ties), given)
        return _Imported(source, adapted, said)

    source, adapted, said = (
        _with_shapes_of(taken, metadata, imported)
        if example_inputs is None
        else imported(example_inputs)
    )
    notes += said
    if metadata is None:
        return source, source.signature, samples_for(source, reader, {})
    splits = [Split(*each) for each in metadata.splits]
    for index, axis, sizes in splits:
        shapes = [spec.shape for spec in source.signature.results[index : index + 1]]
        if not shapes or shapes[0][axis : axis + 1] != (sum(sizes),):
            raise InputError("the file's outputs are not parts of the model's: is it this model's?")
    source = _split(source, splits)
    if metadata.normalisation and not reader.normalisation:
        first = reader.first(len(source.signature.arguments))
        if first and (first.is_recording or isinstance(first.value, Image.Image)):
            reader.normalisation = Normalisation(*metadata.normalisation)
        else:
            notes.append(
                "The compile was given mean and std. Arrays may be normalised already, so these "
                "were taken as they are. If they are not, give mean and std again."
            )
    signature = replace(
        source.signature, input_format=given, images=adapted.images,
        channel_axes=adapted.channel_axes, nhwc_outputs=metadata.nhwc_outputs,
        nchw_outputs=metadata.nchw_outputs,
    )  # fmt: skip
    return source, signature, samples_for(source, reader, ties)


class _Imported(NamedTuple):
    source: Source
    adapted: Signature
    """With the inputs as the compiled file takes them."""
    notes: Notes


def _with_shapes_of(
    taken: Sequence[TensorSpec], metadata: Metadata | None, imported: Callable[[Any], _Imported]
) -> _Imported:
    """Imports the model as `compile` would. If its shapes are open, the data may suggest others
    than the compiled file has, or none. The model is then imported with those of the file."""
    zeros = [torch.zeros(spec.shape, dtype=spec.dtype) for spec in taken]
    for index, x in enumerate(zeros):
        if metadata and index in metadata.images and x.ndim == 4:
            order = CHANNELS_FIRST if metadata.nhwc else CHANNELS_LAST if metadata.nchw else None
            zeros[index] = x.float().permute(*order or range(4)).contiguous()
    attempts: list[_Imported | InputError] = []
    for example in None, tuple(zeros):
        try:
            attempts.append(found := imported(example))
        except InputError as error:
            attempts.append(error)
            continue
        shapes = [spec.shape for spec in found.adapted.arguments]
        # A .tflite lacks the inputs that the model never reads.
        if shapes == [spec.shape for spec in taken] or len(shapes) != len(taken):
            return found
    if isinstance(attempts[0], InputError):
        raise attempts[0]
    return attempts[0]


def described(signature: Signature) -> dict[str, Any]:
    """The fields of a file's metadata that `reopened` reads."""
    given, moves = signature.input_format, bool(signature.images)
    return {
        "images": signature.images,
        "nhwc": moves and given.layout == "nhwc",
        "nchw": moves and given.layout == "nchw",
        "pixels": given.pixels,
        "pixel_type": given.pixel_type,
        "bgr": given.bgr,
        "resize": given.resize,
        "sample_rate": given.sample_rate,
        "normalisation": given.normalisation,
        "nhwc_outputs": signature.nhwc_outputs,
        "nchw_outputs": signature.nchw_outputs,
        "end_at": signature.end_at,
        "splits": tuple(map(tuple, signature.splits)),
    }
