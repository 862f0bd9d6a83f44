"""The C helpers of a generated project, built for this computer, against their Python twins."""

import ctypes
import importlib.resources
import zlib
from ctypes import byref, c_bool, c_char_p, c_float, c_int, c_size_t, c_void_p

import numpy as np
import pytest
import qemu
import torch
from PIL import Image

from ethosc.data import images
from ethosc.runtime.kernels import dequantize, quantize

TYPES = ["int8", "uint8", "int16", "int32", "int64", "float32"]
FITS = ["crop", "letterbox", "stretch"]
BOX = np.dtype([("corners", "f4", 4), ("score", "f4"), ("category", "i4")])


def structure(**fields):
    return type("Structure", (ctypes.Structure,), {"_fields_": list(fields.items())})


Tensor = structure(
    data=c_void_p, elements=c_size_t, bytes=c_size_t, type=c_int, scale=c_float, zero_point=c_int
)
Frame = structure(pixels=c_void_p, width=c_int, height=c_int, channels=c_int, stride=c_size_t)
Layout = structure(
    width=c_int, height=c_int, channels=c_int, planar=c_bool, fit=c_int,
    mean=c_float * 3, std=c_float * 3,
)  # fmt: skip
Match = structure(index=c_size_t, score=c_float, label=c_char_p)


@pytest.fixture(scope="module")
def helpers(tmp_path_factory):
    source = importlib.resources.files("ethosc.deploy") / "templates/model/ethosc.c"
    library = tmp_path_factory.mktemp("helpers") / "helpers.so"
    flags = "-std=c99", "-pedantic", *qemu.STRICT.split(), "-O2", "-shared", "-fPIC"
    qemu.run("cc", *flags, source, "-o", library, "-lm")
    return ctypes.CDLL(str(library))


def tensor(array, scale=1.0, zero_point=0):
    kind = TYPES.index(array.dtype.name)
    return byref(Tensor(array.ctypes.data, array.size, array.nbytes, kind, scale, zero_point))


def address(array):
    return c_void_p(array.ctypes.data)


@pytest.mark.parametrize(
    ("dtype", "scale", "zero_point"),
    [("int8", 0.25, -3), ("int8", 0.0371, 127), ("uint8", 0.11, 128), ("int16", 3e-4, 0)],
)
def test_quantize_and_dequantize(dtype, scale, zero_point, helpers):
    ties = (np.arange(-300, 300) + 0.5) * scale
    spread = np.random.default_rng(0).normal(0, 8, 2000)
    values = np.float32([*ties, *spread, 1e30, -1e30, np.inf, -np.inf])
    levels, limits = np.zeros(values.size, dtype), np.iinfo(dtype)
    helpers.ethosc_quantize(tensor(levels, scale, zero_point), address(values))
    np.testing.assert_equal(levels, quantize(values, scale, zero_point, limits.min, limits.max))
    helpers.ethosc_dequantize(tensor(levels, scale, zero_point), address(values))
    np.testing.assert_equal(values, dequantize(levels, scale, zero_point))


@pytest.mark.parametrize("dtype", ["int32", "int64", "float32"])
def test_plain_numbers_pass_unchanged(dtype, helpers):
    values, stored, back = np.float32([0, -7, 30_000]), np.zeros(3, dtype), np.zeros(3, np.float32)
    helpers.ethosc_quantize(tensor(stored), address(values))
    helpers.ethosc_dequantize(tensor(stored), address(back))
    assert stored.tolist() == back.tolist() == [0, -7, 30_000]


def resized(helpers, frame, target, fit, planar, dtype, quant, mean=(0, 0, 0), std=(1, 1, 1)):
    """As height x width x channels. The frame's rows are given with gaps between them."""
    height, width, channels = target
    padded = np.pad(frame, [(0, 0), (0, 5), (0, 0)], constant_values=255)
    given = Frame(padded.ctypes.data, *frame.shape[1::-1], frame.shape[2], padded.strides[0])
    result = np.zeros((channels, height, width) if planar else target, dtype)
    layout = Layout(width, height, channels, planar, FITS.index(fit), mean, std)
    helpers.ethosc_resize(tensor(result, *quant), byref(layout), byref(given))
    return result.transpose(1, 2, 0) if planar else result


