"""Bounded reads, and writes that happen whole or not at all."""

import os
import resource
import subprocess
import sys

import pytest

from ethosc.errors import InputError
from ethosc.formats.files import MAX_FILE_BYTES, read_bounded, write_atomically, write_together

FULL_DISK = """
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
"""
CTRL_C_AT_THE_LAST_MOMENT = """
sys.addaudithook(lambda event, _: event == "os.rename" and signal.raise_signal(signal.SIGINT))
"""
WRITE = """
import resource, signal, sys
from ethosc.formats.files import write_atomically
signal.signal(signal.SIGINT, signal.default_int_handler)
{}
write_atomically(sys.argv[1], bytes(100_000))
"""


def test_replaces_the_target_of_a_link_and_keeps_its_mode(tmp_path):
    real, link = tmp_path / "modèle 1.pte", tmp_path / "link"
    real.write_bytes(b"old")
    real.chmod(0o640)
    link.symlink_to(real)
    write_atomically(link, b"new")
    assert (real.read_bytes(), real.stat().st_mode & 0o777) == (b"new", 0o640)
    assert link.is_symlink()
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize(
    ("trouble", "failure"),
    [(FULL_DISK, "InputError: cannot write"), (CTRL_C_AT_THE_LAST_MOMENT, "KeyboardInterrupt")],
    ids=["full-disk", "ctrl-c"],
)
def test_a_failure_leaves_only_the_old_file(tmp_path, trouble, failure):
    path = tmp_path / "model.pte"
    path.write_bytes(b"old")
    command = [sys.executable, "-c", WRITE.format(trouble), path]
    assert failure in subprocess.run(command, capture_output=True, text=True, check=False).stderr
    assert {each: each.read_bytes() for each in tmp_path.iterdir()} == {path: b"old"}


def test_files_that_belong_together_are_all_replaced_or_none(tmp_path):
    old = {tmp_path / "model.pte": b"old", tmp_path / "model.h": b"old"}
    write_together(old)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        with pytest.raises(InputError, match=r"cannot write .*model\.h"):
            write_together(dict(zip(old, [b"new", bytes(2 << 20)], strict=True)))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {each: each.read_bytes() for each in tmp_path.iterdir()} == old


@pytest.mark.parametrize("name", ["missing/model.pte", "."])
def test_an_unwritable_path_is_named(tmp_path, name):
    with pytest.raises(InputError, match=f"cannot write {tmp_path}"):
        write_atomically(tmp_path / name, b"new")
    assert not list(tmp_path.iterdir())


def test_a_pipe_is_written_through(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    write_atomically(pipe, b"new")
    assert os.read(reader, 10) == b"new"
    os.close(reader)


def test_a_huge_file_is_refused(tmp_path):
    with (path := tmp_path / "sparse.pte").open("wb") as file:
        file.truncate(MAX_FILE_BYTES + 1)
    with pytest.raises(InputError, match="larger than the limit of 512 MiB"):
        read_bounded(path)
