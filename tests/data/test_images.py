"""Images, as cameras and editors save them."""

import numpy as np
import pytest
import torch
from PIL import Image

from ethosc.data.samples import SampleReader
from ethosc.errors import InputError
from ethosc.graph.signature import TensorSpec

RGB = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
GREY = RGB[..., 0]


def read(path, shape=(1, 6, 8, 3), dtype=torch.float32, **options):
    (sample,) = SampleReader(path, options.pop("notes", []), **options).read(
        [TensorSpec("x", shape, dtype)]
    )
    return sample.inputs[0][0].numpy()


def palette_image():
    image = Image.fromarray(np.arange(48, dtype=np.uint8).reshape(6, 8))
    image.putpalette(RGB.tobytes())
    return image


@pytest.mark.parametrize(
    ("image", "expected"),
    [
        (Image.fromarray(RGB), RGB),
        (Image.fromarray(np.dstack([RGB, GREY])), RGB),
        (palette_image(), RGB),
        (Image.fromarray(GREY), np.dstack([GREY] * 3)),
        (Image.fromarray(GREY.astype(np.uint16) * 257), np.dstack([GREY] * 3)),
    ],
    ids=["RGB", "RGBA", "palette", "grey", "16-bit"],
)
def test_modes(tmp_path, image, expected):
    (tmp_path / "cats").mkdir()
    image.save(tmp_path / "cats" / "a.PNG")
    (tmp_path / "Thumbs.db").write_bytes(b"x")
    np.testing.assert_allclose(read(tmp_path), expected / 255, atol=1e-6)
    np.testing.assert_array_equal(read(tmp_path, dtype=torch.uint8), expected)


def test_nchw_with_mean_and_std(tmp_path):
    Image.fromarray(RGB).save(tmp_path / "a.bmp")
    mean, std = [0.4, 0.5, 0.6], [0.2, 0.3, 0.4]
    expected = ((RGB / 255 - mean) / std).transpose(2, 0, 1)
    np.testing.assert_allclose(
        read(tmp_path, (1, 3, 6, 8), mean=mean, std=std), expected, atol=1e-5
    )


def test_exif_rotation(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # Orientation: turn clockwise to view.
    Image.fromarray(np.rot90(RGB)).save(tmp_path / "a.png", exif=exif)
    np.testing.assert_allclose(read(tmp_path), RGB / 255, atol=1e-6)


def test_the_centre_is_kept_and_resized(tmp_path):
    wide = np.zeros((20, 60), np.uint8)
    wide[:, 15:45] = 255
    Image.fromarray(wide).save(tmp_path / "a.png")
    np.testing.assert_array_equal(read(tmp_path, (1, 1, 5, 5)), np.ones((1, 5, 5)))


@pytest.mark.parametrize(
    ("shape", "message"), [((1, 3, 8, 3), "NCHW or NHWC"), ((1, 10), "not a batch of")]
)
def test_inputs_that_do_not_say_where_pixels_go(tmp_path, shape, message):
    Image.fromarray(RGB).save(tmp_path / "a.png")
    with pytest.raises(InputError, match=message):
        read(tmp_path, shape)


def test_a_truncated_image_is_named(tmp_path):
    Image.fromarray(RGB).save(tmp_path / "a.png")
    (tmp_path / "a.png").write_bytes((tmp_path / "a.png").read_bytes()[:80])
    with pytest.raises(InputError, match=r"a\.png is damaged"):
        read(tmp_path)


def test_a_huge_image_is_refused_from_its_header(tmp_path):
    (tmp_path / "a.pgm").write_bytes(b"P5 10000 9000 255 ")
    with pytest.raises(InputError, match="limit"):
        read(tmp_path)


@pytest.mark.parametrize("as_array", [False, True])
def test_a_picture_is_letterboxed_or_stretched(tmp_path, as_array):
    halves = np.zeros((20, 60, 3), np.uint8)
    halves[:, 20:] = 255
    Image.fromarray(halves).save(tmp_path / "a.png")
    source = halves[None] if as_array else tmp_path
    boxed, stretched = (
        read(source, (1, 9, 12, 3), resize=x)[..., 0] for x in ("letterbox", "stretch")
    )
    np.testing.assert_allclose(boxed[:, 0] * 255, [114] * 2 + [0] * 4 + [114] * 3, atol=1e-3)
    np.testing.assert_array_equal(boxed[2:6], stretched[:4])
    np.testing.assert_array_equal(stretched[:, [2, 5]], [[0, 1]] * 9)


def test_a_picture_of_the_right_size_fills_a_flat_input(tmp_path):
    Image.fromarray(RGB).save(tmp_path / "a.png")
    np.testing.assert_allclose(read(tmp_path, (1, RGB.size)), RGB.ravel() / 255, atol=1e-6)
