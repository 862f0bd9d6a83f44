"""Reading an array as rows of one input: first its shape, then its values.

A row is one entry along the program's batch axis. If the inputs share no such axis, a row is a
whole input.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image

from ethosc.data import images
from ethosc.data.items import as_array
from ethosc.data.pixels import Normalisation, channel_axes
from ethosc.errors import InputError
from ethosc.formats import arrays
from ethosc.graph.signature import TensorSpec
from ethosc.ir import Shape
from ethosc.messages import Notes, note


@dataclass
class Intake:
    """How the data for one input is prepared, and what it has held so far."""

    spec: TensorSpec
    batched: bool
    notes: Notes
    normalisation: Normalisation | None = None
    is_only: bool = False
    """The model has no other float input, so `mean` and `std` can be meant for nothing else."""
    bgr: bool = False
    resize: str | None = None
    was_normalised: bool = False
    low: float = math.inf
    high: float = -math.inf


class InputRows:
    """One item's data for one input. Only the rows that are taken are read and converted."""

    def __init__(self, value: Any, intake: Intake, where: str, *, is_sound: bool = False) -> None:
        self._intake, self._spec, self._notes = intake, intake.spec, intake.notes
        self._where, self._is_sound = where, is_sound
        self._is_image = isinstance(value, Image.Image)
        self._row = self._spec.shape[1:] if intake.batched else self._spec.shape
        self._batch = self._spec.shape[0] if intake.batched else 1
        self._holds_frames = False
        """The array holds pictures of another size than the input's."""
        array = self._fitted(value) if self._is_image else as_array(value, where)
        if array.size == 0:
            raise InputError(f"{where} is empty: its shape is {array.shape}")
        self._array, leading_rank = self._arrange(array)
        self.leading = self._array.shape[:leading_rank]  # the axes that count rows
        self.count = math.prod(self.leading)

    def take(self, start: int, stop: int) -> torch.Tensor:
        """A copy of rows `start` to `stop`, in the input's type."""
        if self.leading:
            block = self._array[np.unravel_index(np.arange(start, stop), self.leading)]
        else:
            block = self._array[np.newaxis]
        if self._holds_frames:
            block = np.stack([self._fitted(images.from_array(frame)) for frame in block])
        block = np.array(block, block.dtype.newbyteorder("="), order="C").reshape(-1, *self._row)
        arrays.release(self._array)
        self._require(np.isfinite(block), start, "NaN or infinite values")
        tensor, intake = self._converted(self._in_models_order(block), start), self._intake
        values = tensor.double()
        intake.low = min(intake.low, float(values.min()))
        intake.high = max(intake.high, float(values.max()))
        return tensor

    def _fitted(self, image: Image.Image) -> np.ndarray:
        return images.fit(image, self._spec, self._where, self._intake.resize)

    def _in_models_order(self, block: np.ndarray) -> np.ndarray:
        """Data always holds RGB."""
        shape = self._spec.shape
        axes = channel_axes(shape)
        if not self._intake.bgr or 3 not in (shape[axis] for axis in axes):
            return block
        if len(axes) > 1:
            raise InputError(f"input {self._spec.name}, of shape {shape}, could be NCHW or NHWC")
        return np.flip(block, axes[0] - 4).copy()

    def _converted(self, block: np.ndarray, start: int) -> torch.Tensor:
        dtype = self._spec.dtype
        if self._spec.is_float:
            tensor = torch.from_numpy(self._as_real(block, start)).to(dtype)
            self._require(tensor.isfinite().numpy(), start, f"values too large for {dtype}")
            return tensor
        if self._is_image:
            if dtype != torch.uint8:
                raise InputError(
                    f"{self._where} is an image, but input {self._spec.name} is {dtype}. "
                    "Give the data as arrays of that type."
                )
            block = np.rint(block * 255)
        tensor = torch.from_numpy(block).to(dtype)
        self._require(tensor.numpy() == block, start, f"values that {dtype} cannot hold")
        return tensor

    def _arrange(self, array: np.ndarray) -> tuple[np.ndarray, int]:
        """A view whose last axes hold one row, and the number of axes before them."""
        name, shape, row = self._spec.name, self._spec.shape, self._row
        if (rank := self._leading_rank(array.shape, row)) is not None:
            return array, rank
        if row == shape and row[:1] == (1,):
            row = row[1:]
            if (rank := self._leading_rank(array.shape, row)) is not None:
                return array, rank

        hint = ""
        if len(shape) == 4 and array.ndim >= 3:
            for axis, source, order in ((1, -1, "last (NHWC)"), (3, -3, "first (NCHW)")):
                moved = np.moveaxis(array, source, axis - 4)
                if (rank := self._leading_rank(moved.shape, row)) is None:
                    continue
                if channel_axes(shape) == [axis]:
                    note(self._notes, f"Data for {name} has channels {order}; it was transposed.")
                    return moved, rank
                hint = " Is one NCHW and the other NHWC? If so, transpose the data."
        sizes = _above_one(row)
        for rank in (1, 0)[not array.ndim :]:
            rest = array.shape[rank:]
            if len(rest) < len(row) and _above_one(rest) == sizes:
                note(self._notes, f"Data for {name} has no channel axis, so it is one channel.")
                return array, rank
            if [math.prod(rest)] == sizes:
                note(self._notes, f"Input {name} is flat, so each sample {rest} was flattened.")
                return array, rank
        if array.dtype == np.uint8 and array.ndim in (3, 4, 5) and array.shape[-1] in (1, 3, 4):
            if self._intake.resize:
                self._is_image = self._holds_frames = True
                return array, array.ndim - 3
            hint += " If these are pictures of another size, give --resize (resize= in Python)."
        raise InputError(
            f"{self._where} has shape {array.shape}, but input {name} takes {shape}, "
            f"or a stack of such samples.{hint}"
        )

    def _leading_rank(self, shape: Shape, row: Shape) -> int | None:
        rank = len(shape) - len(row)
        if rank < 0 or shape[rank:] != row:
            return None
        return rank if rank < 2 or (rank == 2 and shape[1] in (1, self._batch)) else None

    def _as_real(self, block: np.ndarray, start: int) -> np.ndarray:
        name, normalisation, quant = self._spec.name, self._intake.normalisation, self._spec.quant
        if quant and normalisation is None:
            if self._is_image and quant.dtype.bits == 8:
                note(self._notes, f"Pixels became the levels of {name}, as firmware passes them.")
                return quant.dequantize(np.rint(block * 255) - 128)
            if f"torch.{block.dtype}" == str(self._spec.stored_dtype) and block.dtype.kind != "f":
                return quant.dequantize(block.astype(np.int32) - 128 * self._spec.unsigned)
        is_bytes = block.dtype == np.uint8
        if is_bytes and normalisation is None:
            raise InputError(
                f"{self._where} is uint8, but input {name} is float. If these are pixels, give "
                "mean and std (0 and 1 scale them to 0..1). Otherwise convert them to float."
            )
        if not is_bytes and block.dtype.kind in "iu":
            note(self._notes, f"Data for {name} is {block.dtype}; it was made float, unscaled.")
        if normalisation is None:
            if self._is_image:
                note(self._notes, "Images were scaled to 0..1. To normalise, give mean and std.")
            return block
        if is_bytes or self._is_image or (channel_axes(self._spec.shape) and not self._is_sound):
            normalisation.require_for_pixels()
            block = block.astype(np.float32) / 255 if is_bytes else block
            self._require(
                (block > -1e-3) & (block < 1 + 1e-3),
                start,
                "values outside 0..1, so it is not pixels for mean and std to normalise",
            )
        elif not self._intake.is_only:
            note(self._notes, f"Input {name} is not an image, so mean and std were not applied.")
            return block
        self._intake.was_normalised = True
        return normalisation.apply(block, self._spec)

    def _require(self, valid: np.ndarray, start: int, problem: str) -> None:
        if valid.all():
            return
        row = start + int(np.argmin(valid.reshape(len(valid), -1).all(axis=1)))
        index = row // self.leading[1] if len(self.leading) == 2 else row
        sample = f"sample {index} of " if self.count > 1 else ""
        raise InputError(f"{sample}{self._where} has {problem} (input {self._spec.name})")


def _above_one(shape: Shape) -> list[int]:
    return [size for size in shape if size > 1]
