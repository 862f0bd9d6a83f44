"""Every form of data gives what the clean form gives, or says why not."""

import os
import tracemalloc
import zipfile

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from ethosc.data.samples import SampleReader
from ethosc.errors import InputError
from ethosc.graph.signature import TensorSpec

X = torch.randint(0, 64, (6, 3, 5, 7), generator=torch.Generator().manual_seed(0)) / 64
A = X.numpy()
Y = torch.arange(6)
EXTRA = torch.arange(12.0).reshape(6, 2)


def read_samples(source, specs, notes=None, **options):
    return SampleReader(source, [] if notes is None else notes, **options).read(specs)


def spec(*shape, name="x", dtype=torch.float32, channels_last=False):
    return TensorSpec(name, shape, dtype, channels_last)


ONE = [spec(1, 3, 5, 7)]
TWO = [*ONE, spec(1, 2, name="y")]


def read(source, specs=ONE, **options):
    """All inputs, each joined along the batch axis, and all labels."""
    samples = list(read_samples(source, specs, **options))
    for sample in samples:
        assert [(x.shape, x.dtype) for x in sample.inputs] == [(s.shape, s.dtype) for s in specs]
    inputs = [torch.cat(column) for column in zip(*(s.inputs for s in samples), strict=True)]
    labels = None if samples[0].label is None else torch.cat([s.label for s in samples]).tolist()
    return *inputs, labels


UNLABELLED = {
    "tensor": lambda: X,
    "with batch axis": lambda: X[:, None],
    "list of rows": lambda: list(X),
    "generator of tuples": lambda: ((x[None],) for x in X),
    "dicts": lambda: [{"x": x} for x in A],
    "uneven batches": lambda: [X[:1], X[1:5], X[5:]],
    "bfloat16 with grad": lambda: X.bfloat16().requires_grad_(),
    "NHWC": lambda: A.transpose(0, 2, 3, 1),
}
LABELLED = {
    "loader": lambda: DataLoader(TensorDataset(X, Y), batch_size=4),
    "dataset": lambda: TensorDataset(X, Y),
    "pairs": lambda: [(x, int(y)) for x, y in zip(X, Y, strict=True)],
    "batched pairs": lambda: [((x[None],), int(y)) for x, y in zip(X, Y, strict=True)],
    "stacked pair": lambda: (X, Y),
    "dict": lambda: {"image": X, "label": Y},
    "dict with a list": lambda: {"image": X, "label": Y.tolist()},
    "dict with names": lambda: {"data": A, "labels": Y, "names": np.array(["cat", "dog"])},
}


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("form", [*UNLABELLED, *LABELLED])
def test_python_forms(form, batch):
    x, labels = read((UNLABELLED | LABELLED)[form](), [spec(batch, 3, 5, 7)])
    assert torch.equal(x, X)
    assert labels == (Y.tolist() if form in LABELLED else None)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["<f4", ">f4", "<f8", ">f8", "<f2"])
def test_numpy_files(tmp_path, dtype, order):
    array = A.astype(dtype, order=order)
    np.save(tmp_path / "é x.npy", array)
    np.savez_compressed(tmp_path / "x.npz", images=array, y=Y.numpy().astype(">i4"))
    assert torch.equal(read(tmp_path / "é x.npy")[0], X)
    x, labels = read(str(tmp_path / "x.npz"))
    assert torch.equal(x, X)
    assert labels == Y.tolist()


def test_two_inputs_by_name_or_position(tmp_path):
    np.savez(tmp_path / "named.npz", y=EXTRA, X=A)
    np.savez(tmp_path / "positional.npz", A, EXTRA)
    torch.save((X, EXTRA), tmp_path / "stacked.pt")
    torch.save([(x.clone(), e.clone()) for x, e in zip(X, EXTRA, strict=True)], tmp_path / "t.pt")
    for path in tmp_path.iterdir():
        x, extra, labels = read(path, TWO)
        assert torch.equal(x, X) and torch.equal(extra, EXTRA) and labels is None


def test_inputs_without_a_common_batch_axis():
    specs = [spec(1, 3, 5, 7), spec(2, name="v"), spec(name="s")]
    samples = list(read_samples((X, EXTRA, Y.float()), specs))
    assert len(samples) == 6
    for got, expected in zip(samples[4].inputs, (X[4:5], EXTRA[4], torch.tensor(4.0)), strict=True):
        assert torch.equal(got, expected)


