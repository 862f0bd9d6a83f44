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


def fit(image: Image.Image, spec: TensorSpec, where: str) -> np.ndarray:
    """Resize and centre-crop to a batch of one for `spec`, with values from 0 to 1."""
    if len(spec.shape) == 3 and spec.shape[0] == 1:
        return _pixels(image, spec.shape[1], spec.shape[2], 1, where)[np.newaxis, ..., 0]
    axes = channel_axes(spec.shape)
    if len(axes) != 1:
        problem = "could be NCHW or NHWC" if axes else "is not a batch of 1, 3 or 4-channel images"
        raise InputError(
            f"{where} is an image, but the shape of input {spec.name}, {spec.shape}, {problem}. "
            "Give the data as arrays of that shape."
        )
    if axes == [1]:
        _, channels, height, width = spec.shape
        return _pixels(image, height, width, channels, where).transpose(2, 0, 1)[np.newaxis]
    _, height, width, channels = spec.shape
    return _pixels(image, height, width, channels, where)[np.newaxis]


def _pixels(image: Image.Image, height: int, width: int, channels: int, where: str) -> np.ndarray:
    def resized(source: Image.Image) -> np.ndarray:
        fitted = ImageOps.fit(source, (width, height), Image.Resampling.BILINEAR)
        return np.atleast_3d(np.asarray(fitted, np.float32))

    if image.mode != "F" and not image.mode.startswith("I"):
        if image.mode == "P":
            image = image.convert("RGBA")  # Pillow warns of any other way from a clear palette.
        return resized(image.convert(_MODES[channels])) / 255

    # Pillow's own conversion of deep grey images clips them at 255.
    full_scale = 1 if image.mode == "F" else 65535
    values = np.asarray(image, np.float32)
    if not 0 <= values.min() <= values.max() <= full_scale:
        raise InputError(f"{where} has pixels outside 0 to {full_scale}. Give it as an array.")
    grey = resized(Image.fromarray(values / full_scale))
    return np.concatenate([grey] * min(channels, 3) + [np.ones_like(grey)] * (channels - 3), 2)
