"""Samples that can be read again, and in any order, without being held in memory."""

from __future__ import annotations

import contextlib
import pickle
import tempfile
from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ethosc.errors import InputError


class Spool:
    """A context manager around a nameless temporary file."""

    def __enter__(self) -> Self:
        self._file, self._offsets = tempfile.TemporaryFile(), [0]
        return self

    def __exit__(self, *_: object) -> None:
        # Closing writes again what a full disk refused, and would hide the error of `append`.
        with contextlib.suppress(OSError):
            self._file.close()

    def append(self, sample: Sequence[Tensor]) -> None:
        try:
            self._file.seek(self._offsets[-1])
            pickle.dump(list(map(_packed, sample)), self._file)
            self._file.flush()
        except OSError as error:
            raise InputError(
                f"cannot keep the calibration data in {tempfile.gettempdir()}: {error.strerror}. "
                "Give fewer samples, or set TMPDIR to a larger folder."
            ) from error
        self._offsets.append(self._file.tell())

    def __getitem__(self, index: int) -> list[Tensor]:
        self._file.seek(self._offsets[index])
        return [_unpacked(*each) for each in pickle.load(self._file)]

    def __iter__(self) -> Iterator[list[Tensor]]:
        return map(self.__getitem__, range(len(self._offsets) - 1))


def _packed(x: Tensor) -> tuple[np.ndarray, torch.dtype, tuple[int, ...], tuple[int, ...]]:
    """Pickling a tensor itself takes a millisecond, which a long stream cannot afford."""
    dense = x.detach().clone()
    data = dense.as_strided([dense.numel()], [1]).view(torch.uint8).numpy()
    return data, x.dtype, tuple(x.shape), dense.stride()


def _unpacked(
    data: np.ndarray, dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...]
) -> Tensor:
    if not data.size:
        return torch.empty(shape, dtype=dtype)
    return torch.from_numpy(data).view(dtype).as_strided(shape, strides)