def test_a_folder_is_read_in_natural_order_without_its_strays(tmp_path):
    np.save(tmp_path / "2.npy", A[0])
    np.savez(tmp_path / "10.npz", A[1:4])
    torch.save(X[4:].clone(), tmp_path / "11.PT")
    np.save(tmp_path / "labels.npy", Y.numpy())
    (tmp_path / "README.txt").write_text("data")
    (tmp_path / "._2.npy").write_text("resource fork")
    (tmp_path / "loop").symlink_to(tmp_path)
    notes = []
    x, labels = read(tmp_path, labels=tmp_path / "labels.npy", notes=notes)
    assert torch.equal(x, X)
    assert labels == Y.tolist()
    assert "README.txt" in notes[0]


def test_a_partial_batch_is_dropped_with_a_note():
    notes = []
    assert torch.equal(read(X, [spec(4, 3, 5, 7)], notes=notes)[0], X[:4])
    assert "last 2 samples" in notes[0]


def test_a_missing_channel_axis_is_added_with_a_note():
    notes = []
    assert torch.equal(read(X[:, 0], [spec(1, 1, 5, 7)], notes=notes)[0], X[:, :1])
    assert "no channel axis" in notes[0]


def test_samples_are_copies_with_the_inputs_strides():
    source = X.clone()
    (x,) = next(read_samples(source, [spec(1, 3, 5, 7, channels_last=True)])).inputs
    assert x.is_contiguous(memory_format=torch.channels_last)
    x.zero_()
    assert torch.equal(source, X)


def test_pixels_are_scaled_and_normalised():
    pixels = (X * 64).to(torch.uint8)
    mean, std = [0.1, 0.2, 0.3], [0.5, 0.6, 0.7]
    expected = (pixels / 255 - torch.tensor(mean).view(3, 1, 1)) / torch.tensor(std).view(3, 1, 1)
    for source in (pixels, pixels.permute(0, 2, 3, 1), pixels / 255):
        torch.testing.assert_close(read(source, mean=mean, std=std)[0], expected)


def with_value(value):
    array = A.astype(np.float64)
    array[4, 1, 2, 3] = value
    return array


@pytest.mark.parametrize(
    ("source", "specs", "options", "message"),
    [
        (with_value(np.nan), ONE, {}, "sample 4 of the data has NaN"),
        (with_value(-np.inf), [spec(3, 3, 5, 7)], {}, "sample 4 of the data has NaN or infinite"),
        (with_value(1e300), ONE, {}, "sample 4 .* too large"),
        (A[:0], ONE, {}, "empty"),
        ([], ONE, {}, "no samples"),
        (7, ONE, {}, "type int"),
        ([X[0], X[1, :2]], ONE, {}, r"item 1 of the data has shape \(2, 5, 7\)"),
        (X[:1], [spec(1, 1, 5, 7)], {}, "has shape"),
        (np.zeros((5, 7)), [spec(10)], {}, "has shape"),
        (np.zeros((2, 5, 7, 8)), [spec(1, 8, 5, 7)], {}, "NCHW and the other NHWC"),
        (A.astype(np.uint8), ONE, {}, "uint8.*mean and std"),
        (A.astype(np.complex64), ONE, {}, "complex64"),
        (A, [spec(1, 3, 5, 7, dtype=torch.int64)], {}, "cannot hold"),
        (np.full((1, 2), 200), [spec(1, 2, dtype=torch.int8)], {}, "cannot hold"),
        (A, [spec(8, 3, 5, 7)], {}, "too few for one batch"),
        ((X, EXTRA[:5]), TWO, {}, "6 for x, 5 for y"),
        ({"x": X, "z": EXTRA}, TWO, {}, "inputs are x, y"),
        ([(X[0],)], TWO, {}, "the model takes 2"),
        (A, ONE, {"labels": [1, 2]}, "labels run out"),
        (A, ONE, {"labels": range(7)}, "7 labels for 6"),
        (A * 255, ONE, {"mean": 0.5}, "outside 0..1"),
        (A, ONE, {"mean": [0.5, 0.5]}, "mean has 2 values"),
        (A, ONE, {"mean": 127.5}, "Divide mean and std by 255"),
        (A, ONE, {"mean": 0, "std": 255}, "std is 255"),
        (A, ONE, {"std": 0}, "positive"),
    ],
)
def test_bad_data(source, specs, options, message):
    with pytest.raises(InputError, match=message):
        read(source, specs, **options)


