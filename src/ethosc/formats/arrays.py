"""Arrays in .npy and .npz files. They are mapped rather than loaded, and never unpickled."""

from __future__ import annotations

import io
import mmap
import shutil
import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from ethosc.errors import InputError
from ethosc.formats.checks import GIB, MAX_ARCHIVE_BYTES, check_file, open_archive, parsing
from ethosc.formats.files import MAX_FILE_BYTES, read_bounded, write_atomically

MAX_NPY_BYTES = 64 * GIB


def read_npy(path: Path) -> np.ndarray:
    first, *others = read_all_npy(path)
    if others:
        raise InputError(f"{path} holds {len(others) + 1} arrays. Join them, and save that once.")
    return first


def read_all_npy(path: Path) -> list[np.ndarray]:
    """Every array of a file to which `numpy.save` may have written several times."""
    if not check_file(path, MAX_NPY_BYTES).startswith(np.lib.format.MAGIC_PREFIX):
        raise InputError(f"{path} is not a .npy file. Write it with numpy.save.")
    with parsing(path), path.open("rb") as file:
        found, magic, start = [], np.lib.format.MAGIC_PREFIX, 0
        while file.read(len(magic)) == magic:
            file.seek(start)
            found.append(array := _map_array(file, str(path)))
            start = array.offset + array.nbytes if isinstance(array, np.memmap) else file.tell()
            file.seek(start)
        return found


def read_npz(path: Path) -> dict[str, np.ndarray]:
    if not check_file(path, MAX_ARCHIVE_BYTES).startswith(b"PK"):
        raise InputError(f"{path} is not a .npz file. Write it with numpy.savez.")
    return _members(open_archive(path, MAX_ARCHIVE_BYTES), path)


def read_inputs(path: Path, names: Sequence[str]) -> list[np.ndarray]:
    """Reads the arrays of a file or a pipe, in the order of `names` if its keys match them."""
    data = read_bounded(path)
    if data.startswith(np.lib.format.MAGIC_PREFIX):
        with parsing(path):
            return [_map_stream(io.BytesIO(data), str(path))]
    if not data.startswith(b"PK"):
        raise InputError(f"{path} is not a .npy or .npz file")
    members = _members(open_archive(path, MAX_FILE_BYTES, io.BytesIO(data)), path)
    return [members[key] for key in _order(path, list(members), names)]


def release(array: np.ndarray) -> None:
    """Give back the pages of a mapped file, which count as the process's memory once read."""
    if isinstance(array, np.memmap) and array.mode == "r" and hasattr(mmap, "MADV_DONTNEED"):
        owner: Any = array
        while isinstance(owner, np.ndarray):
            owner = owner.base
        if isinstance(owner, mmap.mmap):
            owner.madvise(mmap.MADV_DONTNEED)


def _members(archive: zipfile.ZipFile, path: Path) -> dict[str, np.ndarray]:
    arrays = {}
    with archive, parsing(path):
        for member in archive.namelist():
            if (name := member.removesuffix(".npy")) != member:
                with archive.open(member) as packed:
                    arrays[name] = _map_stream(packed, f"{name} in {path}")
    return arrays


def _map_stream(stream: IO[bytes], where: str) -> np.ndarray:
    """Copies the stream to a temporary file and maps it. numpy.load would read it all into RAM."""
    with tempfile.TemporaryFile() as file:
        shutil.copyfileobj(stream, file)
        file.seek(0)
        return _map_array(file, where)


def _map_array(file: IO[bytes], where: str) -> np.ndarray:
    if np.lib.format.read_magic(file) == (1, 0):
        shape, fortran_order, dtype = np.lib.format.read_array_header_1_0(file)
    else:
        shape, fortran_order, dtype = np.lib.format.read_array_header_2_0(file)
    if dtype.hasobject:
        raise InputError(
            f"{where} holds pickled Python objects, which are never loaded as data. "
            "Save one array of numbers, such as numpy.stack(samples)."
        )
    if 0 in shape:
        return np.empty(shape, dtype)
    return np.memmap(file, dtype, "r", file.tell(), shape, "F" if fortran_order else "C")


def require_holds(path: Path, count: int) -> None:
    """Check that `write` can put `count` arrays in a file of this name."""
    suffix = path.suffix.lower()
    if suffix != ".npz" and (suffix, count) != (".npy", 1):
        wanted = ".npz or .npy" if count == 1 else f".npz, to hold {count} outputs"
        raise InputError(f"the name of {path} must end in {wanted}")


def write(path: Path, names: Sequence[str], arrays: Sequence[np.ndarray]) -> None:
    require_holds(path, len(arrays))
    buffer = io.BytesIO()
    if path.suffix.lower() == ".npy":
        np.lib.format.write_array(buffer, arrays[0])
    else:
        if len(set(names)) < len(names) or not all(name.isprintable() and name for name in names):
            names = [f"output{index}" for index in range(len(names))]
        # np.savez would take a name such as "file" for one of its own parameters.
        with zipfile.ZipFile(buffer, "w") as archive:
            for name, array in zip(names, arrays, strict=True):
                with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w") as member:
                    np.lib.format.write_array(member, array)
    write_atomically(path, buffer.getvalue())


def _order(path: Path, keys: list[str], names: Sequence[str]) -> Sequence[str]:
    if sorted(keys) == sorted(names):
        return names
    if len(keys) > 1 and set(keys) & set(names):
        raise InputError(f"{path} holds {keys}, but the model's inputs are {list(names)}")
    return keys
