"""The detector recipe, from a camera's bytes through the header and the firmware's C to boxes."""

import ctypes
import runpy
import warnings
from pathlib import Path

import numpy as np
import torch
from firmware import Board

DETECTION = np.dtype([("box", "4f4"), ("score", "f4"), ("kind", "i4")])


def overlap(a, b):
    shared = np.prod((np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2])).clip(0))
    return shared / (np.prod(a[2:] - a[:2]) + np.prod(b[2:] - b[:2]) - shared)


def test_the_firmware_finds_the_objects_in_new_frames():
    example, folder = runpy.run_path("examples/detector.py"), Path("build").absolute()
    with warnings.catch_warnings(action="error", category=UserWarning):
        example["main"](folder)
    # The stand-in board knows its model as `model`.
    header, source = (
        Path(path).read_text().replace("detector_", "model_").replace("DETECTOR_", "MODEL_")
        for path in ("build/detector.h", "examples/detector.c")
    )
    board = Board(folder, header, source=source.replace("detector.h", "model.h"))
    assert board.self_test() == 0

    torch.manual_seed(1)
    matched = present = reported = 0
    for _ in range(40):
        frame, objects = example["scene"]()
        board.buffer("INPUT0")[...] = (frame.numpy() - 128).view(np.int8)
        found = np.zeros(8, DETECTION)
        address = ctypes.c_void_p(found.ctypes.data)
        found = found[: board.library.detect(board.driver, board.address, address, len(found))]
        present, reported = present + len(objects), reported + len(found)
        for kind, box in objects:
            matched += any(
                x["kind"] == kind and overlap(x["box"], np.array(box)) > 0.6 for x in found
            )
    assert matched > 0.9 * max(present, reported)