WRITERS = {".npy": np.save, ".npz": np.savez, ".pt": lambda path, value: torch.save(value, path)}


@pytest.mark.parametrize("suffix", WRITERS)
def test_bad_files_are_named(tmp_path, suffix):
    path = tmp_path / f"data{suffix}"
    with pytest.raises(InputError, match="No such file"):
        read_samples(path, ONE)
    WRITERS[suffix](path, X)
    whole = path.read_bytes()
    for content in (b"", b"1,2,3\n", whole[:20], whole[: len(whole) // 2]):
        path.write_bytes(content)
        with pytest.raises(InputError, match=path.name):
            read(path)
    os.truncate(path, 65 << 30)
    with pytest.raises(InputError, match="limit"):
        read(path)
    path.unlink()


def test_an_archive_is_limited_by_its_unpacked_size(tmp_path):
    with zipfile.ZipFile(tmp_path / "x.npz", "w") as archive:
        archive.writestr("x.npy", b"")
        archive.getinfo("x.npy").file_size = 9 << 30
    with pytest.raises(InputError, match=r"9\.0 GiB"):
        read(tmp_path / "x.npz")


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("suffix", WRITERS)
def test_pickled_code_never_runs(tmp_path, suffix):
    WRITERS[suffix](tmp_path / f"x{suffix}", [MakesFolder(tmp_path / "ran")])
    with pytest.raises(InputError, match="pickled"):
        read(tmp_path / f"x{suffix}")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("suffix", [".npy", ".npz"])
def test_files_are_streamed(tmp_path, suffix):
    array = np.zeros((200, 10_000), np.float32)
    WRITERS[suffix](tmp_path / f"x{suffix}", array)
    tracemalloc.start()
    count = sum(1 for _ in read_samples(tmp_path / f"x{suffix}", [spec(1, 10_000)]))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 200
    assert peak < array.nbytes / 8


def test_arrays_saved_one_after_another_are_all_read(tmp_path):
    with (path := tmp_path / "x.npy").open("wb") as file:
        for batch in A[:1], A[1:4], A[4:]:
            np.save(file, batch)
    assert torch.equal(read(path)[0], X)


def test_a_test_set_is_read_by_its_usual_names(tmp_path):
    np.savez(path := tmp_path / "set.npz", x_test=A, y_test=Y)
    x, labels = read(path)
    assert torch.equal(x, X) and labels == Y.tolist()
    np.savez(path, x_train=A, y_train=Y, x_test=A, y_test=Y)
    with pytest.raises(InputError, match="just one set"):
        read(path)


@pytest.mark.parametrize(
    ("data", "shape"),
    [
        (X[:, 0, 0], (1, 1, 7)),
        (X[:, 0, 0], (1, 7, 1)),
        (X, (1, 105)),
        (X[:, 0, 0, :, None], (1, 7)),
    ],
)
def test_signals_need_no_channel_axis_and_frames_fill_a_flat_input(data, shape):
    assert torch.equal(read(data, [spec(*shape)])[0].flatten(), data.flatten())


def test_state_is_neither_normalised_nor_swapped():
    specs = [*ONE, spec(1, 3, 5, 7, name="h")]
    sample = next(SampleReader((X, X), [], mean=0.5, std=0.25, bgr=True).read(specs, state={1}))
    torch.testing.assert_close(sample.inputs, ((X[:1].flip(1) - 0.5) / 0.25, X[:1]))


def test_mean_and_std_apply_to_a_models_only_input_or_are_refused():
    x, _ = read(EXTRA, [spec(1, 2)], mean=[5, 6], std=4)
    torch.testing.assert_close(x, (EXTRA - torch.tensor([5, 6])) / 4)
    with pytest.raises(InputError, match="mean and std apply to"):
        read((EXTRA, EXTRA), [spec(1, 2), spec(1, 2, name="z")], std=4)
