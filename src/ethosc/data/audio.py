"""Sound files, as the frames that a model of raw audio takes."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import soundfile
import soxr
import torch

from ethosc.data import frames
from ethosc.errors import InputError
from ethosc.formats.checks import MAX_ARCHIVE_BYTES, check_file
from ethosc.graph.signature import TensorSpec
from ethosc.messages import Notes, note

SUFFIXES = (".flac", ".wav")
_BLOCK = 1 << 20


@dataclass(frozen=True)
class Sound:
    path: Path
    rate: int
    channels: int

    def frames(
        self, spec: TensorSpec, batched: bool, rate: int, notes: Notes
    ) -> Iterator[np.ndarray]:
        """Stacks of consecutive frames at `rate`. The file is read a block at a time."""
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
        how = "read at its own" if rate == self.rate else f"resampled from {self.rate:,} Hz to"
        note(notes, f"Sound was {how} {rate:,} Hz, in frames of {length:,} samples.")
        if layout.channels != self.channels:
            note(notes, "Sound in several channels was mixed down to one.")

        def cut(signal: np.ndarray) -> np.ndarray:
            levels = signal if spec.is_float else np.rint(signal * 32768).clip(-32768, 32767)
            return layout.cut(levels)

        waiting, total = np.empty((0, layout.channels), np.float32), 0
        for block in self._blocks(rate):
            mixed = block if layout.channels == self.channels else block.mean(1, keepdims=True)
            waiting, total = np.concatenate([waiting, mixed]), total + len(block)
            if whole := len(waiting) // length * length:
                yield cut(waiting[:whole])
                waiting = waiting[whole:]
        if total < length:
            note(notes, "Sounds shorter than a frame were padded with silence.")
            yield cut(np.pad(waiting, [(0, length - total), (0, 0)]))
        elif len(waiting):
            note(notes, "The end of a sound was left out where it did not fill a frame.")

    def _blocks(self, rate: int) -> Iterator[np.ndarray]:
        try:
            with self.path.open("rb") as file, soundfile.SoundFile(file) as sound:
                size = max(_BLOCK * self.rate // max(rate, self.rate), 1)
                blocks = sound.blocks(size, dtype="float32", always_2d=True)
                if rate == self.rate:
                    yield from blocks
                    return
                stream = soxr.ResampleStream(self.rate, rate, self.channels)
                yield from map(stream.resample_chunk, blocks)
                yield stream.resample_chunk(np.empty((0, self.channels), np.float32), last=True)
        except (soundfile.LibsndfileError, OSError) as error:
            raise _damaged(self.path, error) from error


def read(path: Path) -> Sound:
    check_file(path, MAX_ARCHIVE_BYTES)
    try:
        with path.open("rb") as file, soundfile.SoundFile(file) as sound:
            if not sound.frames:
                raise InputError(f"{path} holds no sound")
            return Sound(path, sound.samplerate, sound.channels)
    except (soundfile.LibsndfileError, OSError) as error:
        raise _damaged(path, error) from error


def _damaged(path: Path, error: Exception) -> InputError:
    reason = getattr(error, "error_string", None) or str(error)
    return InputError(f"{path} is damaged, or is not a sound file ({reason.rstrip('.')})")
