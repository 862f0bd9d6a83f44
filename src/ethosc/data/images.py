"""Decoding an image, and fitting it to a model's input."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from ethosc.data.pixels import channel_axes
from ethosc.errors import InputError
from ethosc.formats.checks import GIB, check_file
from ethosc.graph.signature import TensorSpec
from ethosc.messages import hushed, summary

SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
MAX_IMAGE_BYTES = GIB
MAX_PIXELS = 80_000_000
# The byte that fills a letterbox's bars, as in the training of the YOLO family.
LETTERBOX_GREY = 114

# Left to itself, Pillow also opens formats that it hands to outside programs, such as EPS.
_FORMATS = ("BMP", "GIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP")
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


def read(path: Path) -> Image.Image:
    """The image, decoded and the right way up."""
    check_file(path, MAX_IMAGE_BYTES)
    too_large = f"{path} has more than {MAX_PIXELS:,} pixels, the limit for an image"
    try:
        with hushed(), Image.open(path, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise InputError(too_large)
            return ImageOps.exif_transpose(image)
    except Image.DecompressionBombError:
        raise InputError(too_large) from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise InputError(f"{path} is damaged, or is not an image ({summary(error)})") from error


def from_array(frame: np.ndarray) -> Image.Image:
    """From bytes as (height, width, channels)."""
    return Image.fromarray(np.ascontiguousarray(frame[..., 0] if frame.shape[-1] == 1 else frame))


def fit(image: Image.Image, spec: TensorSpec, where: str, resize: str | None) -> np.ndarray:
    """The image as a batch of one for `spec`, with values from 0 to 1."""
    shape, area = spec.shape, image.width * image.height
    if len(shape) == 3 and shape[0] == 1 and min(shape[1:]) > 1:
        return _pixels(image, shape[1], shape[2], 1, where, resize)[np.newaxis, ..., 0]
    if len(shape) == 2 and shape[1] in (area, 3 * area):
        # A flat input does not say its height and width, so the image must already have them.
        flat = _pixels(image, image.height, image.width, shape[1] // area, where, resize)
        return flat.reshape(1, -1)
    axes = channel_axes(shape)
    if len(axes) != 1:
        problem = "could be NCHW or NHWC" if axes else "is not a batch of 1, 3 or 4-channel images"
        raise InputError(
            f"{where} is an image, but the shape of input {spec.name}, {shape}, {problem}. "
            "Give the data as arrays of that shape."
        )
    if axes == [1]:
        _, channels, height, width = shape
        return _pixels(image, height, width, channels, where, resize).transpose(2, 0, 1)[np.newaxis]
    _, height, width, channels = shape
    return _pixels(image, height, width, channels, where, resize)[np.newaxis]


def resized(image: Image.Image, height: int, width: int, resize: str | None) -> np.ndarray:
    """As (height, width, channels), from 0 to 1. docs/inputs.md states the arithmetic."""
    size = width, height
    if resize == "letterbox":
        w, h = image.size
        is_wide = w * height >= h * width
        size = (width, _rounded(h * width, w)) if is_wide else (_rounded(w * height, h), height)
    if resize in ("letterbox", "stretch"):
        fitted = image.resize(size, Image.Resampling.BILINEAR)
    else:
        fitted = ImageOps.fit(image, size, Image.Resampling.BILINEAR)
    values = np.atleast_3d(np.asarray(fitted, np.float32)) / (1 if image.mode == "F" else 255)
    bars = [(spare // 2, spare - spare // 2) for spare in (height - size[1], width - size[0])]
    return np.pad(values, [*bars, (0, 0)], constant_values=LETTERBOX_GREY / 255)


def _rounded(numerator: int, denominator: int) -> int:
    return max((2 * numerator + denominator) // (2 * denominator), 1)


def _pixels(
    image: Image.Image, height: int, width: int, channels: int, where: str, resize: str | None
) -> np.ndarray:
    if image.mode != "F" and not image.mode.startswith("I"):
        if image.mode == "P":
            image = image.convert("RGBA")  # Pillow warns of any other way from a clear palette.
        return resized(image.convert(_MODES[channels]), height, width, resize)

    # Pillow's own conversion of deep grey images clips them at 255.
    full_scale = 1 if image.mode == "F" else 65535
    values = np.asarray(image, np.float32)
    if not 0 <= values.min() <= values.max() <= full_scale:
        raise InputError(f"{where} has pixels outside 0 to {full_scale}. Give it as an array.")
    grey = resized(Image.fromarray(values / full_scale), height, width, resize)
    return np.concatenate([grey] * min(channels, 3) + [np.ones_like(grey)] * (channels - 3), 2)
