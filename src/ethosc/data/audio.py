"""Sound files, as the frames that a model of raw audio takes."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import soundfile
import torch

from ethosc.data import frames
from ethosc.errors import InputError
from ethosc.formats.checks import MAX_ARCHIVE_BYTES, check_file
from ethosc.graph.signature import TensorSpec
from ethosc.messages import note

SUFFIXES = (".flac", ".wav")
_BLOCK = 1 << 20


@dataclass(frozen=True)
class Sound:
    path: Path
    rate: int
    channels: int
    length: int

    def frames(self, spec: TensorSpec, batched: bool, notes: list[str]) -> Iterator[np.ndarray]:
        """Stacks of consecutive frames. Only a block of the file is in memory at a time."""
        if not spec.is_float and spec.dtype != torch.int16:
            raise InputError(
                f"{self.path} is sound, which is read as floats from -1 to 1 or as int16, but "
                f"input {spec.name} is {spec.dtype}. Give the data as arrays of that type."
            )
        row = frames.row_shape(spec, batched)
        layout = frames.layout(row, self.channels) or frames.layout(row, 1)
        if layout is None:
            raise InputError(
                f"{self.path} is sound in {self.channels} channel(s), and input {spec.name}, of "
                f"shape {spec.shape}, is not plainly a run of such samples. If the model takes "
                "features such as MFCCs, give those as arrays, or compute them inside the model."
            )
        length = layout.length
        note(notes, f"Sound was read at its own {self.rate:,} Hz, in frames of {length:,} samples.")
        if layout.channels != self.channels:
            note(notes, "Sound in several channels was mixed down to one.")
        if self.length < length:
            note(notes, "Sounds shorter than a frame were padded with silence.")
        elif self.length % length:
            note(notes, "The end of a sound was left out where it did not fill a frame.")
        for block in self._blocks(length):
            if layout.channels != self.channels:
                block = block.mean(1, keepdims=True)
            if not spec.is_float:
                block = np.rint(block * 32768).clip(-32768, 32767)
            yield layout.cut(block)

    def _blocks(self, length: int) -> Iterator[np.ndarray]:
        try:
            with self.path.open("rb") as file, soundfile.SoundFile(file) as sound:
                if self.length < length:
                    yield sound.read(length, "float32", always_2d=True, fill_value=0)
                    return
                size, whole = max(_BLOCK // length, 1) * length, self.length // length * length
                yield from sound.blocks(size, frames=whole, dtype="float32", always_2d=True)
        except (soundfile.LibsndfileError, OSError) as error:
            raise _damaged(self.path, error) from error


def read(path: Path) -> Sound:
    check_file(path, MAX_ARCHIVE_BYTES)
    try:
        with path.open("rb") as file, soundfile.SoundFile(file) as sound:
            if not sound.frames:
                raise InputError(f"{path} holds no sound")
            return Sound(path, sound.samplerate, sound.channels, sound.frames)
    except (soundfile.LibsndfileError, OSError) as error:
        raise _damaged(path, error) from error


def _damaged(path: Path, error: Exception) -> InputError:
    reason = getattr(error, "error_string", None) or str(error)
    return InputError(f"{path} is damaged, or is not a sound file ({reason.rstrip('.')})")