def as_calibration_did(frame, target, fit):
    picture = Image.fromarray(frame.squeeze(2) if frame.shape[2] == 1 else frame)
    return images.resized(picture.convert("L" if target[2] == 1 else "RGB"), *target[:2], fit)


@pytest.mark.parametrize("fit", FITS)
def test_resize_gives_the_pixels_that_calibration_saw(fit, helpers):
    random = np.random.default_rng(0)
    sizes = [(240, 320, 96, 96), (31, 17, 31, 17), (2, 300, 16, 16), (1, 1, 5, 3)]
    for height, width, *wanted in [*sizes, *random.integers(2, 90, (40, 4)).tolist()]:
        frame = random.integers(0, 256, (height, width, random.choice([1, 3])), np.uint8)
        target, planar = (*wanted, random.choice([1, 3])), random.random() < 0.5
        got = resized(helpers, frame, target, fit, planar, "uint8", (1 / 255, 0))
        errors = got - (255 * as_calibration_did(frame, target, fit)).round()
        assert np.abs(errors).max() <= 1


def test_resize_normalizes_and_quantizes(helpers):
    frame = np.random.default_rng(0).integers(0, 256, (8, 8, 3), np.uint8)
    got = resized(helpers, frame, frame.shape, "crop", False, "int8", (1 / 255, -128))
    np.testing.assert_equal(got, frame.astype(int) - 128)
    mean, std = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
    got = resized(helpers, frame, frame.shape, "crop", True, "int8", (0.02, -14), mean, std)
    np.testing.assert_allclose(dequantize(got, 0.02, -14), (frame / 255 - mean) / std, atol=0.0101)


@pytest.mark.parametrize("k", [0, 1, 5, 50])
def test_top_k_with_labels(k, helpers):
    levels = np.random.default_rng(k).integers(-8, 8, 40, np.int8)
    labels, best = (c_char_p * 40)(*(b"class %d" % i for i in range(40))), (Match * (k + 1))()
    count = helpers.ethosc_top_k(tensor(levels, 0.5, -3), labels, best, c_size_t(k))
    scores, order = torch.sort(
        torch.tensor(dequantize(levels, 0.5, -3)), descending=True, stable=True
    )
    wanted = [(i, x, b"class %d" % i) for i, x in zip(order.tolist(), scores.tolist(), strict=True)]
    assert [(x.index, x.score, x.label) for x in best[:count]] == wanted[:k]
    assert best[k].label is None


def suppressed(boxes, max_iou):
    """The textbook's order: sort once, and keep each box that no kept box overlaps."""
    kept = []
    for box in boxes[np.argsort(-boxes["score"], kind="stable")]:
        rivals = np.float64([x["corners"] for x in kept if x["category"] == box["category"]])
        rivals, own = rivals.reshape(-1, 4), box["corners"]
        sides = np.minimum(rivals[:, 2:], own[2:]) - np.maximum(rivals[:, :2], own[:2])
        shared = sides.clip(0).prod(1)
        union = (rivals[:, 2:] - rivals[:, :2]).prod(1) + (own[2:] - own[:2]).prod() - shared
        if not (shared / union > max_iou).any():
            kept.append(box)
    return np.array(kept, BOX)


@pytest.mark.parametrize("count", [0, 1, 200])
def test_non_maximum_suppression(count, helpers):
    random, boxes = np.random.default_rng(0), np.zeros(count, BOX)
    starts = random.uniform(0, 40, (count, 2))
    boxes["corners"] = np.hstack([starts, starts + random.uniform(5, 30, (count, 2))])
    boxes["score"], boxes["category"] = random.integers(0, 20, count), random.integers(0, 3, count)
    wanted = suppressed(boxes, 0.3)
    kept = helpers.ethosc_nms(address(boxes), c_size_t(count), c_float(0.3))
    assert boxes[:kept].tobytes() == wanted.tobytes()
    assert count < 200 or 10 < kept < 100


def test_crc32(helpers):
    data, crc = np.random.default_rng(0).bytes(1000), helpers.ethosc_crc32
    crc.restype, crc.argtypes = ctypes.c_uint32, [ctypes.c_uint32, c_char_p, c_size_t]
    assert crc(crc(0, data, 300), data[300:], 700) == zlib.crc32(data)
